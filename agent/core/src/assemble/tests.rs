use std::collections::BTreeMap;

use ipnetwork::IpNetwork;
use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use wgnode_api::{ObjectId, Wireguard, WireguardPeer};

use super::*;
use crate::desired::Absence;
use crate::guard::ReservedKind;
use crate::keys::PublicKey;
use crate::pool::overlaps;
use crate::settings::NetworkSettings;

const KEY: PublicKey = PublicKey([1; 32]);
const NOON: &str = "2030-01-01T12:00:00Z";

fn noon() -> Timestamp {
    NOON.parse().unwrap()
}

fn prefix(text: &str) -> IpNetwork {
    text.parse().unwrap()
}

pub(super) fn id(name: &str) -> ObjectId {
    ObjectId::new("default", name)
}

/// A network whose `spec` has been accepted.
pub(super) fn network(name: &str, spec: Value) -> NetworkInput {
    let object = json!({"metadata": {"name": name}, "spec": spec});
    let mut wireguard: Wireguard = serde_json::from_value(object).unwrap();
    wireguard.status.accepted = Some(NetworkSettings::parse(&wireguard.spec).unwrap().record(KEY));
    NetworkInput { wireguard, is_accepted: true, ..NetworkInput::default() }
}

/// A peer that holds 10.8.0.2, or the address in `spec`, and the routes in `spec`.
fn peer(name: &str, mut spec: Value) -> WireguardPeer {
    spec["wireguardRef"] = json!("vpn");
    let record = json!({
        "wireguardRef": "vpn",
        "publicKey": KEY.to_string(),
        "keyFromSecret": true,
        "addresses": [spec["address"].as_str().unwrap_or("10.8.0.2")],
        "routes": spec.get("routes").unwrap_or(&json!([])),
    });
    let object = json!({"metadata": {"name": name}, "spec": spec, "status": {"accepted": record}});
    serde_json::from_value(object).unwrap()
}

impl NetworkInput {
    pub(super) fn with_peer(mut self, name: &str, spec: Value) -> Self {
        self.peers.insert(name.to_owned(), peer_entry(&peer(name, spec)).unwrap());
        self
    }

    fn with_metadata(mut self, field: &str, value: Value) -> Self {
        let mut metadata = json!(self.wireguard.metadata);
        metadata[field] = value;
        self.wireguard.metadata = serde_json::from_value(metadata).unwrap();
        self
    }
}

pub(super) fn inputs(networks: impl IntoIterator<Item = NetworkInput>) -> Inputs {
    Inputs { networks: networks.into_iter().collect(), ..Inputs::default() }
}

fn run(networks: impl IntoIterator<Item = NetworkInput>, node: &NodeFacts) -> Assembly {
    assemble(&inputs(networks), node, noon())
}

fn reserved(text: &str, kind: ReservedKind) -> ReservedPrefix {
    ReservedPrefix { prefix: prefix(text), kind, description: "on eth0".to_owned() }
}

/// A node at 192.0.2.1/24 with a default route.
fn node() -> NodeFacts {
    let reserved = vec![
        reserved("0.0.0.0/0", ReservedKind::Route),
        reserved("192.0.2.0/24", ReservedKind::OnLink),
        reserved("192.0.2.1/32", ReservedKind::Vital),
    ];
    NodeFacts { reserved, ..NodeFacts::default() }
}

/// That node, once it serves `networks`.
fn serving(networks: impl IntoIterator<Item = NetworkInput>) -> NodeFacts {
    NodeFacts { devices: run(networks, &node()).devices(), ..node() }
}

fn find<'a>(assembly: &'a Assembly, name: &str) -> &'a Admitted {
    assembly.networks.iter().find(|admitted| admitted.network.id == id(name)).unwrap()
}

fn ranges(assembly: &Assembly, name: &str) -> Vec<String> {
    find(assembly, name).ranges.iter().map(ToString::to_string).collect()
}

fn pool_conflict<'a>(assembly: &'a Assembly, name: &str) -> &'a str {
    find(assembly, name).pool_conflict.as_deref().unwrap_or_default()
}

fn gateway(name: &str, zone: &str) -> GatewayNode {
    GatewayNode { name: name.to_owned(), labels: [("zone".to_owned(), zone.to_owned())].into() }
}

#[test]
fn a_gateways_role_follows_the_status_the_mode_and_the_node_selector() {
    let mut standby = network("vpn", json!({"nodeSelector": {"zone": "a"}}));
    standby.wireguard.status.gateway = "one".to_owned();
    let shared = network("vpn", json!({"gatewayMode": "ActiveActive", "peerIsolation": true}));
    for (input, node, placement) in [
        (&standby, Some(gateway("one", "a")), Placement::Served(Role::Active)),
        (&standby, Some(gateway("two", "a")), Placement::Served(Role::Standby)),
        (&standby, Some(gateway("one", "b")), Placement::Absent),
        (&shared, Some(gateway("two", "b")), Placement::Served(Role::Shared)),
        (&standby, None, Placement::Served(Role::Active)),
        (&shared, None, Placement::Served(Role::Active)),
    ] {
        assert_eq!(input.placement(node.as_ref()), placement, "{node:?}");
    }
}

