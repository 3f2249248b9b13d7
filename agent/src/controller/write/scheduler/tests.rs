//! What a failing, hanging or ineffective write does and does not hold up.

use serde_json::json;

use super::{MOST_IN_FLIGHT, OVERDUE_FACTOR, REQUESTS_AT_ONCE};
use crate::controller::request::Kind;
use crate::controller::simulation::{Cluster, Fault, NETWORK, PEER};

fn in_flight(cluster: &Cluster) -> usize {
    cluster.main.as_ref().unwrap().sent.len()
}

#[test]
fn a_peer_whose_writes_fail_or_hang_holds_up_no_other_peer() {
    for (kind, fault) in [
        (Kind::WireguardPeer, Fault::Status(500)),
        (Kind::WireguardPeer, Fault::Hang),
        (Kind::Secret, Fault::Status(500)),
        (Kind::Secret, Fault::Hang),
    ] {
        let mut cluster = Cluster::serving(json!({}), &[]);
        cluster.fault(kind, "broken", fault);
        ["broken", "laptop"].iter().for_each(|name| cluster.add_peer(name, json!({})));
        cluster.run(3);
        assert_eq!(
            [cluster.reason(PEER, "broken"), cluster.reason(PEER, "laptop")],
            ["", "Programmed"]
        );

        cluster.server.faults.clear();
        cluster.run(10);
        assert_eq!(cluster.reason(PEER, "broken"), "Programmed");
    }
}

#[test]
fn more_failing_peers_than_fit_in_a_plan_do_not_crowd_out_another() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    cluster.fault(Kind::WireguardPeer, "broken", Fault::Status(500));
    for number in 0..140 {
        let public_key = cluster.key_pair().1;
        cluster.add_peer(&format!("broken{number}"), json!({"publicKey": public_key}));
    }
    cluster.add_peer("laptop", json!({}));
    cluster.run(1);
    assert_eq!(cluster.reason(PEER, "laptop"), "Programmed");
}

#[test]
fn more_hanging_peers_than_may_be_in_flight_do_not_hold_up_another() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    cluster.fault(Kind::Secret, "slow", Fault::Hang);
    (0..2 * REQUESTS_AT_ONCE)
        .for_each(|number| cluster.add_peer(&format!("slow{number}"), json!({})));
    cluster.add_peer("laptop", json!({}));
    cluster.run(10);
    assert_eq!(cluster.reason(PEER, "laptop"), "Programmed");
}

#[test]
fn a_config_or_a_service_that_cannot_be_written_holds_up_no_rotation_and_is_reported() {
    for (kind, name) in [(Kind::Secret, "vpn-peer-configs"), (Kind::Service, "vpn-svc")] {
        for fault in [Fault::Status(500), Fault::Hang] {
            let mut cluster = Cluster::serving(json!({}), &["laptop"]);
            cluster.fault(kind, name, fault);
            let (private, public) = cluster.key_pair();
            cluster.put_secret("laptop-peer", json!({"privateKey": private}));
            cluster.edit(NETWORK, "vpn", json!({"mtu": "1300", "serviceType": "NodePort"}));
            cluster.run(4);
            assert_eq!(cluster.get(PEER, "laptop")["status"]["accepted"]["publicKey"], public);
            assert_eq!(cluster.holds(PEER, "laptop", "Ready"), kind == Kind::Service);
            cluster.assert_status(NETWORK, "vpn", "WriteFailing", name);

            cluster.server.faults.clear();
            cluster.run(12);
            assert_eq!(
                [cluster.reason(PEER, "laptop"), cluster.reason(NETWORK, "vpn")],
                ["Programmed"; 2]
            );
            assert!(cluster.config("laptop").contains(&private));
        }
    }
}

