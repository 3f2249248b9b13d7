//! Linux's choice of a source address for a route: `inet_select_addr` for IPv4, and the rules of
//! RFC 6724 for IPv6.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::{IpNetwork, Ipv6Network};
use wgnode_core::pool::{Family, canonical};

use crate::node::topology::{Address, Link, Route, Topology};

/// Comparing IPv6 addresses takes the square of their number.
const MOST_CANDIDATES: usize = 16;
/// Cilium answers for the node's own pods at their `lxc` devices, past this one and so past the NAT.
const CILIUM_HOST: &str = "cilium_host";

pub struct Selector<'a> {
    candidates: Vec<&'a Address>,
    /// For [`CILIUM_HOST`], its addresses.
    cilium: Option<Vec<IpAddr>>,
}

impl<'a> Selector<'a> {
    pub fn new(topology: &'a Topology, uplink: &Link, family: Family) -> Self {
        let is_ours = |address: &Address| topology.link(address.link).is_some_and(Link::is_ours);
        let of_family = || {
            topology.addresses.iter().filter(|address| Family::of(address.subnet.ip()) == family)
        };
        let own = || of_family().filter(|address| address.link == uplink.index);
        let mut candidates: Vec<_> = own().filter(|address| address.is_primary).collect();
        if candidates.is_empty() {
            let others = of_family().filter(|address| address.is_primary && !is_ours(address));
            candidates.extend(others.take(MOST_CANDIDATES));
        }
        if family == Family::V6 {
            candidates.truncate(MOST_CANDIDATES);
        }
        let cilium = (uplink.name == CILIUM_HOST)
            .then(|| own().map(|address| address.subnet.ip()).collect());
        Self { candidates, cilium }
    }

    /// The source for `destination`, which lies between two of [`Self::boundaries`].
    pub fn select(&self, route: &Route, destination: IpNetwork) -> Option<IpAddr> {
        let has_own_pods = |own: &Vec<IpAddr>| {
            own.is_empty() || own.iter().any(|own| route.destination.contains(*own))
        };
        let is_kept = self.cilium.as_ref().is_some_and(has_own_pods);
        let mut candidates = self.candidates.iter().map(|address| address.subnet);
        let chosen = match destination {
            IpNetwork::V4(_) if is_kept => return Some(Ipv4Addr::UNSPECIFIED.into()),
            IpNetwork::V6(_) if is_kept => return Some(Ipv6Addr::UNSPECIFIED.into()),
            _ if route.source.is_some() => return route.source,
            IpNetwork::V4(_) => (candidates.clone())
                .find(|subnet| route.router.is_some_and(|router| subnet.contains(router)))
                .or_else(|| candidates.next()),
            IpNetwork::V6(to) => candidates.min_by_key(|subnet| match subnet {
                IpNetwork::V6(own) => {
                    let common = common_bits(own.ip(), to.ip()).min(own.prefix()).min(to.prefix());
                    (label(own.ip().into()) != label(to), Reverse(common))
                }
                IpNetwork::V4(_) => (true, Reverse(0)),
            }),
        };
        chosen.map(|subnet| subnet.ip())
    }

    /// The prefixes at which the choice among IPv6 addresses may change.
    pub fn boundaries(&self) -> Vec<IpNetwork> {
        let as_v6 = |address: &&Address| match address.subnet {
            IpNetwork::V6(subnet) => Some(subnet),
            IpNetwork::V4(_) => None,
        };
        let all: Vec<_> = self.candidates.iter().filter_map(as_v6).collect();
        let pairs = all.iter().flat_map(|own| {
            all.iter().filter(move |other| *other != own).map(move |other| (own, other))
        });
        let lengths = pairs.flat_map(|(own, other)| {
            [common_bits(own.ip(), other.ip()), other.prefix()].map(|length| (own.ip(), length + 1))
        });
        let labelled = LABELLED.into_iter().filter(|_| all.len() > 1);
        lengths
            .chain(labelled)
            .filter_map(|(base, length)| IpNetwork::new(base.into(), length).ok().map(canonical))
            .collect()
    }
}

/// The prefixes of the kernel's default address labels that a node may have: unique local, 6to4 and
/// Teredo. A source with the destination's label is preferred.
const LABELLED: [(Ipv6Addr, u8); 3] = [
    (Ipv6Addr::new(0xfc00, 0, 0, 0, 0, 0, 0, 0), 7),
    (Ipv6Addr::new(0x2002, 0, 0, 0, 0, 0, 0, 0), 16),
    (Ipv6Addr::new(0x2001, 0, 0, 0, 0, 0, 0, 0), 32),
];

fn label(prefix: Ipv6Network) -> Option<usize> {
    LABELLED
        .iter()
        .position(|(base, length)| common_bits(*base, prefix.ip()).min(prefix.prefix()) >= *length)
}

fn common_bits(a: Ipv6Addr, b: Ipv6Addr) -> u8 {
    (a.to_bits() ^ b.to_bits()).leading_zeros() as u8
}