#[test]
fn a_network_that_is_being_deleted_or_was_rolled_back_loses_its_device() {
    let deleted = network("a", json!({})).with_metadata("deletionTimestamp", json!(NOON));
    let rolled_back = NetworkInput { is_rolled_back: true, ..network("b", json!({})) };
    assert_eq!(run([deleted, rolled_back], &node()), Assembly::default());
}

#[test]
fn a_peer_that_is_being_deleted_has_no_entry() {
    let mut peer = peer("laptop", json!({}));
    assert!(peer_entry(&peer).unwrap().is_ok());
    peer.metadata.deletion_timestamp = serde_json::from_value(json!(NOON)).unwrap();
    assert_eq!(peer_entry(&peer), None);
}

#[test]
fn a_network_without_a_usable_record_loses_its_device() {
    let node = serving([network("old", json!({}))]);
    let (mut restored, mut garbled) = (network("old", json!({})), network("old", json!({})));
    restored.wireguard.status.accepted = None;
    garbled.wireguard.status.accepted.as_mut().unwrap().pools = vec!["wide".to_owned()];
    for old in [restored, garbled] {
        assert_eq!(run([old], &node), Assembly::default());
    }
}

#[test]
fn a_key_is_out_as_soon_as_the_spec_names_another_or_drops_the_users_own() {
    let other = PublicKey([2; 32]).to_string();
    for (in_spec, is_from_secret, is_served) in [
        (KEY.to_string(), false, true),
        (other.clone(), false, false),
        (other, true, false),
        (String::new(), false, false),
        (String::new(), true, true),
    ] {
        let mut peer = peer("laptop", json!({"publicKey": in_spec}));
        peer.status.accepted.as_mut().unwrap().key_from_secret = is_from_secret;
        assert_eq!(peer_entry(&peer).unwrap().is_ok(), is_served, "{in_spec}, {is_from_secret}");
    }
}

#[test]
fn a_pool_that_would_capture_the_nodes_address_is_refused_alone() {
    let networks =
        [network("bad", json!({"peerCIDR": "192.0.2.0/25"})), network("good", json!({}))];
    let assembly = run(networks, &node());
    assert_eq!(
        pool_conflict(&assembly, "bad"),
        "spec.peerCIDR: 192.0.2.0/25 overlaps 192.0.2.1/32, on eth0; choose another pool"
    );
    assert!(find(&assembly, "bad").network.settings.pools.is_empty());
    assert_eq!(ranges(&assembly, "good"), ["10.8.0.0/24"]);
}

#[test]
fn a_network_whose_new_pool_conflicts_goes_on_with_its_old_one() {
    let node = serving([network("vpn", json!({}))]);
    let assembly = run([network("vpn", json!({"peerCIDR": "192.0.2.0/25"}))], &node);
    assert!(pool_conflict(&assembly, "vpn").contains("overlaps 192.0.2.1/32"));
    assert_eq!(ranges(&assembly, "vpn"), ["10.8.0.0/24"]);
}

#[test]
fn a_route_that_appears_on_the_node_later_ends_no_tunnel() {
    let vpn = || network("vpn", json!({})).with_peer("site", json!({"routes": ["172.16.0.0/24"]}));
    let mut node = serving([vpn()]);
    let before = run([vpn()], &node);
    node.reserved
        .extend(["10.8.0.9", "172.16.0.9"].map(|text| reserved(text, ReservedKind::Vital)));
    assert_eq!(run([vpn()], &node), before);

    node.devices.clear();
    assert!(pool_conflict(&run([vpn()], &node), "vpn").contains("10.8.0.9"));
}

#[test]
fn of_two_new_networks_with_one_pool_the_younger_gets_an_alias() {
    let created = |name, time| network(name, json!({})).with_metadata("creationTimestamp", time);
    let networks = [
        network("from-a-file", json!({})),
        created("younger", json!(NOON)),
        created("older", json!("2029-01-01T00:00:00Z")),
    ];
    let assembly = run(networks, &node());
    assert_eq!(ranges(&assembly, "older"), ["10.8.0.0/24"]);
    assert_eq!(ranges(&assembly, "younger"), ["250.0.0.0/24"]);
    assert_eq!(ranges(&assembly, "from-a-file"), ["250.0.1.0/24"]);
}

