//! What an API server refuses for one object holds up no other.

use serde_json::json;

use crate::controller::request::Kind;
use crate::controller::simulation::{Cluster, Fault, PEER};

#[test]
fn a_name_too_long_for_the_second_config_costs_only_that_config() {
    let mut cluster = Cluster::serving(json!({"tunnel": {"enabled": true, "dualMode": true}}), &[]);
    let long = "a".repeat(247);
    [&*long, "laptop"].iter().for_each(|name| cluster.add_peer(name, json!({})));
    cluster.settle();
    assert!(cluster.secret("vpn-peer-configs").keys().eq([&*long, "laptop", "laptop.tunnel"]));
    assert!(cluster.get(PEER, &long)["status"]["message"].to_string().contains("too long"));
}

#[test]
fn a_restored_secret_that_may_not_be_adopted_is_reported_and_its_peer_is_served() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    let (config, spec) = (cluster.config("laptop"), cluster.delete(PEER, "laptop")["spec"].take());
    cluster.fault(Kind::Secret, "laptop-peer", Fault::Status(403));
    cluster.apply(PEER, "laptop", json!({"spec": spec}));
    cluster.add_peer("phone", json!({}));
    cluster.settle();
    assert_eq!(["laptop", "phone"].map(|name| cluster.reason(PEER, name)), ["Programmed"; 2]);
    assert_eq!(cluster.config("laptop"), config);
    cluster.assert_status(PEER, "laptop", "Programmed", "remove its ownerReferences");
}
