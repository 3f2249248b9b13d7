//! Tracks how full the flow tables and the peers' quotas are.
//!
//! The programs only count the flows that a slot opens. Each sweep counts those that are left, and
//! writes the difference as the slot's number of ended flows.

use std::collections::{BTreeSet, HashMap};

/// The number of flows by slot.
pub type FlowCounts = HashMap<u32, u64>;

/// What the last sweep found.
#[derive(Default)]
pub struct Usage {
    /// The slots that had flows.
    occupied: Vec<u32>,
    /// The slots that had used half of their quota.
    pub crowded: BTreeSet<u32>,
    /// Those of them that had used three quarters.
    pub nearly_full: BTreeSet<u32>,
}

impl Usage {
    pub fn new(counts: &FlowCounts, quota_of: impl Fn(u32) -> u64) -> Self {
        let occupied = || counts.iter().filter(|(_, flows)| **flows > 0);
        let slots = |test: fn(u64, u64) -> bool| {
            occupied()
                .filter(|(slot, flows)| test(**flows, quota_of(**slot)))
                .map(|(slot, _)| *slot)
                .collect()
        };
        Self {
            occupied: occupied().map(|(slot, _)| *slot).collect(),
            crowded: slots(is_crowded),
            nearly_full: slots(is_nearly_full),
        }
    }

    /// The counts that the next sweep starts from. The programs may reclaim all of a slot's flows
    /// before then, and that slot's count must still be corrected although no flow names it.
    pub fn zeroed_counts(&self) -> FlowCounts {
        self.occupied.iter().map(|slot| (*slot, 0)).collect()
    }
}

/// Whether half of a table or a quota is in use. Finished flows are then removed early.
pub fn is_crowded(flows: u64, capacity: u64) -> bool {
    2 * flows >= capacity
}

/// Even those that a server may have in TIME_WAIT are then removed.
pub fn is_nearly_full(flows: u64, capacity: u64) -> bool {
    4 * flows >= 3 * capacity
}

/// The number of ended flows that leaves `counted` against the slot's quota. `None` if `ended` does.
/// `opened` is the slot's meter before and after the count. A flow that opened in between may have been
/// missed, and must not pass for one that has ended.
pub fn corrected_ended([before, opened]: [u64; 2], ended: u64, counted: u64) -> Option<u64> {
    if before != opened {
        return Some(before.saturating_sub(counted)).filter(|at_least| *at_least > ended);
    }
    (opened.saturating_sub(ended) != counted).then_some(opened.saturating_sub(counted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_crowded_from_half_of_its_quota() {
        let usage = Usage::new(&FlowCounts::from([(1, 19), (2, 20), (3, 40)]), |_| 40);
        assert_eq!(usage.crowded, BTreeSet::from([2, 3]));
    }

    #[test]
    fn a_freed_slot_with_no_flows_and_no_quota_is_not_crowded() {
        assert!(Usage::new(&FlowCounts::from([(1, 0)]), |_| 0).crowded.is_empty());
    }

    #[test]
    fn a_slot_is_counted_again_until_a_sweep_finds_it_empty() {
        let usage = Usage::new(&FlowCounts::from([(1, 3), (2, 0)]), |_| 40);
        assert_eq!(usage.zeroed_counts(), FlowCounts::from([(1, 0)]));
    }

    #[test]
    fn the_ended_count_is_written_only_when_it_is_wrong() {
        assert_eq!(corrected_ended([100; 2], 60, 40), None);
        assert_eq!(corrected_ended([100; 2], 60, 10), Some(90));
        assert_eq!(corrected_ended([100; 2], 100, 2), Some(98), "the last sweep missed flows");
        assert_eq!(corrected_ended([3; 2], 1, 5), Some(0), "more flows than the meter knows of");
    }

    #[test]
    fn flows_that_open_during_a_sweep_neither_free_nor_take_quota() {
        for counted in 20..=25 {
            assert_eq!(corrected_ended([20, 25], 0, counted), None);
        }
        assert_eq!(corrected_ended([100, 105], 60, 10), Some(90));
    }
}
