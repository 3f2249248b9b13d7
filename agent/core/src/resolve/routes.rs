//! Tracks which peer holds each prefix outside the pools. No two peers' prefixes may overlap:
//! WireGuard routes by longest prefix, so a narrower one would silently take part of another site.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::pool::overlaps;

/// Prefixes that do not overlap, by their first address, each with its peer's index in the input.
#[derive(Default)]
pub(super) struct PrefixClaims(BTreeMap<IpAddr, (IpNetwork, usize)>);

impl PrefixClaims {
    /// A prefix of another peer that overlaps `prefix`, and that peer.
    pub fn conflict(&self, prefix: IpNetwork, peer: usize) -> Option<(IpNetwork, usize)> {
        self.overlapping(prefix).find(|(_, holder)| *holder != peer)
    }

    /// Gives `prefix` to `peer`, unless another peer overlaps it or `peer` already covers it.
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
