use std::sync::mpsc;

use wgnode_abi::peer::{OtherPrefixes, PeerLimits};
use wgnode_abi::policy::{PolicyKey, UNRESTRICTED};
use wgnode_abi::{PeerEntry, V4};

use super::tables::FamilyTables;
use super::*;
use crate::node::datapath::store::memory::Memory;
use crate::node::datapath::table::Table;
use crate::node::testing::{bound, ip, member, v4};

const RULES: &str = "egressNetworkPolicies: [{action: Accept, to: {port: 7}}]";

/// The pinned IPv4 maps, which outlive each [`PeerMaps`].
struct Pinned {
    peers: Memory<V4, PeerEntry<V4>>,
    sites: Memory<(u32, V4), PeerEntry<V4>>,
    others: Memory<u32, OtherPrefixes>,
    limits: Memory<u32, PeerLimits>,
    policy: Memory<(u32, PolicyKey), u64>,
}

impl Pinned {
    fn new() -> Self {
        Self {
            peers: Memory::new(100),
            sites: Memory::new(100),
            others: Memory::new(1),
            limits: Memory::new(100),
            policy: Memory::new(100),
        }
    }

    fn open(&self) -> PeerMaps {
        let v4 = FamilyTables {
            peers: Table::adopt(self.peers.clone()).unwrap(),
            sites: Table::adopt(self.sites.clone()).unwrap(),
            others: Table::adopt(self.others.clone()).unwrap(),
        };
        let v6 = FamilyTables {
            peers: Table::adopt(Memory::new(100)).unwrap(),
            sites: Table::adopt(Memory::new(100)).unwrap(),
            others: Table::adopt(Memory::new(1)).unwrap(),
        };
        PeerMaps {
            opened: Arc::new(OpenedAddresses::in_memory()),
            tables: PeerTables { v4, v6 },
            slots: Slots::adopt(self.limits.clone(), 64).unwrap(),
            policies: Policies::new(Table::adopt(self.policy.clone()).unwrap()),
            cleanup: ConntrackCleanup::with(|_| ()),
            settings: NodeSettings { flows_per_peer: 40, has_closed_ranges: false },
        }
    }

    fn changes(&self) -> usize {
        self.peers.changes() + self.sites.changes() + self.limits.changes() + self.policy.changes()
    }

    fn peer_at(&self, address: &str) -> Option<PeerEntry<V4>> {
        self.peers.entries().get(&v4(address)).copied()
    }

    /// How many addresses, sites and peers' slots are in use.
    fn sizes(&self) -> [usize; 3] {
        [self.peers.entries().len(), self.sites.entries().len(), self.limits.entries().len() - 1]
    }
}

fn apply(maps: &mut PeerMaps, network: &BoundNetwork) -> BlockedPeers {
    maps.apply(&[network]).unwrap()
}

fn alice() -> Member {
    member("alice", &["10.8.0.2"])
}

fn office() -> Member {
    member("office", &["10.8.0.3", "172.16.5.0/24"])
}

#[test]
fn every_entry_refers_to_its_peers_limits_and_policy() {
    let pinned = Pinned::new();
    assert!(apply(&mut pinned.open(), &bound(5, RULES, &[alice(), office()])).is_empty());
    assert_eq!(pinned.sizes(), [2, 1, 2]);
    for entry in pinned.peers.entries().values().chain(pinned.sites.entries().values()) {
        let limits = pinned.limits.entries()[&entry.slot];
        assert_eq!((limits.id, limits.config_hash), (entry.id, entry.config_hash));
        let mut keys = pinned.policy.entries().into_keys();
        assert!(keys.any(|(_, key)| key.table == entry.policy.to_ne_bytes()));
    }
}

#[test]
fn a_restart_with_the_same_peers_writes_nothing() {
    let (pinned, network) = (Pinned::new(), bound(5, RULES, &[alice(), office()]));
    apply(&mut pinned.open(), &network);
    let (mut restarted, changes) = (pinned.open(), pinned.changes());
    apply(&mut restarted, &network);
    assert_eq!(pinned.changes(), changes);
}

#[test]
fn removed_peers_leave_no_entry_no_slot_and_no_policy() {
    let pinned = Pinned::new();
    let mut maps = pinned.open();
    apply(&mut maps, &bound(5, RULES, &[alice(), office()]));
    apply(&mut maps, &bound(5, "", &[alice()]));
    assert_eq!((pinned.sizes(), pinned.policy.entries().len()), ([1, 0, 1], 0));
    assert_eq!(pinned.peer_at("10.8.0.2").unwrap().policy, UNRESTRICTED);
}

