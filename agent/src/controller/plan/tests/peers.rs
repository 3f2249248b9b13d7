//! A peer's status, what is written back to its spec, and its config.

use std::time::Duration;

use serde_json::json;

use crate::controller::request::Kind;
use crate::controller::simulation::{Cluster, Fault, NETWORK, PEER};

#[test]
fn a_peer_is_ready_only_once_its_gateway_reports_it() {
    let mut cluster = Cluster::new(0);
    cluster.add_network("vpn", json!({}));
    cluster.add_peer("first", json!({}));
    cluster.settle();
    cluster.assert_status(NETWORK, "vpn", "NoGateway", "kubectl label node");
    assert_eq!(cluster.reason(PEER, "first"), "WaitingForGateway");
    cluster.start_gateway("one");
    cluster.settle();

    cluster.agents.get_mut("one").unwrap().is_stuck = true;
    cluster.add_peer("second", json!({}));
    cluster.edit(PEER, "first", json!({"uploadSpeed": {"config": 1}}));
    assert_eq!(cluster.reason(PEER, "first"), "", "its status is of the last generation");
    assert_eq!(cluster.reason(PEER, "second"), "");
    cluster.run(9);
    assert_eq!(cluster.get(PEER, "second")["status"]["status"], "pending");
    cluster.agents.get_mut("one").unwrap().is_stuck = false;
    cluster.settle();
    assert_eq!(["first", "second"].map(|name| cluster.reason(PEER, name)), ["Programmed"; 2]);
}

#[test]
fn what_a_gateway_refuses_or_warns_of_is_in_the_status() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    let served = &mut cluster.agents.get_mut("one").unwrap().served;
    served.refused.insert("laptop".to_owned(), "its route is the node's".to_owned());
    (served.refused_more, served.warning) = (true, Some("FORWARD drops".to_owned()));
    cluster.add_peer("unnamed", json!({}));
    cluster.run(11);
    cluster.assert_status(PEER, "laptop", "GatewayError", "on one: its route is the node's");
    assert_eq!(cluster.condition(PEER, "unnamed", "Ready")["reason"], "WaitingForGateway");
    assert_eq!(cluster.condition(NETWORK, "vpn", "Degraded")["reason"], "ForwardingBlocked");

    cluster.agents.get_mut("one").unwrap().served.warns_of_sites = true;
    cluster.settle();
    assert_eq!(cluster.condition(NETWORK, "vpn", "Degraded")["reason"], "SiteOrDNSFailed");

    cluster.agents.get_mut("one").unwrap().served.error = Some("the port is in use".to_owned());
    cluster.settle();
    cluster.assert_status(NETWORK, "vpn", "GatewayError", "on one: the port is in use");
}

#[test]
fn a_bad_peer_is_refused_alone_and_with_the_cause() {
    let mut cluster = Cluster::serving(json!({"peerCIDR": "10.8.0.0/30"}), &["good"]);
    let good = cluster.get(PEER, "good");
    cluster.put_secret("damaged-peer", json!({"privateKey": "half a key"}));
    for (name, spec, cause) in [
        ("damaged", json!({}), "Secret damaged-peer, entry privateKey: not a WireGuard key"),
        ("same-address", json!({"address": "10.8.0.2"}), "10.8.0.2 belongs to WireguardPeer good"),
        (
            "same-key",
            json!({"publicKey": good["spec"]["publicKey"]}),
            "belongs to WireguardPeer good",
        ),
        ("too-many", json!({}), "the pool 10.8.0.0/30 is full"),
    ] {
        cluster.add_peer(name, spec);
        cluster.settle();
        cluster.assert_status(PEER, name, "Invalid", cause);
        assert!(cluster.holds(PEER, name, "Stalled"));
        assert!(cluster.server.events.last().unwrap().starts_with(&format!("{name} Invalid: ")));
    }
    assert_eq!(cluster.get(PEER, "good"), good);

    cluster.edit(NETWORK, "vpn", json!({"peerCIDR": "10.8.0.0/29"}));
    assert_eq!(cluster.get(PEER, "too-many")["spec"]["address"], "10.8.0.3");
    assert!(!cluster.holds(PEER, "too-many", "Stalled"));
}