#[test]
fn a_record_waits_until_the_gateways_have_its_keys() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    cluster.fault(Kind::Secret, "wgn", Fault::Status(500));
    let preshared = cluster.key_pair().0;
    cluster.put_secret("laptop-peer", json!({"presharedKey": preshared}));
    cluster.add_peer("phone", json!({}));
    cluster.add_network("lab", json!({}));
    cluster.settle();
    assert_eq!(cluster.get(PEER, "laptop")["status"]["accepted"]["preshared"], false);
    assert!(cluster.get(NETWORK, "lab")["status"].is_null());
    assert_eq!(cluster.reason(PEER, "phone"), "Programmed");
}

#[test]
fn requests_are_bounded_for_each_network_and_for_all_together() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    cluster.fault(Kind::Secret, "slow", Fault::Hang);
    let add_slow_peers = |cluster: &mut Cluster, network: &str| {
        for number in 0..140 {
            cluster.add_peer(&format!("slow-{network}-{number}"), json!({"wireguardRef": network}));
        }
    };
    add_slow_peers(&mut cluster, "vpn");
    let others = ["a", "b", "c", "d"];
    others.iter().for_each(|name| cluster.add_network(name, json!({})));
    cluster.step();
    assert_eq!(in_flight(&cluster), REQUESTS_AT_ONCE);
    cluster.run(10);
    assert_eq!(in_flight(&cluster), OVERDUE_FACTOR * REQUESTS_AT_ONCE);
    assert_eq!(cluster.reason(NETWORK, "d"), "Programmed");

    others.iter().for_each(|name| add_slow_peers(&mut cluster, name));
    cluster.run(10);
    assert_eq!(in_flight(&cluster), OVERDUE_FACTOR * MOST_IN_FLIGHT);
}

#[test]
fn a_write_that_fails_or_changes_nothing_is_repeated_ever_more_slowly() {
    for fault in [Fault::Status(500), Fault::Status(409), Fault::Ignore] {
        let mut cluster = Cluster::serving(json!({}), &["laptop"]);
        cluster.fault(Kind::WireguardPeer, "laptop", fault);
        cluster.edit(PEER, "laptop", json!({"disabled": true}));
        cluster.run(30);
        let repeats = cluster.run(60).len();
        assert!((5..=7).contains(&repeats), "{repeats} requests in a minute");
    }
}

#[test]
fn a_changed_request_does_not_wait_for_the_backoff_of_the_old_one() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    cluster.fault(Kind::Service, "vpn-svc", Fault::Status(422));
    cluster.edit(NETWORK, "vpn", json!({"port": 30020}));
    cluster.run(13);
    cluster.assert_status(NETWORK, "vpn", "WriteRefused", "422");

    cluster.server.faults.clear();
    let requests = cluster.edit(NETWORK, "vpn", json!({"port": 30021}));
    assert_eq!(requests[0], "Patch Service vpn-svc");
    assert_eq!(cluster.reason(NETWORK, "vpn"), "Programmed");
}

#[test]
fn a_late_answer_does_not_bring_a_deleted_peer_back() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    cluster.main.as_mut().unwrap().delays_answers = true;
    let requests = cluster.edit(PEER, "laptop", json!({"disabled": true}));
    assert_eq!(requests, ["PatchStatus WireguardPeer laptop"]);
    cluster.delete(PEER, "laptop");
    cluster.step();
    cluster.main.as_mut().unwrap().delays_answers = false;
    cluster.settle();
    assert!(cluster.secret("vpn-peer-configs").is_empty());
}

#[test]
fn a_slow_write_does_not_overwrite_what_a_user_wrote_meanwhile() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    cluster.fault(Kind::WireguardPeer, "laptop", Fault::Hang);
    cluster.edit(PEER, "laptop", json!({"address": null}));
    assert_eq!(in_flight(&cluster), 1);
    cluster.edit(PEER, "laptop", json!({"address": "10.8.0.9"}));
    cluster.server.faults.clear();
    cluster.settle();
    assert_eq!(cluster.get(PEER, "laptop")["spec"]["address"], "10.8.0.9");
}
