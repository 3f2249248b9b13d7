//! The choice of gateway, and the slices that follow from it.

use serde_json::{Value, json};

use crate::controller::request::Kind;
use crate::controller::simulation::{Cluster, Fault, NETWORK, PEER};
use crate::kube::report::Floating;

const LEASE_SWAP: &str = "Patch Lease network-wgniqu1cgg6gfdh";

/// `one` is active, and `two` has been a standby for long enough to take over.
fn pair(spec: Value) -> Cluster {
    let mut cluster = Cluster::serving(spec, &["laptop"]);
    cluster.start_gateway("two");
    cluster.run(6);
    cluster
}

fn gateway(cluster: &Cluster, network: &str) -> Value {
    cluster.get(NETWORK, network)["status"]["gateway"].take()
}

#[test]
fn clients_move_when_their_gateways_lease_expires_and_never_move_back() {
    let mut cluster = pair(json!({}));
    cluster.server.events.clear();
    cluster.agents.remove("one");
    assert_eq!(cluster.run(4), [""; 0]);
    let status = "PatchStatus Wireguard vpn";
    assert_eq!(cluster.run(4), [LEASE_SWAP, "Patch EndpointSlice vpn-svc-ipv4", status, status]);
    let conditions = json!({"ready": true, "serving": true, "terminating": false});
    let endpoint =
        json!({"addresses": ["172.30.0.2"], "nodeName": "two", "conditions": conditions});
    assert_eq!(cluster.get("EndpointSlice", "vpn-svc-ipv4")["endpoints"], json!([endpoint]));
    cluster.assert_status(NETWORK, "vpn", "Programmed", "served by two");
    let event = "vpn GatewayChanged: its clients are now sent to two, and no longer to one";
    assert_eq!(cluster.server.events, [event]);

    cluster.start_gateway("one");
    assert_eq!(cluster.run(20), [""; 0]);
}

#[test]
fn a_gateway_that_gives_up_its_lease_is_replaced_at_once_and_no_peer_is_written() {
    let mut cluster = pair(json!({}));
    cluster.agents.remove("one");
    cluster.delete("Lease", "wgnode-system/gateway-one");
    let requests = cluster.run(1);
    assert_eq!(cluster.nodes_behind("vpn-svc"), ["two"]);
    assert!(!requests.iter().any(|request| request.contains(PEER)), "{requests:?}");
}

#[test]
fn when_all_gateways_fall_silent_and_return_nothing_moves() {
    let mut cluster = pair(json!({}));
    cluster.agents.clear();
    cluster.run(15);
    cluster.assert_status(NETWORK, "vpn", "GatewaySilent", "the agent on one");
    assert_eq!(cluster.reason(PEER, "laptop"), "Programmed");
    cluster.start_gateway("two");
    cluster.run(2);
    cluster.start_gateway("one");
    cluster.run(10);
    assert_eq!(cluster.nodes_behind("vpn-svc"), ["one"]);
    assert!(!cluster.server.events.iter().any(|event| event.contains("GatewayChanged")));
}

#[test]
fn a_standby_that_does_not_serve_the_network_gets_no_clients() {
    let mut cluster = pair(json!({}));
    cluster.agents.get_mut("two").unwrap().served.implementation = None;
    cluster.agents.remove("one");
    cluster.run(15);
    assert_eq!(cluster.nodes_behind("vpn-svc"), ["one"]);
}

#[test]
fn a_failover_needs_no_secret_no_peer_and_not_the_main_loop() {
    let mut cluster = pair(json!({}));
    cluster.restart_controller();
    cluster.main = None;
    cluster.agents.remove("one");
    assert_eq!(
        cluster.run(8),
        [LEASE_SWAP, "Patch EndpointSlice vpn-svc-ipv4", "PatchStatus Wireguard vpn"]
    );
    assert_eq!(gateway(&cluster, "vpn"), "two");
}

#[test]
fn a_status_that_cannot_be_written_neither_delays_a_failover_nor_undoes_it() {
    for fault in [Fault::Status(500), Fault::Hang] {
        let mut cluster = pair(json!({}));
        cluster.fault(Kind::Wireguard, "vpn", fault);
        cluster.agents.remove("one");
        cluster.run(8);
        assert_eq!(cluster.nodes_behind("vpn-svc"), ["two"]);
        cluster.start_gateway("one");
        cluster.run(8);
        cluster.server.faults.clear();
        cluster.settle();
        assert_eq!(cluster.nodes_behind("vpn-svc"), ["two"]);
        assert_eq!(gateway(&cluster, "vpn"), "two");
    }
}

#[test]
fn a_slice_that_cannot_be_written_shows_in_its_own_status_and_delays_no_other_network() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    cluster.add_network("lab", json!({}));
    cluster.settle();
    cluster.start_gateway("two");
    cluster.run(6);
    cluster.fault(Kind::EndpointSlice, "lab", Fault::Hang);
    cluster.agents.remove("one");
    cluster.run(11);
    assert_eq!([gateway(&cluster, "lab"), gateway(&cluster, "vpn")], ["one", "two"]);
    assert_eq!(cluster.reason(NETWORK, "lab"), "GatewaySilent");
}