#[test]
fn text_that_would_add_a_line_to_a_config_is_refused_and_the_config_stays() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    let config = cluster.config("laptop");
    cluster.server.events.clear();
    cluster.edit(NETWORK, "vpn", json!({"dns": "192.0.2.53\nPreUp = true"}));
    cluster.assert_status(NETWORK, "vpn", "Invalid", "the last valid settings stay in force");
    assert_eq!(cluster.server.events.len(), 1, "{:?}", cluster.server.events);
    cluster.edit(PEER, "laptop", json!({"allowedIPs": "0.0.0.0/0\n[Interface]\nPreUp = true"}));
    cluster.assert_status(PEER, "laptop", "Invalid", "spec.allowedIPs");
    assert_eq!(cluster.get(PEER, "laptop")["status"]["accepted"]["suspended"], true);
    assert_eq!(cluster.config("laptop"), config);
}

#[test]
fn a_peer_expires_by_itself_and_keeps_its_key_and_its_address() {
    let mut cluster = Cluster::serving(json!({}), &["guest"]);
    let (config, end) = (cluster.config("guest"), cluster.now.after(Duration::from_secs(20)).time);
    cluster.edit(PEER, "guest", json!({"expiresAt": end}));
    assert_eq!(cluster.run(17), [""; 0]);
    assert_eq!(cluster.run(2), ["PatchStatus WireguardPeer guest"]);
    cluster.assert_status(PEER, "guest", "Expired", "it keeps its key and its address");
    cluster.edit(PEER, "guest", json!({"expiresAt": null}));
    assert_eq!(
        (cluster.reason(PEER, "guest"), cluster.config("guest")),
        ("Programmed".into(), config)
    );
}

#[test]
fn a_peer_gets_an_address_in_each_pool_and_in_no_other_family() {
    for (ipv6_only, addresses) in [(false, "10.8.0.2, fd00:8::2"), (true, "fd00:8::2")] {
        let spec = json!({"peerCIDRv6": "fd00:8::/64", "ipv6Only": ipv6_only});
        let cluster = Cluster::serving(spec, &["laptop"]);
        assert!(cluster.config("laptop").contains(&format!("\nAddress = {addresses}\n")));
        let spec = cluster.get(PEER, "laptop")["spec"].take();
        assert!(spec["addressV6"] == "fd00:8::2" && spec["address"].is_null() == ipv6_only);
    }
}

#[test]
fn what_a_replace_erases_from_a_spec_is_put_back() {
    let mut cluster = Cluster::serving(json!({}), &["first", "laptop"]);
    cluster.delete(PEER, "first");
    let spec = cluster.get(PEER, "laptop")["spec"].take();
    cluster.edit(
        PEER,
        "laptop",
        json!({"address": null, "publicKey": null, "privateKeyRef": null}),
    );
    assert_eq!(cluster.get(PEER, "laptop")["spec"], spec);
    assert!(cluster.secret("vpn-peer-configs").keys().eq(["laptop"]));
}

#[test]
fn an_address_that_two_leaders_gave_out_stays_with_the_older_peer() {
    let mut cluster = Cluster::serving(json!({}), &["older", "younger"]);
    let record = json!({"addresses": ["10.8.0.2"], "assigned": ["10.8.0.2"]});
    let twice = json!({"spec": {"address": "10.8.0.2"}, "status": {"accepted": record}});
    cluster.apply(PEER, "younger", twice);
    cluster.settle();
    for (name, address) in [("older", "10.8.0.2"), ("younger", "10.8.0.3")] {
        assert_eq!(cluster.get(PEER, name)["spec"]["address"], address);
        assert!(cluster.config(name).contains(address) && cluster.holds(PEER, name, "Ready"));
    }
}