#[test]
fn a_network_with_a_device_gets_its_new_pool_before_a_network_without_one() {
    let node = serving([network("served", json!({"peerCIDR": "10.9.0.0/24"}))]);
    let assembly = run([network("new", json!({})), network("served", json!({}))], &node);
    assert_eq!(ranges(&assembly, "served"), ["10.8.0.0/24"]);
    assert_eq!(ranges(&assembly, "new"), ["250.0.0.0/24"]);
}

#[test]
fn an_alias_stays_when_the_pool_becomes_free() {
    let node = serving([network("a", json!({})), network("b", json!({}))]);
    assert_eq!(ranges(&run([network("b", json!({}))], &node), "b"), ["250.0.0.0/24"]);
}

#[test]
fn the_pool_of_a_device_that_is_about_to_be_deleted_is_free() {
    let mut node = serving([network("old", json!({}))]);
    assert_eq!(ranges(&run([network("new", json!({}))], &node), "new"), ["10.8.0.0/24"]);

    node.devices.values_mut().for_each(|device| device.is_ours = false);
    assert_eq!(ranges(&run([network("new", json!({}))], &node), "new"), ["250.0.0.0/24"]);
}

#[test]
fn a_pool_is_not_shared_without_masquerading_in_ipv6_or_when_no_alias_is_left() {
    let first = || network("a", json!({"peerCIDRv6": "fd00::/64"}));
    let cramped = NodeFacts { alias_range: prefix("250.0.0.0/25"), ..node() };
    for (spec, node, cause) in [
        (json!({"masquerade": {"enabled": false}}), node(), "only a masqueraded network"),
        (json!({"masquerade": {"exclude": ["10.1.0.0/16"]}}), node(), "only a masqueraded network"),
        (json!({"peerCIDRv6": "fd00::/64"}), node(), "spec.peerCIDRv6: fd00::/64 overlaps"),
        (json!({}), cramped, "which Wireguard default/a has on this node"),
    ] {
        let assembly = run([first(), network("b", spec)], &node);
        assert!(pool_conflict(&assembly, "b").contains(cause), "{cause}");
        assert!(ranges(&assembly, "b").is_empty());
    }
}

#[test]
fn an_aliased_network_stays_masqueraded_whatever_its_spec_says() {
    let node = serving([network("a", json!({})), network("b", json!({}))]);
    let edited = network("b", json!({"masquerade": {"enabled": false}}));
    let assembly = run([network("a", json!({})), edited], &node);
    let Admitted { network, pool_conflict, .. } = find(&assembly, "b");
    assert!(pool_conflict.is_some() && network.settings.masquerade);
    assert_eq!(network.settings.pools[0].to_string(), "10.8.0.0/24");
    assert_eq!(ranges(&assembly, "b"), ["250.0.0.0/24"]);
}

#[test]
fn a_peer_that_would_capture_an_address_of_the_node_or_the_cluster_is_refused_alone() {
    let cluster = ClusterFacts {
        service_ranges: vec![prefix("10.96.0.0/12")],
        api_servers: vec![[10, 40, 0, 1].into()],
        nodes: vec![ClusterNode {
            addresses: vec![[10, 50, 0, 7].into()],
            pod_ranges: vec![prefix("10.60.0.0/24")],
        }],
    };
    for (spec, cause) in [
        (json!({"address": "192.0.2.2"}), "192.0.2.2/32 overlaps 192.0.2.0/24, on eth0"),
        (json!({"routes": ["10.100.0.0/24"]}), "the Service range"),
        (json!({"routes": ["10.40.0.0/24"]}), "the API server's address"),
        (json!({"routes": ["10.50.0.0/24"]}), "a node's address"),
        (json!({"routes": ["10.60.0.0/16"]}), "a node's pod range"),
        (json!({"routes": ["100.100.0.0/16"]}), "credentials"),
        (json!({"routes": ["10.9.0.0/25"]}), "which Wireguard default/first has"),
        (json!({"routes": ["250.0.0.0/25"]}), "which Wireguard default/vpn has"),
    ] {
        let networks = [
            network("first", json!({"peerCIDR": "10.8.0.0/15"})),
            (network("vpn", json!({})).with_peer("bad", spec))
                .with_peer("good", json!({"routes": ["172.16.0.0/24"]})),
        ];
        let inputs = Inputs { cluster: cluster.clone(), ..inputs(networks) };
        let assembly = assemble(&inputs, &node(), noon());
        let vpn = find(&assembly, "vpn");
        assert!(vpn.refused["bad"].contains(cause), "{:?}", vpn.refused);
        assert!(vpn.network.members().map(|member| &member.name).eq(["good"]));
        assert_eq!(vpn.routes, [prefix("172.16.0.0/24")].into());
    }
}

