//! What the maps should hold for a peer, and which entries they should no longer hold.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use wgnode_abi::flow_log::IS_LOGGED;
use wgnode_abi::peer::{PeerLimits, Rate, flag};
use wgnode_abi::{Address, PeerEntry};
use wgnode_core::desired::Member;
use wgnode_core::pool::Family;

use crate::node::model::BoundNetwork;

/// A key under which the programs find a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PeerKey {
    /// One of its addresses, aliased if its network has an alias.
    Address(IpAddr),
    /// A prefix that is routed to it.
    Site(IpNetwork),
}

impl PeerKey {
    pub fn prefix(self) -> IpNetwork {
        match self {
            Self::Address(address) => address.into(),
            Self::Site(prefix) => prefix,
        }
    }
}

/// A member of a network, with its id. That is a SHA-256 hash, so a pass computes it only once.
#[derive(Clone, Copy)]
pub struct Peer<'a> {
    pub bound: &'a BoundNetwork,
    pub member: &'a Member,
    pub id: u64,
}

impl<'a> Peer<'a> {
    pub fn of(bound: &'a BoundNetwork, member: &'a Member) -> Self {
        Self { bound, member, id: bound.admitted.network.id_of(member) }
    }

    pub fn keys(self) -> impl Iterator<Item = PeerKey> {
        let (alias, Member { addresses, routes, .. }) = (self.bound.admitted.alias, self.member);
        let addresses = addresses.iter().map(move |a| alias.map_or(*a, |alias| alias.on_node(*a)));
        addresses.map(PeerKey::Address).chain(routes.iter().copied().map(PeerKey::Site))
    }
}

/// The fields of a [`PeerEntry`] that do not depend on the address family.
pub type CommonEntry = PeerEntry<()>;

/// The install settings that apply to every peer.
#[derive(Clone, Copy)]
pub struct NodeSettings {
    pub flows_per_peer: u64,
    pub has_closed_ranges: bool,
}

/// The peer's entry, without its slot, and its limits. `policy` is the root table of its policy.
pub fn describe(
    Peer { bound, member, id }: Peer<'_>,
    keys: &[PeerKey],
    (policy, has_host_rules): (u64, bool),
    node: NodeSettings,
) -> (CommonEntry, PeerLimits) {
    let BoundNetwork { admitted, device, mtu } = bound;
    let settings = &admitted.network.settings;
    let flags = flags([
        (flag::DIRECT_PATH, settings.direct_path),
        (flag::LIMITED, member.upload.or(member.download).is_some()),
        (flag::ISOLATED, settings.peer_isolation),
        (flag::UNMASQUERADED, !settings.masquerade),
        (flag::HAS_EXCLUDED_RANGES, !settings.excluded.is_empty()),
        (flag::HAS_CLOSED_RANGES, node.has_closed_ranges),
        (flag::RESOLVER, settings.peer_domain.is_some()),
        (flag::HOST_RULES, has_host_rules),
        (flag::REPLICATED, !settings.floating.masquerade.is_empty()),
    ]);
    // Speed limits are left out: the direct path reads them for every packet, so a change need not
    // invalidate offloads. The hash is never 0, which marks an offload that has none yet.
    let hashed = (id, policy, flags & !flag::LIMITED, device, keys);
    let config_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(hashed) | 1;
    let config_hash = config_hash & !IS_LOGGED | if settings.flow_log { IS_LOGGED } else { 0 };
    let [upload, download] =
        [member.upload, member.download].map(|speed| speed.map(Rate::of).unwrap_or_default());
    let (device, mtu) = (*device, *mtu);
    (
        CommonEntry { id, policy, config_hash, device, mtu, flags, ..CommonEntry::default() },
        PeerLimits { id, config_hash, upload, download, flows: node.flows_per_peer },
    )
}

/// Completes `common` for one key of the family `A`.
pub fn entry_for<A: Address>(
    key: PeerKey,
    common: &CommonEntry,
    Peer { bound, member, .. }: Peer<'_>,
) -> PeerEntry<A> {
    let (network, family) = (&bound.admitted.network, Family::of(key.prefix().ip()));
    let gateway = network.settings.pool(family).map(|pool| network.settings.gateway_in(pool));
    let is_resolver = gateway.is_some_and(|gateway| {
        network.settings.peer_domain.is_some() || network.dns_servers(member).contains(&gateway)
    });
    let mut entry = with_gateway(common, gateway.and_then(A::from_ip).unwrap_or_default());
    entry.flags |= flags([
        (flag::ALIASED, bound.admitted.alias.is_some() && family == Family::V4),
        (flag::GATEWAY_DNS, is_resolver),
        (flag::SITE, matches!(key, PeerKey::Site(_))),
    ]);
    entry
}

