//! Keeps track of the chains that block forwarding, for networks' status and `doctor`.

use wgnode_core::pool::{Family, Pool};

use super::blocker::Blocker;
use super::scan::forwarding_blockers;
use super::{legacy, nftables};
use crate::node::nfnetlink::Netfilter;

#[derive(Default)]
pub struct FirewallWatch {
    found: Vec<Blocker>,
    /// The nftables generation at the last scan. A node can have thousands of chains, so they are
    /// read again only when it changes.
    generation: Option<u32>,
    /// The count of opened flows when `found` last changed.
    flows_opened: u64,
    /// Whether a flow has been opened since then. The NAT opens flows after the forward hook, so some
    /// rule that the scan does not recognise must accept peers' packets.
    is_disproved: bool,
}

impl FirewallWatch {
    /// `flows_opened` is the number of flows that peers have ever opened on this node.
    pub fn refresh(&mut self, flows_opened: u64) {
        let generation = nftables::generation(&mut Netfilter::default());
        // iptables-legacy has no generation, so its table is read every time.
        let may_have_changed = generation.is_none()
            || generation != self.generation
            || Family::ALL.into_iter().any(legacy::is_in_use);
        self.generation = generation;
        self.update(may_have_changed.then(forwarding_blockers), flows_opened);
    }

    /// `scanned` is `None` if the rules have not changed.
    fn update(&mut self, scanned: Option<Vec<Blocker>>, flows_opened: u64) {
        if let Some(found) = scanned.filter(|found| *found != self.found) {
            (self.found, self.flows_opened) = (found, flows_opened);
        }
        self.is_disproved = flows_opened > self.flows_opened;
    }

    pub fn blockers(&self) -> &[Blocker] {
        if self.is_disproved { &[] } else { &self.found }
    }

    /// The cause and the fix, if a chain blocks the family of one of `pools`.
    pub fn warning(&self, pools: &[Pool]) -> Option<String> {
        let matters = |blocker: &&Blocker| pools.iter().any(|pool| blocker.covers(pool.family()));
        let blocker = self.blockers().iter().find(matters)?;
        let (cause, fix) = (blocker.forwarding_cause(), blocker.forwarding_fix());
        Some(format!("{cause}; allow them with: {fix}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::pool;

    fn scan(family: Option<Family>) -> Option<Vec<Blocker>> {
        let (table, chain) = ("filter".to_owned(), "FORWARD".to_owned());
        Some(vec![Blocker { family, table, chain, is_legacy: false }])
    }

    #[test]
    fn a_blocker_is_reported_until_a_new_flow_gets_through() {
        let mut watch = FirewallWatch::default();
        let mut reported = |scanned, flows| {
            watch.update(scanned, flows);
            watch.blockers().len()
        };
        assert_eq!(reported(scan(None), 50), 1, "flows from before the rule prove nothing");
        assert_eq!(reported(None, 50), 1);
        assert_eq!(reported(None, 51), 0);
        assert_eq!(reported(scan(None), 51), 0, "the same chain, after an unrelated change");
        assert_eq!(reported(scan(Some(Family::V4)), 51), 1, "another chain");
        assert_eq!(reported(Some(Vec::new()), 51), 0);
    }

    #[test]
    fn a_network_is_warned_only_about_its_own_families() {
        let warns = |family| {
            let mut watch = FirewallWatch::default();
            watch.update(scan(family), 0);
            watch.warning(&[pool("10.8.0.0/24")]).is_some()
        };
        assert_eq!([Some(Family::V4), None, Some(Family::V6)].map(warns), [true, true, false]);
    }
}