#[test]
fn a_network_is_not_ready_while_its_slice_has_the_old_port() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    cluster.fault(Kind::EndpointSlice, "vpn", Fault::Status(500));
    cluster.edit(NETWORK, "vpn", json!({"agentListenPort": 4500}));
    assert_eq!(cluster.reason(NETWORK, "vpn"), "WaitingForGateway");
    cluster.server.faults.clear();
    cluster.settle();
    assert_eq!(cluster.reason(NETWORK, "vpn"), "Programmed");
    assert_eq!(cluster.get("EndpointSlice", "vpn-svc-ipv4")["ports"][0]["port"], 4500);
    assert_eq!(cluster.get("Service", "vpn-svc")["spec"]["ports"][0]["port"], 51820);
}

#[test]
fn new_networks_are_spread_over_the_gateways_and_get_their_own_ports() {
    let mut cluster = Cluster::new(0);
    ["one", "two"].into_iter().for_each(|node| cluster.start_gateway(node));
    let names = ["a", "b", "c", "d"];
    names.iter().for_each(|name| cluster.add_network(name, json!({})));
    // Every network is planned before any status shows a port.
    cluster.fault(Kind::Wireguard, "", Fault::Hang);
    cluster.settle();
    cluster.server.faults.clear();
    cluster.settle();
    assert_eq!(names.iter().filter(|name| gateway(&cluster, name) == "one").count(), 2);
    let history = cluster.server.store.history(NETWORK).iter().filter_map(|event| match event {
        kube::runtime::watcher::Event::Apply(network) => Some((
            network["status"]["accepted"]["listenPort"].as_u64()?,
            network["metadata"]["name"].to_string(),
        )),
        _ => None,
    });
    let ever_given: std::collections::BTreeSet<_> = history.collect();
    assert!(ever_given.iter().map(|(port, _)| *port).eq(51820..51824), "{ever_given:?}");
}

#[test]
fn a_new_network_waits_a_moment_for_an_idle_gateway_to_report_and_no_longer() {
    for (reports_after_steps, expected) in [(2, "two"), (8, "one")] {
        let mut cluster = pair(json!({}));
        cluster.agents.get_mut("two").unwrap().is_stuck = true;
        cluster.add_network("lab", json!({}));
        (0..reports_after_steps).for_each(|_| cluster.step());
        cluster.agents.get_mut("two").unwrap().is_stuck = false;
        cluster.settle();
        assert_eq!(gateway(&cluster, "lab"), expected);
    }
}

#[test]
fn active_active_uses_every_live_gateway_and_keeps_them_when_all_are_silent() {
    let mut cluster = pair(json!({"gatewayMode": "ActiveActive", "peerIsolation": true}));
    cluster.start_gateway("three");
    cluster.settle();
    assert_eq!(cluster.nodes_behind("vpn-svc"), ["one", "three", "two"]);
    cluster.agents.remove("three");
    cluster.run(8);
    assert_eq!(cluster.nodes_behind("vpn-svc"), ["one", "two"]);
    cluster.agents.clear();
    cluster.run(15);
    assert_eq!(cluster.nodes_behind("vpn-svc"), ["one", "two"]);
}

#[test]
fn a_slice_that_is_deleted_or_loses_its_labels_is_put_right() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    let before = cluster.delete("EndpointSlice", "vpn-svc-ipv4");
    cluster.settle();
    cluster.apply(
        "EndpointSlice",
        "vpn-svc-ipv4",
        json!({"metadata": {"labels": null}, "endpoints": []}),
    );
    cluster.settle();
    let after = cluster.get("EndpointSlice", "vpn-svc-ipv4");
    assert_eq!(after["endpoints"], before["endpoints"]);
    assert_eq!(after["metadata"]["labels"], before["metadata"]["labels"]);
}

#[test]
fn the_slice_and_the_status_follow_a_lease_that_a_standby_has_claimed() {
    let mut cluster = pair(json!({}));
    let claim = json!({"spec": {"holderIdentity": "two"}});
    cluster.apply("Lease", "wgnode-system/network-wgniqu1cgg6gfdh", claim);
    let requests = cluster.run(20);
    assert!(!requests.iter().any(|request| request.contains("Lease")), "{requests:?}");
    assert_eq!(cluster.nodes_behind("vpn-svc"), ["two"]);
    assert_eq!(gateway(&cluster, "vpn"), "two");
}

#[test]
fn clients_stay_where_they_are_until_the_lease_has_changed_hands() {
    let mut cluster = pair(json!({}));
    cluster.fault(Kind::Lease, "network", Fault::Status(500));
    cluster.agents.remove("one");
    cluster.run(15);
    assert_eq!(cluster.nodes_behind("vpn-svc"), ["one"]);
    cluster.server.faults.clear();
    cluster.run(2);
    assert_eq!(cluster.nodes_behind("vpn-svc"), ["two"]);
}

#[test]
fn floating_addresses_lead_a_network_away_from_a_gateway_that_cannot_hold_them() {
    for (follows_leases, floating) in [(false, None), (true, Some(Floating::Unable))] {
        let mut cluster = pair(json!({}));
        let one = cluster.agents.get_mut("one").unwrap();
        (one.follows_leases, one.served.floating) = (follows_leases, floating);
        cluster.run(10);
        assert_eq!(cluster.nodes_behind("vpn-svc"), ["one"], "no other is any better");
        cluster.agents.get_mut("two").unwrap().served.floating = Some(Floating::Able);
        cluster.run(2);
        assert_eq!(cluster.nodes_behind("vpn-svc"), ["two"]);
    }
}