#[test]
fn conntrack_is_cleaned_before_an_address_gets_its_next_holder() {
    let (pinned, (sender, flushes)) = (Pinned::new(), mpsc::channel());
    let peers = pinned.peers.clone();
    let cleanup = ConntrackCleanup::with(move |released| {
        sender.send((released.contains(ip("10.8.0.2")), peers.entries().len())).unwrap()
    });
    let mut maps = PeerMaps { cleanup, ..pinned.open() };
    apply(&mut maps, &bound(5, "", &[alice()]));
    apply(&mut maps, &bound(5, RULES, &[alice()]));
    assert_eq!(flushes.try_iter().count(), 0, "a peer that keeps its address keeps its entries");
    apply(&mut maps, &bound(5, "", &[member("bob", &["10.8.0.2"])]));
    assert!(flushes.try_iter().eq([(true, 0)]));
}

#[test]
fn a_peer_whose_new_policy_does_not_fit_is_blocked_and_not_left_unrestricted() {
    let pinned = Pinned { policy: Memory::new(1), ..Pinned::new() };
    let mut maps = pinned.open();
    apply(&mut maps, &bound(5, "", &[alice()]));
    let blocked = apply(&mut maps, &bound(5, RULES, &[alice()]));
    assert!(blocked[&5]["alice"].contains("policy map is full"), "{blocked:?}");
    assert_eq!(pinned.sizes(), [0, 0, 0]);
}

#[test]
fn a_peer_whose_routes_do_not_fit_is_blocked_alone() {
    let pinned = Pinned { sites: Memory::new(0), ..Pinned::new() };
    let blocked = apply(&mut pinned.open(), &bound(5, "", &[alice(), office()]));
    assert!(blocked[&5].keys().eq(["office"]) && pinned.peer_at("10.8.0.2").is_some());
    assert_eq!(pinned.sizes(), [1, 0, 1]);
}

#[test]
fn a_new_peer_gets_the_room_of_one_that_is_removed_in_the_same_pass() {
    let pinned = Pinned { peers: Memory::new(1), limits: Memory::new(2), ..Pinned::new() };
    let mut maps = pinned.open();
    apply(&mut maps, &bound(5, "", &[alice()]));
    assert!(apply(&mut maps, &bound(5, "", &[office()])).is_empty());
}

#[test]
fn every_change_of_two_peers_leaves_nothing_for_a_full_pass_to_do() {
    let limited = Member { upload: 80_000.try_into().ok(), ..alice() };
    let bob = |address| member("bob", &[address]);
    let states = [
        vec![],
        vec![alice()],
        vec![limited],
        vec![bob("10.8.0.2")],
        vec![alice(), bob("10.8.0.4")],
        vec![member("alice", &["10.8.0.4"]), bob("10.8.0.2")],
    ];
    let shared = |members: &[Member]| members.iter().cloned().map(Arc::new).collect::<Vec<_>>();
    let with_office = |members: &[Member]| bound(5, "", &[members, &[office()]].concat());
    for (old, new) in states.iter().flat_map(|old| states.iter().map(move |new| (old, new))) {
        let pinned = Pinned::new();
        let mut maps = pinned.open();
        apply(&mut maps, &with_office(old));
        maps.change(&with_office(new), &shared(old), &shared(new)).unwrap();
        let changes = pinned.changes();
        apply(&mut maps, &with_office(new));
        assert_eq!(pinned.changes(), changes, "from {old:?} to {new:?}");
    }
}

#[test]
fn a_change_does_not_take_an_address_from_a_peer_that_it_does_not_name() {
    let (pinned, network) = (Pinned::new(), bound(5, "", &[alice()]));
    let mut maps = pinned.open();
    apply(&mut maps, &network);
    let alice = pinned.peer_at("10.8.0.2");
    assert_eq!(maps.change(&network, &[], &[Arc::new(member("bob", &["10.8.0.2"]))]), None);
    assert_eq!(pinned.peer_at("10.8.0.2"), alice);
}

#[test]
fn no_prefix_of_a_peer_or_a_site_is_ever_marked_as_anothers() {
    let (pinned, network) = (Pinned::new(), bound(5, "", &[alice()]));
    let others = || {
        let others = pinned.others.entries()[&0];
        ["10.8.0.2", "172.17.9.9", "10.244.0.5"].map(|address| others.contains(&v4(address)))
    };
    let mut maps = pinned.open();
    apply(&mut maps, &network);
    assert_eq!(others(), [false, true, true]);
    let office = member("office", &["10.8.0.3", "172.16.0.0/15"]);
    maps.change(&network, &[], &[Arc::new(office)]).unwrap();
    assert_eq!(others(), [false, false, true]);
    maps.change(&network, &[], &[Arc::new(member("bob", &["10.244.0.5"]))]).unwrap();
    assert_eq!(others(), [false; 3]);
    apply(&mut maps, &network);
    assert_eq!(others(), [false, true, true]);
}
