//! Who gets a prefix outside the pools. WireGuard would let a narrower one take part of another
//! peer's site in silence, so no two peers' prefixes may overlap at all.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::pool::overlaps;

/// Prefixes that do not overlap, by their first address, each with its peer's place in the input.
#[derive(Default)]
pub(super) struct Territory(BTreeMap<IpAddr, (IpNetwork, usize)>);

impl Territory {
    /// A prefix of another peer that overlaps `prefix`, and that peer.
    pub fn rival(&self, prefix: IpNetwork, peer: usize) -> Option<(IpNetwork, usize)> {
        self.overlapping(prefix).find(|(_, holder)| *holder != peer)
    }

    /// Gives `prefix` to `peer`, unless it has a rival.
    pub fn claim(&mut self, prefix: IpNetwork, peer: usize) {
        let found: Vec<_> = self.overlapping(prefix).collect();
        if found.iter().all(|(other, holder)| *holder == peer && other.prefix() > prefix.prefix()) {
            found.iter().for_each(|(other, _)| _ = self.0.remove(&other.ip()));
            self.0.insert(prefix.ip(), (prefix, peer));
        }
    }

    fn overlapping(&self, prefix: IpNetwork) -> impl Iterator<Item = (IpNetwork, usize)> {
        let is_hit = move |(other, _): &(IpNetwork, usize)| overlaps(prefix, *other);
        let before =
            self.0.range(..prefix.ip()).next_back().map(|(_, entry)| *entry).filter(is_hit);
        before
            .into_iter()
            .chain(self.0.range(prefix.ip()..).map(|(_, entry)| *entry).take_while(is_hit))
    }
}
