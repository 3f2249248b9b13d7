//! A peer whose config has changed in more than its keys says so, until the client has the new one.

use serde_json::json;
use wgnode_api::{CONFIG_CHANGED, CONFIG_DELIVERED};

use crate::controller::simulation::{Cluster, NETWORK, PEER};

fn message(cluster: &Cluster, peer: &str) -> String {
    assert!(cluster.holds(PEER, peer, CONFIG_CHANGED));
    cluster.condition(PEER, peer, CONFIG_CHANGED)["message"].as_str().unwrap().to_owned()
}

#[test]
fn the_changed_lines_are_named_until_the_config_is_delivered() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    let public = cluster.key_pair().1;
    cluster.add_peer("own-key", json!({"publicKey": public}));
    cluster.settle();
    assert!(cluster.condition(PEER, "laptop", CONFIG_CHANGED).is_null());

    cluster.edit(NETWORK, "vpn", json!({"dns": "192.0.2.53", "mtu": "1300"}));
    cluster.restart_controller();
    cluster.settle();
    for peer in ["laptop", "own-key"] {
        assert!(message(&cluster, peer).contains("changed in DNS, MTU;"));
        assert_eq!(cluster.reason(PEER, peer), "Programmed");
    }

    let hash = message(&cluster, "laptop").rsplit('=').next().unwrap().to_owned();
    cluster.apply(PEER, "laptop", json!({"metadata": {"annotations": {CONFIG_DELIVERED: hash}}}));
    cluster.settle();
    assert!(!cluster.holds(PEER, "laptop", CONFIG_CHANGED));

    // The annotation stands for one config, and not for the next.
    cluster.edit(PEER, "laptop", json!({"allowedIPs": "10.0.0.0/8"}));
    assert!(message(&cluster, "laptop").contains("changed in AllowedIPs;"));
}

#[test]
fn a_change_that_is_undone_or_that_no_config_shows_needs_no_delivery() {
    let mut cluster = Cluster::serving(json!({"mtu": "1400"}), &["laptop"]);
    cluster.edit(PEER, "laptop", json!({"egressNetworkPolicies": [{"action": "Reject"}]}));
    assert!(!cluster.holds(PEER, "laptop", CONFIG_CHANGED));
    for (mtu, has_changed) in [("1300", true), ("1400", false)] {
        cluster.edit(NETWORK, "vpn", json!({"mtu": mtu}));
        assert_eq!(cluster.holds(PEER, "laptop", CONFIG_CHANGED), has_changed);
    }
}
