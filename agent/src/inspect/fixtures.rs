//! A healthy gateway as plain data, for unit tests to break in one way at a time.
//!
//! The node has the uplink `eth0` with 192.0.2.1/24. It serves the network `default/vpn` with the
//! pool 10.8.0.0/24, and the peer `alice` at 10.8.0.2.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, from_value, json};
use wgnode_abi::Counter;
use wgnode_api::ObjectId;
use wgnode_core::alias::Alias;
use wgnode_core::desired::{Member, Network, device_name};
use wgnode_core::keys::PublicKey;
use wgnode_core::pool::{Family, Pool};
use wgnode_core::settings::NetworkSettings;

use super::model::{Drops, Finding, GatewayStatus, Level, Packets, TableUse};
use super::question::PeerName;
use super::status::network_status;
use super::view::{NodeView, Peer};
use crate::node::firewall::Blocker;
use crate::node::testing;
pub use crate::node::testing::ip;
use crate::node::topology::{ALIAS_PREFIX, Address, Link, Route, Topology};
use crate::node::wireguard::{Session, Sessions};
use crate::node::{Admitted, BoundNetwork, Desired, Implementation, NetworkReport};

/// The indexes of `eth0` and of the network's WireGuard device.
pub const UPLINK: u32 = 2;
pub const DEVICE: u32 = 9;
pub const ALICE_KEY: PublicKey = PublicKey([1; 32]);

pub fn now() -> Timestamp {
    "2030-01-01T00:00:00Z".parse().unwrap()
}

pub fn link(index: u32, name: &str) -> Link {
    Link { name: name.to_owned(), ..testing::link(index, None) }
}

/// The WireGuard device of the network `default/NAME`.
pub fn wireguard_link(index: u32, network: &str) -> Link {
    let id = ObjectId::new("default", network);
    Link { alias: format!("{ALIAS_PREFIX}{id}"), ..link(index, &device_name(&id)) }
}

pub fn route(destination: &str, link: u32) -> Route {
    testing::route(link, destination)
}

fn address(subnet: &str, link: u32) -> Address {
    Address { link, subnet: subnet.parse().unwrap(), is_primary: true }
}

/// The node before wgnode is installed.
pub fn topology() -> Topology {
    let default = Route { router: Some(ip("192.0.2.254")), ..route("0.0.0.0/0", UPLINK) };
    Topology {
        links: vec![link(UPLINK, "eth0")],
        addresses: vec![address("192.0.2.1/24", UPLINK)],
        routes: vec![default, route("192.0.2.0/24", UPLINK)],
        ..Topology::default()
    }
}

/// The gateway, with these specs for the network and for alice.
pub(super) fn view(network_spec: Value, mut peer_spec: Value) -> NodeView {
    let id = ObjectId::new("default", "vpn");
    peer_spec["wireguardRef"] = json!("vpn");
    let accepted = json!({
        "wireguardRef": "vpn", "publicKey": ALICE_KEY.to_string(), "addresses": ["10.8.0.2"],
        "keyFromSecret": true,
    });
    let peer =
        json!({"metadata": {"name": "alice"}, "spec": peer_spec, "status": {"accepted": accepted}});
    let network = Network {
        id: id.clone(),
        settings: NetworkSettings::parse(&from_value(network_spec).unwrap()).unwrap(),
        keys: None,
        peers: [("alice".to_owned(), Member::of(&from_value(peer).unwrap()))].into(),
        services: Default::default(),
    };
    let admitted = Admitted {
        network: network.clone(),
        alias: None,
        ranges: network.settings.pools.clone(),
        routes: Default::default(),
        pool_conflict: None,
        floating_conflict: None,
        refused: Default::default(),
    };
    let mut topology = topology();
    topology.links.push(wireguard_link(DEVICE, "vpn"));
    topology.addresses.push(address("10.8.0.1/24", DEVICE));
    topology.routes.push(route("10.8.0.0/24", DEVICE));
    let report =
        NetworkReport { implementation: Some(Implementation::Kernel), ..NetworkReport::default() };
    NodeView {
        node: "node-1".to_owned(),
        desired: Some(Desired { networks: vec![network], ..Desired::default() }),
        bound: [(id.clone(), BoundNetwork { admitted, device: DEVICE, mtu: 1420 })].into(),
        report: [(id, report)].into(),
        topology,
        max_flows: 1000,
        flows_per_peer: 100,
        ..NodeView::default()
    }
}