#[test]
fn configs_move_on_to_a_further_secret_and_are_never_missing_meanwhile() {
    let mut cluster = Cluster::serving(json!({}), &["a", "b"]);
    let filler = "x".repeat((1 << 20) - 6000);
    cluster.put_secret("vpn-peer-configs", json!({"note": filler}));
    let prefixes: Vec<_> = (0..250).map(|n| format!("10.100.{n}.0/24")).collect();
    cluster.fault(Kind::Secret, "vpn-peer-configs-2", Fault::Status(500));
    cluster.apply(NETWORK, "vpn", json!({"spec": {"allowedIPs": prefixes.join(",")}}));
    cluster.step();
    assert!(cluster.secret("vpn-peer-configs").keys().eq(["a", "b", "note"]));

    cluster.server.faults.clear();
    cluster.run(1);
    assert!(cluster.secret("vpn-peer-configs").keys().eq(["a", "note"]));
    assert_eq!(cluster.get(PEER, "b")["status"]["configSecret"], "vpn-peer-configs-2");
    cluster.delete("Secret", "vpn-peer-configs");
    cluster.run(1);
    assert!(["a", "b"].iter().all(|name| cluster.config(name).contains("10.100.249.0/24")));
}

#[test]
fn a_config_that_is_refused_is_reported_and_other_peers_stay_ready() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    cluster.fault(Kind::Secret, "vpn-peer-configs", Fault::Status(403));
    cluster.add_peer("phone", json!({}));
    cluster.settle();
    cluster.assert_status(NETWORK, "vpn", "WriteRefused", "403");
    let reasons = ["laptop", "phone"].map(|name| cluster.reason(PEER, name));
    assert_eq!(reasons, ["Programmed", "WaitingForAddress"]);
}

#[test]
fn a_change_of_metadata_alone_causes_no_write() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    let secrets = ["vpn", "laptop-peer", "vpn-peer-configs"].map(|name| ("Secret", name));
    let others = [(NETWORK, "vpn"), (PEER, "laptop"), ("Service", "vpn-svc"), ("Node", "one")];
    for (kind, name) in secrets.into_iter().chain(others) {
        let mark = json!({"example.com/synced": "now"});
        cluster.apply(kind, name, json!({"metadata": {"labels": mark, "annotations": mark}}));
    }
    let requests = cluster.settle();
    assert!(requests.iter().all(|request| request.starts_with("Get Secret")), "{requests:?}");
}

#[test]
fn the_configs_of_peers_that_keep_coming_are_written_in_batches() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    let first = cluster.server.requests.len();
    for number in 0..70 {
        cluster.add_peer(&format!("p{number}"), json!({}));
        cluster.main.as_mut().unwrap().step(&mut cluster.server, cluster.now);
    }
    assert!(cluster.secret("vpn-peer-configs").contains_key("p0"), "they do not wait for ever");
    cluster.settle();
    let writes = cluster.server.requests[first..].iter().filter(|r| r.ends_with("peer-configs"));
    assert_eq!((writes.count(), cluster.secret("vpn-peer-configs").len()), (3, 70));
}

#[test]
fn a_generation_is_ready_only_when_every_gateway_in_use_has_applied_it() {
    for (mode, needs_both) in [("ActiveStandby", false), ("ActiveActive", true)] {
        for stuck in ["one", "two"] {
            let mut cluster =
                Cluster::serving(json!({"gatewayMode": mode, "peerIsolation": true}), &["laptop"]);
            cluster.start_gateway("two");
            cluster.settle();
            cluster.agents.get_mut(stuck).unwrap().is_stuck = true;
            let rules = json!({"egressNetworkPolicies": [{"action": "Reject"}]});
            cluster.edit(NETWORK, "vpn", rules.clone());
            cluster.edit(PEER, "laptop", rules);
            let are_ready = |cluster: &Cluster| {
                [(NETWORK, "vpn"), (PEER, "laptop")]
                    .map(|(kind, name)| cluster.reason(kind, name) == "Programmed")
            };
            assert_eq!(are_ready(&cluster), [stuck == "two" && !needs_both; 2], "{mode}, {stuck}");

            cluster.agents.get_mut(stuck).unwrap().is_stuck = false;
            cluster.settle();
            assert_eq!(are_ready(&cluster), [true; 2]);
        }
    }
}
