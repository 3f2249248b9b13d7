//! The flows whose conntrack entries must be refreshed, because conntrack misses their packets.

use std::collections::HashSet;
use std::hash::Hash;

/// Collects flows for a period, so that a flow which is activated many times is refreshed once.
pub struct Refreshes<K> {
    collected: HashSet<K>,
    /// When the first of `collected` came.
    since: u64,
    due: Vec<K>,
}

impl<K> Default for Refreshes<K> {
    fn default() -> Self {
        Self { collected: HashSet::new(), since: 0, due: Vec::new() }
    }
}

impl<K: Copy + Eq + Hash> Refreshes<K> {
    /// More flows than this are due at once, which bounds the memory.
    const MOST_COLLECTED: usize = 1 << 18;

    pub fn add(&mut self, flow: K, now: u64) {
        if self.collected.is_empty() {
            self.since = now;
        }
        self.collected.insert(flow);
    }

    /// When [`Self::take`] next has a flow to give.
    pub fn next_at(&self, period: u64) -> Option<u64> {
        if !self.due.is_empty() || self.collected.len() >= Self::MOST_COLLECTED {
            return Some(0);
        }
        (!self.collected.is_empty()).then_some(self.since + period)
    }

    /// Up to `most` of the flows that are due.
    pub fn take(&mut self, most: usize, period: u64, now: u64) -> Vec<K> {
        if self.due.is_empty() && self.next_at(period).is_some_and(|time| time <= now) {
            self.due = std::mem::take(&mut self.collected).into_iter().collect();
        }
        if self.due.len() <= most {
            return std::mem::take(&mut self.due);
        }
        self.due.split_off(self.due.len() - most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flow_is_due_once_and_no_later_than_a_period_after_it_was_added() {
        let mut refreshes = Refreshes::default();
        assert_eq!(refreshes.next_at(10), None);
        for (flow, now) in [('a', 100), ('b', 105), ('a', 106), ('c', 109)] {
            refreshes.add(flow, now);
        }
        assert_eq!((refreshes.next_at(10), refreshes.take(9, 10, 109)), (Some(110), vec![]));
        let mut taken = refreshes.take(2, 10, 110);
        refreshes.add('a', 111);
        assert_eq!((taken.len(), refreshes.next_at(10)), (2, Some(0)));
        taken.extend(refreshes.take(2, 10, 111));
        taken.sort_unstable();
        assert_eq!((taken, refreshes.next_at(10)), (vec!['a', 'b', 'c'], Some(121)));
    }
}