/// The `present` keys that none of `peers` has, or that have passed to another peer.
pub fn stale_keys(
    present: impl Iterator<Item = (PeerKey, CommonEntry)>,
    peers: &[Peer<'_>],
) -> Vec<PeerKey> {
    let mut wanted = HashMap::with_capacity(peers.len());
    wanted.extend(peers.iter().flat_map(|peer| peer.keys().map(|key| (key, peer.id))));
    present.filter(|(key, entry)| wanted.get(key) != Some(&entry.id)).map(|(key, _)| key).collect()
}

pub fn with_gateway<A, B: Default>(entry: &PeerEntry<A>, gateway: B) -> PeerEntry<B> {
    let PeerEntry { id, policy, config_hash, slot, device, mtu, flags, .. } = *entry;
    PeerEntry { id, policy, config_hash, slot, device, mtu, flags, gateway, padding: B::default() }
}

fn flags<const N: usize>(all: [(u32, bool); N]) -> u32 {
    all.into_iter().filter(|(_, is_set)| *is_set).fold(0, |flags, (flag, _)| flags | flag)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use wgnode_abi::{V4, V6};
    use wgnode_core::alias::Alias;

    use super::*;
    use crate::node::testing::{bound, ip, member, pool, prefix, v4};

    const NODE: NodeSettings = NodeSettings { flows_per_peer: 40, has_closed_ranges: false };

    fn described(bound: &BoundNetwork, member: &Member, policy: u64) -> (CommonEntry, PeerLimits) {
        let peer = Peer::of(bound, member);
        describe(peer, &peer.keys().collect::<Vec<_>>(), (policy, false), NODE)
    }

    #[test]
    fn each_setting_sets_its_own_flag() {
        let alice = member("alice", &["10.8.0.2"]);
        for (spec, expected) in [
            ("directPath: false", 0),
            ("", flag::DIRECT_PATH),
            ("directPath: false, peerIsolation: true", flag::ISOLATED),
            ("directPath: false, masquerade: {enabled: false}", flag::UNMASQUERADED),
            ("directPath: false, masquerade: {exclude: [10.0.0.0/16]}", flag::HAS_EXCLUDED_RANGES),
        ] {
            assert_eq!(described(&bound(5, spec, &[]), &alice, 0).0.flags, expected, "{spec}");
        }
        let closing = NodeSettings { has_closed_ranges: true, ..NODE };
        let network = bound(5, "directPath: false", &[]);
        let (entry, _) = describe(Peer::of(&network, &alice), &[], (0, false), closing);
        assert_eq!(entry.flags, flag::HAS_CLOSED_RANGES);
    }

    #[test]
    fn the_config_hash_changes_with_all_that_decides_where_packets_may_go() {
        let (network, alice) = (bound(5, "", &[]), member("alice", &["10.8.0.2"]));
        let all = [
            described(&network, &alice, 0),
            described(&network, &alice, 77),
            described(&network, &member("bob", &["10.8.0.2"]), 0),
            described(&network, &member("alice", &["10.8.0.2", "172.16.5.0/24"]), 0),
            described(&bound(5, "directPath: false", &[]), &alice, 0),
            described(&BoundNetwork { device: 6, ..network.clone() }, &alice, 0),
        ];
        assert!(all.iter().all(|(entry, limits)| entry.config_hash == limits.config_hash));
        let hashes: BTreeSet<u64> = all.iter().map(|(entry, _)| entry.config_hash).collect();
        assert_eq!(hashes.len(), all.len());
    }

    #[test]
    fn a_speed_limit_is_written_without_invalidating_offloads() {
        let (network, alice) = (bound(5, "", &[]), member("alice", &["10.8.0.2"]));
        let speed = 80_000.try_into().unwrap();
        let (entry, limits) =
            described(&network, &Member { download: Some(speed), ..alice.clone() }, 0);
        assert_eq!(entry.config_hash, described(&network, &alice, 0).0.config_hash);
        assert_eq!(entry.flags, flag::DIRECT_PATH | flag::LIMITED);
        assert_eq!((limits.upload, limits.download), (Rate::default(), Rate::of(speed)));
        assert_eq!(limits.flows, 40);
    }

    #[test]
    fn an_alias_moves_the_ipv4_address_alone_and_the_gateway_stays_the_pools() {
        let mut network = bound(5, "peerCIDRv6: 'fd00:8::/64', dns: 10.8.0.1", &[]);
        network.admitted.alias =
            Some(Alias { pool: pool("10.8.0.0/24"), range: pool("250.0.0.0/24") });
        let office = member("office", &["10.8.0.2", "fd00:8::2", "172.16.5.0/24"]);
        let office = Peer::of(&network, &office);
        let keys: Vec<_> = office.keys().collect();
        let [address, address_v6] = ["250.0.0.2", "fd00:8::2"].map(ip).map(PeerKey::Address);
        assert_eq!(keys, [address, address_v6, PeerKey::Site(prefix("172.16.5.0/24"))]);

        let common = CommonEntry::default();
        let entry = entry_for::<V4>(keys[0], &common, office);
        assert_eq!(
            (entry.gateway, entry.flags),
            (v4("10.8.0.1"), flag::ALIASED | flag::GATEWAY_DNS)
        );
        let entry = entry_for::<V6>(keys[1], &common, office);
        assert_eq!((entry.gateway.ip(), entry.flags), (ip("fd00:8::1"), 0));
        assert!(entry_for::<V4>(keys[2], &common, office).has(flag::SITE));
    }
}
