//! A new peer, between the write to its spec and its first status.

use serde_json::json;

use crate::controller::request::Kind;
use crate::controller::simulation::{Cluster, Fault, PEER};
use crate::kube::provisional::ANNOTATION;

/// With the ready peer `older`, and `laptop`, which the gateway is yet to report.
fn with_provisional_laptop() -> Cluster {
    let mut cluster = Cluster::serving(json!({}), &["older"]);
    set_stuck(&mut cluster, true);
    cluster.add_peer("laptop", json!({}));
    cluster.settle();
    let laptop = cluster.get(PEER, "laptop");
    assert!(
        laptop["status"]["status"].is_null() && laptop["spec"]["address"] == "10.8.0.3",
        "{laptop}"
    );
    cluster
}

fn set_stuck(cluster: &mut Cluster, is_stuck: bool) {
    cluster.agents.get_mut("one").unwrap().is_stuck = is_stuck;
}

#[test]
fn a_provisional_record_holds_its_address_across_a_restart_and_becomes_the_status() {
    let mut cluster = with_provisional_laptop();
    let config = cluster.secret("vpn-peer-configs")["laptop"].clone();
    cluster.restart_controller();
    cluster.edit(PEER, "older", json!({"address": "10.8.0.3"}));
    cluster.assert_status(PEER, "older", "Invalid", "10.8.0.3 belongs to WireguardPeer laptop");

    set_stuck(&mut cluster, false);
    assert_eq!(cluster.settle(), ["PatchStatus WireguardPeer laptop"]);
    assert_eq!(cluster.reason(PEER, "laptop"), "Programmed");
    let record = cluster.get(PEER, "laptop")["status"]["accepted"].take();
    assert!(record["keyFromSecret"] == true && record["assigned"] == json!(["10.8.0.3"]));
    assert_eq!(cluster.config("laptop"), config);
}

#[test]
fn the_first_status_waits_for_a_gateway_that_is_behind_only_while_it_makes_progress() {
    let mut cluster = with_provisional_laptop();
    cluster.run(6);
    cluster.agents.get_mut("one").unwrap().advance_one_version(cluster.now);
    cluster.run(6);
    assert!(cluster.get(PEER, "laptop")["status"]["status"].is_null());
    cluster.run(6);
    assert_eq!(cluster.reason(PEER, "laptop"), "WaitingForGateway");
}

#[test]
fn an_edit_before_the_first_status_costs_the_peer_neither_its_key_nor_its_address() {
    let forged = json!({"metadata": {"annotations": {ANNOTATION: "AAAA {}"}}});
    for edit in [json!({"spec": {"uploadSpeed": {"config": 1}}}), forged] {
        let mut cluster = with_provisional_laptop();
        let config = cluster.secret("vpn-peer-configs")["laptop"].clone();
        cluster.apply(PEER, "laptop", edit);
        cluster.settle();
        assert_eq!(cluster.reason(PEER, "laptop"), "WaitingForGateway");
        assert_eq!(cluster.get(PEER, "laptop")["status"]["accepted"]["keyFromSecret"], true);
        assert_eq!(cluster.config("laptop"), config);
    }
}

#[test]
fn a_gateway_that_ignores_provisional_records_confirms_only_a_record_in_the_status() {
    let mut cluster = with_provisional_laptop();
    cluster.agents.get_mut("one").unwrap().reads_provisional_records = false;
    set_stuck(&mut cluster, false);
    assert_eq!(cluster.settle(), ["PatchStatus WireguardPeer laptop"; 2]);

    cluster.add_peer("phone", json!({}));
    let writes =
        ["PatchStatus", "Patch", "PatchStatus"].map(|v| format!("{v} WireguardPeer phone"));
    assert!(cluster.settle().ends_with(&writes));
    assert_eq!(["laptop", "phone"].map(|name| cluster.reason(PEER, name)), ["Programmed"; 2]);
}

#[test]
fn a_record_goes_into_the_status_if_the_write_to_the_spec_is_refused_or_has_no_effect() {
    for fault in [Fault::Status(403), Fault::Ignore] {
        let mut cluster = Cluster::serving(json!({}), &[]);
        cluster.fault(Kind::WireguardPeer, "laptop", fault);
        cluster.add_peer("laptop", json!({}));
        let mut requests = cluster.settle();
        requests.retain(|request| request.contains("WireguardPeer"));
        let expected = ["Patch WireguardPeer laptop", "PatchStatus WireguardPeer laptop"];
        assert_eq!(requests[..2], expected);
    }
}

#[test]
fn the_first_peers_of_a_network_get_their_checksums_with_their_only_status() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    ["a", "b", "c"].iter().for_each(|name| cluster.add_peer(name, json!({})));
    let requests = cluster.settle();
    assert_eq!(requests.iter().filter(|request| request.starts_with("PatchStatus")).count(), 3);
}
