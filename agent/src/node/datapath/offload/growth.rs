//! Decides when the offload table needs more pages.

use wgnode_abi::SECOND;
use wgnode_abi::offload::{CELLS_IN_PAGE, MOST_PAGES};

/// Growing moves most flows to another set, where they need a new approval. So the steps are large.
const FACTOR: u32 = 4;
/// The table grows after this many reports of a full set within a second, for each of its pages.
const REPORTS_PER_PAGE: u32 = 8;
/// A flow has two cells, and few sets overflow while half of all cells are free.
const CELLS_PER_FLOW: u32 = 4;

pub struct Growth {
    most_pages: u32,
    reports: u32,
    counted_since: u64,
}

impl Growth {
    pub fn new(max_flows: u32) -> Self {
        let pages = max_flows.div_ceil(CELLS_IN_PAGE / CELLS_PER_FLOW).next_power_of_two();
        Self { most_pages: pages.min(MOST_PAGES), reports: 0, counted_since: 0 }
    }

    /// Notes `reports` more of a full set. Returns the number of pages to grow to, if it is time.
    pub fn note(&mut self, reports: u32, pages: u32, now: u64) -> Option<u32> {
        if now > self.counted_since + SECOND {
            (self.reports, self.counted_since) = (0, now);
        }
        self.reports += reports;
        (self.reports >= REPORTS_PER_PAGE * pages && pages < self.most_pages).then(|| {
            self.reports = 0;
            (FACTOR * pages).min(self.most_pages)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowded_table_grows_until_it_has_room_for_max_flows() {
        for (max_flows, steps) in [(131_072, &[4, 16, 64][..]), (10_000, &[4, 8]), (100, &[])] {
            let mut growth = Growth::new(max_flows);
            let grown = std::iter::successors(Some(1), |pages| growth.note(9999, *pages, 0));
            assert_eq!(grown.skip(1).collect::<Vec<_>>(), steps);
        }
        assert_eq!(Growth::new(u32::MAX).most_pages, MOST_PAGES);
    }

    #[test]
    fn rare_collisions_never_add_up() {
        let mut growth = Growth::new(131_072);
        assert!((1..100).all(|step| growth.note(7, 1, 2 * step * SECOND).is_none()));
        assert_eq!(growth.note(1, 1, 198 * SECOND), Some(4));
    }
}