pub(super) fn alice(view: &NodeView) -> Peer<'_> {
    view.find(&PeerName::parse("alice", None).unwrap()).unwrap()
}

/// The id under which the eBPF maps know alice.
pub(super) fn map_id(view: &NodeView) -> u64 {
    view.by_id(Some(alice(view))).into_keys().next().unwrap()
}

pub(super) fn admitted(view: &mut NodeView) -> &mut Admitted {
    &mut view.bound.values_mut().next().unwrap().admitted
}

pub(super) fn report(view: &mut NodeView) -> &mut NetworkReport {
    view.report.values_mut().next().unwrap()
}

/// Makes the node know the pool as 250.0.0.0/24.
pub(super) fn give_alias(view: &mut NodeView) {
    let (admitted, range) = (admitted(view), Pool::new("250.0.0.0/24".parse().unwrap()).unwrap());
    admitted.alias = Some(Alias { pool: admitted.ranges[0], range });
    admitted.ranges = vec![range];
}

/// The status of `view`, in which alice made a handshake 10 s ago.
pub(super) fn status(view: &NodeView) -> GatewayStatus {
    let handshake = Some((now() - SignedDuration::from_secs(10)).into());
    let sessions = Sessions::from([(ALICE_KEY, Session { handshake, ..Session::default() })]);
    let networks = view.networks().map(|(network, _)| {
        network_status(view, network, &sessions, &mut HashMap::new(), now().into())
    });
    GatewayStatus {
        node: view.node.clone(),
        version: "1.2.3".to_owned(),
        kernel: "6.12.0".to_owned(),
        listed: view.desired.is_some(),
        networks: networks.collect(),
        programs: Vec::new(),
        nat: vec![TableUse { family: "ipv4".to_owned(), flows: 3, capacity: view.max_flows }],
        packets: Packets { direct: 0, kernel: 0 },
        drops: Default::default(),
        failover: None,
        history: Default::default(),
    }
}

pub fn healthy_status() -> GatewayStatus {
    status(&view(json!({}), json!({})))
}

/// Four UDP packets from alice, the last of them dropped 5 s ago.
pub fn drops(reason: Counter, destination: &str) -> Drops {
    Drops {
        node: "node-1".to_owned(),
        peer: Some(ObjectId::new("default", "alice")),
        reason: reason.name().to_owned(),
        meaning: reason.meaning().to_owned(),
        count: 4,
        seconds_ago: 5,
        protocol: "udp".to_owned(),
        source: "10.8.0.2:4000".parse().unwrap(),
        destination: destination.parse().unwrap(),
    }
}

/// A chain of iptables' filter table that drops by default.
pub fn blocker(family: Family, chain: &str) -> Blocker {
    let (table, chain) = ("filter".to_owned(), chain.to_owned());
    Blocker { family: Some(family), table, chain, is_legacy: false }
}

fn problems(findings: &[Finding]) -> Vec<&Finding> {
    findings.iter().filter(|finding| finding.level != Level::Ok).collect()
}

#[track_caller]
pub fn assert_healthy(findings: &[Finding]) {
    assert!(!findings.is_empty() && problems(findings).is_empty(), "{findings:#?}");
}

/// Asserts that exactly one finding is not `ok`, and that no `ok` contradicts it. `cause` and `fix`
/// are parts of its texts.
#[track_caller]
pub fn assert_finds(findings: &[Finding], level: Level, check: &str, cause: &str, fix: &str) {
    let [found] = problems(findings)[..] else { panic!("not one problem: {findings:#?}") };
    assert_eq!((found.level, found.check.as_str()), (level, check), "{found:#?}");
    assert!(found.cause.contains(cause), "{found:#?}");
    assert!(found.fix.as_ref().is_some_and(|text| text.contains(fix)), "{found:#?}");
    let same = |other: &&Finding| other.subject == found.subject && other.check == check;
    assert_eq!(findings.iter().filter(same).count(), 1, "{findings:#?}");
}
