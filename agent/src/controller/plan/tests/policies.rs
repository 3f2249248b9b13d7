//! The status of policies, `allowedIPs: auto`, and gateways that are too old for either.

use serde_json::{Value, json};

use crate::controller::simulation::{Cluster, NETWORK, PEER, POLICY};

fn add_policy(cluster: &mut Cluster, rules: Value) {
    let selector = json!({"matchLabels": {"team": "db"}});
    cluster.edit(
        POLICY,
        "db",
        json!({"wireguardRef": "vpn", "peerSelector": selector, "rules": rules}),
    );
}

fn join_team(cluster: &mut Cluster, peer: &str) {
    cluster.apply(PEER, peer, json!({"metadata": {"labels": {"team": "db"}}}));
    cluster.settle();
}

#[test]
fn the_status_counts_the_peers_names_the_rules_that_match_nothing_and_then_rests() {
    let mut cluster = Cluster::serving(json!({}), &["ann", "bob"]);
    add_policy(
        &mut cluster,
        json!([
            {"action": "Accept", "to": {"ip": "10.0.0.0/8"}},
            {"action": "Accept", "to": {"service": {"name": "postgres"}}},
            {"action": "Reject", "to": {"peers": {"matchLabels": {"role": "printer"}}}},
        ]),
    );
    cluster.assert_status(POLICY, "db", "Enforced", "spec.peerSelector: no peer has these labels");
    join_team(&mut cluster, "ann");
    cluster.assert_status(POLICY, "db", "Enforced", "set defaultAction: Reject");
    let unmatched = |cluster: &Cluster| -> Vec<Value> {
        let all = cluster.get(POLICY, "db")["status"]["unmatchedRules"].take();
        all.as_array().unwrap().iter().map(|rule| rule["index"].clone()).collect()
    };
    assert_eq!(cluster.get(POLICY, "db")["status"]["selectedPeers"], 1);
    assert_eq!(unmatched(&cluster), [1, 2]);

    cluster.edit("cluster-ips", "postgres", json!({"clusterIPs": ["10.96.0.7"]}));
    cluster.edit(NETWORK, "vpn", json!({"defaultAction": "Reject"}));
    assert_eq!(unmatched(&cluster), [2]);
    assert!(!cluster.get(POLICY, "db").to_string().contains("defaultAction"));
    assert_eq!(cluster.run(10), [""; 0]);
}

#[test]
fn a_policy_is_ready_only_once_the_gateway_has_it_and_an_invalid_edit_keeps_its_record() {
    let mut cluster = Cluster::serving(json!({}), &["ann"]);
    cluster.agents.get_mut("one").unwrap().is_stuck = true;
    add_policy(&mut cluster, json!([{"action": "Reject"}]));
    cluster.assert_status(POLICY, "db", "WaitingForGateway", "waiting for one to enforce it");
    cluster.agents.get_mut("one").unwrap().is_stuck = false;
    cluster.settle();
    assert_eq!(cluster.reason(POLICY, "db"), "Enforced");

    add_policy(&mut cluster, json!([{"action": "Reject", "to": {"ip": "10.0.0.300"}}]));
    cluster.assert_status(POLICY, "db", "Invalid", "its last valid form stays in force");
    assert_eq!(
        cluster.get(POLICY, "db")["status"]["accepted"]["spec"]["rules"],
        json!([{"action": "Reject"}])
    );
    cluster.edit(POLICY, "other", json!({"wireguardRef": "vnp"}));
    cluster.assert_status(POLICY, "other", "WaitingForWireguard", "no Wireguard \"vnp\"");
}

#[test]
fn an_automatic_config_follows_labels_and_services_and_says_that_it_has_changed() {
    let spec = json!({"defaultAction": "Reject", "allowedIPs": "auto", "dns": "10.96.0.10"});
    let mut cluster = Cluster::serving(spec, &["ann"]);
    add_policy(
        &mut cluster,
        json!([{"action": "Accept", "to": {"service": {"name": "postgres"}}}]),
    );
    join_team(&mut cluster, "ann");
    assert!(cluster.config("ann").contains("AllowedIPs = 10.8.0.1/32, 10.96.0.10/32\n"));
    cluster.edit("cluster-ips", "postgres", json!({"clusterIPs": ["10.96.0.7"]}));
    assert!(
        cluster.config("ann").contains("AllowedIPs = 10.8.0.1/32, 10.96.0.7/32, 10.96.0.10/32\n")
    );
    assert!(cluster.holds(PEER, "ann", "ConfigChanged"));
}

#[test]
fn a_network_with_a_policy_or_a_closed_default_is_never_led_to_an_old_gateway() {
    let closings: [fn(&mut Cluster); 2] = [
        |cluster| add_policy(cluster, json!([{"action": "Reject"}])),
        |cluster| _ = cluster.edit(NETWORK, "vpn", json!({"defaultAction": "Reject"})),
    ];
    for close in closings {
        let mut cluster = Cluster::serving(json!({}), &["ann"]);
        cluster.agents.get_mut("one").unwrap().enforces_policies = false;
        cluster.settle();
        assert_eq!(cluster.nodes_behind("vpn-svc"), ["one"]);
        close(&mut cluster);
        assert_eq!(cluster.nodes_behind("vpn-svc"), [""; 0]);
        cluster.assert_status(
            NETWORK,
            "vpn",
            "NoGateway",
            "one cannot enforce its policy: it is too old",
        );

        cluster.start_gateway("two");
        cluster.settle();
        assert_eq!(cluster.nodes_behind("vpn-svc"), ["two"]);
        cluster.agents.remove("two");
        cluster.run(30);
        assert_eq!(cluster.nodes_behind("vpn-svc"), ["two"]);
    }
}