#[test]
fn a_peer_leaves_with_its_routes_at_the_moment_that_it_expires() {
    let spec = json!({"expiresAt": NOON, "routes": ["172.16.0.0/24"]});
    let inputs = inputs([network("vpn", json!({})).with_peer("guest", spec)]);
    let before = assemble(&inputs, &node(), noon() - SignedDuration::from_nanos(1));
    assert_eq!(find(&before, "vpn").routes.len(), 1);

    let after = assemble(&inputs, &node(), noon());
    let vpn = find(&after, "vpn");
    assert_eq!(vpn.network.peers["guest"], Err(Absence::Expired(noon())));
    assert!(vpn.routes.is_empty() && vpn.refused.is_empty());
}

#[test]
fn the_install_bounds_also_hold_for_what_the_node_already_serves() {
    let networks = || {
        let site = json!({"routes": ["172.16.0.0/24"]});
        let wide = network("wide", json!({"peerCIDR": "10.9.0.0/24"}));
        [network("vpn", json!({})).with_peer("site", site), wide]
    };
    let mut node = serving(networks());
    node.bounds.pools = vec![prefix("10.8.0.0/16")];
    node.bounds.routes = vec![prefix("172.17.0.0/16")];
    let assembly = run(networks(), &node);
    assert_eq!(assembly.wanted(), [&id("vpn")].into());
    assert!(assembly.out_of_bounds[&id("wide")].starts_with("spec.peerCIDR: 10.9.0.0/24"));
    assert!(find(&assembly, "vpn").refused["site"].contains("outside what the install settings"));

    node.bounds.namespaces = vec!["team".to_owned()];
    assert!(run(networks(), &node).wanted().is_empty());
}

#[test]
fn a_network_that_failed_frees_its_pool_until_its_settings_change() {
    let settings = run([network("a", json!({}))], &node()).networks.remove(0).network.settings;
    let node = NodeFacts { failed: BTreeMap::from([(id("a"), settings)]), ..node() };
    let assembly = run([network("a", json!({})), network("b", json!({}))], &node);
    assert_eq!(assembly.skipped, [id("a")].into());
    assert_eq!(ranges(&assembly, "b"), ["10.8.0.0/24"]);
    assert!(run([network("a", json!({"mtu": "1300"}))], &node).skipped.is_empty());
}

#[test]
fn only_a_network_with_a_record_takes_changes_to_single_peers() {
    let mut inputs = inputs([network("vpn", json!({})).with_peer("laptop", json!({}))]);
    inputs.peers_mut(&id("vpn")).unwrap().remove("laptop");
    assert_eq!(inputs.members().count(), 0);
    assert!(inputs.peers_mut(&id("other")).is_none());
    inputs.networks[0].wireguard.status.accepted = None;
    assert!(inputs.peers_mut(&id("vpn")).is_none());
}

#[test]
fn a_nodes_facts_survive_json_and_a_pool_in_them_is_validated() {
    let node = serving([network("a", json!({})), network("b", json!({}))]);
    assert_eq!(serde_json::from_value::<NodeFacts>(json!(node)).unwrap(), node);
    let bad = json!({"devices": {"wgn0": {"ranges": ["0.0.0.0/0"]}}});
    assert!(serde_json::from_value::<NodeFacts>(bad).is_err());
}

/// A network's pool, whether it is masqueraded, and the route of its one peer. They often overlap.
fn specs() -> impl Strategy<Value = Vec<(&'static str, bool, &'static str)>> {
    let pools = select(vec!["10.8.0.0/24", "10.8.0.0/16", "10.9.0.0/24", "192.0.2.0/24"]);
    let routes = select(vec!["172.16.0.0/16", "172.16.1.0/24", "172.17.0.0/24", "192.0.2.0/28"]);
    prop::collection::vec((pools, any::<bool>(), routes), 1..5)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_two_networks_overlap_on_the_node_and_a_second_pass_moves_nothing(specs in specs()) {
        let networks = || specs.iter().enumerate().map(|(number, (pool, masquerade, route))| {
            let spec = json!({"peerCIDR": pool, "masquerade": {"enabled": masquerade}});
            let site = json!({"address": pool.replace(".0/24", ".2").replace(".0/16", ".2"), "routes": [route]});
            network(&format!("n{number}"), spec).with_peer("site", site)
        });
        let devices = run(networks(), &node()).devices();
        let mut occupied = vec![prefix("192.0.2.0/24")];
        for used in devices.values().flat_map(|device| &device.reserved) {
            prop_assert!(!occupied.iter().any(|other| overlaps(*other, used.prefix)), "{:?}", used);
            occupied.push(used.prefix);
        }
        let again = run(networks(), &NodeFacts { devices: devices.clone(), ..node() }).devices();
        for (name, device) in &devices {
            prop_assert_eq!(&again[name].ranges, &device.ranges);
            prop_assert!(again[name].routes.is_superset(&device.routes));
        }
    }
}
