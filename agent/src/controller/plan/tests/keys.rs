//! Keys are made once, adopted where they exist, and never replaced.

use serde_json::json;

use crate::controller::request::Kind;
use crate::controller::simulation::{Cluster, Fault, NETWORK, PEER};

#[test]
fn a_new_peer_costs_one_read_its_key_its_config_and_two_writes_to_itself() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    cluster.add_peer("laptop", json!({}));
    let expected = [
        "Get Secret laptop-peer",
        "Create Secret laptop-peer",
        "Patch Secret vpn-peer-configs",
        "Patch WireguardPeer laptop",
        "PatchStatus WireguardPeer laptop",
    ];
    assert_eq!(cluster.settle(), expected);
    let owner = |secret| cluster.get("Secret", secret)["metadata"]["ownerReferences"][0].clone();
    assert_eq!(owner("laptop-peer")["uid"], cluster.get(PEER, "laptop")["metadata"]["uid"]);
    assert!(owner("vpn").is_null());
}

#[test]
fn secrets_that_exist_are_used_and_left_as_they_are() {
    let mut cluster = Cluster::new(0);
    let (server, peer, stale) = (cluster.key_pair(), cluster.key_pair(), cluster.key_pair().1);
    for (name, key) in [("vpn", &server.0), ("laptop-peer", &peer.0)] {
        cluster.put_secret(name, json!({"privateKey": format!("{key}\n"), "publicKey": stale}));
    }
    let before = ["vpn", "laptop-peer"].map(|name| cluster.get("Secret", name));
    cluster.add_network("vpn", json!({}));
    cluster.add_peer("laptop", json!({}));
    cluster.settle();

    assert_eq!(cluster.get(NETWORK, "vpn")["status"]["uniqueIdentifier"], server.1);
    assert_eq!(cluster.get(PEER, "laptop")["spec"]["publicKey"], peer.1);
    assert!(cluster.config("laptop").contains(&format!("PrivateKey = {}\n", peer.0)));
    assert_eq!(["vpn", "laptop-peer"].map(|name| cluster.get("Secret", name)), before);
}

#[test]
fn a_peer_waits_for_the_secret_that_it_names() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    let place = json!({"secretKeyRef": {"name": "vault", "key": "wg"}});
    cluster.add_peer("laptop", json!({"privateKeyRef": place}));
    cluster.settle();
    cluster.assert_status(PEER, "laptop", "WaitingForSecret", "Secret vault, entry wg");

    let (private, public) = cluster.key_pair();
    cluster.put_secret("vault", json!({"wg": private}));
    cluster.settle();
    let spec = cluster.get(PEER, "laptop")["spec"].take();
    assert!(spec["publicKey"] == public && spec["privateKeyRef"] == place);
    assert_eq!(cluster.reason(PEER, "laptop"), "Programmed");
    assert!(cluster.get("Secret", "laptop-peer").is_null());
}

#[test]
fn a_secret_name_that_would_address_another_resource_is_never_requested() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    let place = json!({"secretKeyRef": {"name": "../services/x", "key": "wg"}});
    cluster.add_peer("laptop", json!({"privateKeyRef": place}));
    assert_eq!(cluster.settle(), ["Get Secret laptop-peer", "PatchStatus WireguardPeer laptop"]);
}

#[test]
fn a_secret_with_half_a_key_pair_is_not_given_a_new_one() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    let half = json!({"publicKey": cluster.key_pair().1});
    ["laptop-peer", "lab"].iter().for_each(|name| cluster.put_secret(name, half.clone()));
    cluster.add_peer("laptop", json!({}));
    cluster.add_network("lab", json!({}));
    cluster.settle();
    cluster.assert_status(PEER, "laptop", "WaitingForSecret", "though the Secret has a publicKey");
    cluster.assert_status(NETWORK, "lab", "Invalid", "though the Secret has a publicKey");
    assert!(["laptop-peer", "lab"].iter().all(|name| json!(cluster.secret(name)) == half));
}

#[test]
fn a_lost_or_damaged_server_key_degrades_the_network_until_it_returns() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    let (keys, config) = (json!(cluster.secret("vpn")), cluster.config("laptop"));
    cluster.delete("Secret", "vpn");
    cluster.restart_controller();
    cluster.add_peer("phone", json!({}));
    cluster.settle();
    cluster.assert_status(NETWORK, "vpn", "Programmed", "Secret vpn, entry privateKey: missing");
    assert_eq!(cluster.condition(NETWORK, "vpn", "Degraded")["reason"], "KeyUnavailable");
    assert_eq!(cluster.reason(PEER, "phone"), "Programmed");
    assert!(cluster.get("Secret", "vpn").is_null());

    cluster.put_secret("vpn", json!({"privateKey": "damaged"}));
    cluster.settle();
    cluster.assert_status(NETWORK, "vpn", "Programmed", "not a WireGuard key");

    cluster.put_secret("vpn", keys);
    cluster.settle();
    assert!(!cluster.holds(NETWORK, "vpn", "Degraded"));
    assert!(!cluster.holds(PEER, "laptop", "ConfigOutdated"));
    assert_eq!(cluster.config("laptop"), config);
}

#[test]
fn a_peers_lost_keys_leave_its_config_and_their_return_touches_that_peer_alone() {
    let mut cluster = Cluster::serving(json!({}), &["laptop", "phone"]);
    let preshared = cluster.key_pair().0;
    cluster.put_secret("laptop-peer", json!({"presharedKey": preshared}));
    cluster.settle();
    let (keys, config) = (json!(cluster.secret("laptop-peer")), cluster.config("laptop"));
    ["laptop-peer", "phone-peer"].iter().for_each(|name| _ = cluster.delete("Secret", name));
    cluster.settle();
    assert!(cluster.holds(PEER, "laptop", "Degraded") && cluster.holds(PEER, "laptop", "Ready"));
    assert_eq!(cluster.config("laptop"), config);

    cluster.put_secret("laptop-peer", keys);
    assert_eq!(cluster.settle(), ["Get Secret laptop-peer", "PatchStatus WireguardPeer laptop"]);
    assert!(!cluster.holds(PEER, "laptop", "Degraded"));
}

#[test]
fn a_secret_that_cannot_be_read_is_not_taken_for_a_lost_one() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    let (private, public) = cluster.key_pair();
    cluster.put_secret("laptop-peer", json!({"privateKey": private}));
    cluster.add_peer("laptop", json!({"publicKey": public}));
    cluster.settle();
    cluster.apply(PEER, "laptop", json!({"spec": {"privateKeyRef": null}}));
    cluster.fault(Kind::Secret, "laptop-peer", Fault::Hang);
    cluster.restart_controller();
    let requests = cluster.run(5);
    assert!(requests.iter().all(|request| request.starts_with("Get")), "{requests:?}");
}

#[test]
fn a_public_key_that_the_user_wrote_is_not_overwritten_when_its_secret_changes() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    let (old, new) = (cluster.key_pair(), cluster.key_pair());
    cluster.put_secret("vault", json!({"wg": old.0}));
    let place = json!({"secretKeyRef": {"name": "vault", "key": "wg"}});
    cluster.add_peer("laptop", json!({"publicKey": old.1, "privateKeyRef": place}));
    cluster.settle();

    cluster.put_secret("vault", json!({"wg": new.0}));
    cluster.settle();
    cluster.assert_status(PEER, "laptop", "Programmed", "does not belong to spec.publicKey");
    assert_eq!(cluster.get(PEER, "laptop")["status"]["accepted"]["publicKey"], old.1);
    assert!(cluster.config("laptop").contains(&old.0));

    cluster.edit(PEER, "laptop", json!({"publicKey": null}));
    assert_eq!(cluster.get(PEER, "laptop")["spec"]["publicKey"], new.1);
    assert!(
        cluster.config("laptop").contains(&new.0) && !cluster.holds(PEER, "laptop", "Degraded")
    );
}

#[test]
fn a_rotated_key_outdates_the_config_until_the_gateway_reports_a_handshake_with_it() {
    let mut cluster = Cluster::serving(json!({}), &["laptop", "phone"]);
    let report_handshake = |cluster: &mut Cluster, keys: &serde_json::Value| {
        let connected = &mut cluster.agents.get_mut("one").unwrap().served.connected;
        connected.insert("laptop".to_owned(), keys.as_str().unwrap().to_owned());
        cluster.settle();
    };
    let keys = |cluster: &Cluster| cluster.get(PEER, "laptop")["status"]["accepted"]["keys"].take();
    let (old_keys, private) = (keys(&cluster), cluster.key_pair().0);
    cluster.put_secret("laptop-peer", json!({"privateKey": private}));
    report_handshake(&mut cluster, &old_keys);
    assert_eq!(
        ["laptop", "phone"].map(|name| cluster.holds(PEER, name, "ConfigOutdated")),
        [true, false]
    );
    let new_keys = keys(&cluster);
    report_handshake(&mut cluster, &new_keys);
    assert_eq!(cluster.condition(PEER, "laptop", "ConfigOutdated")["reason"], "Connected");
}

#[test]
fn a_key_that_the_api_server_refuses_is_reported_and_made_when_there_is_room() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    ["laptop", "lab"]
        .into_iter()
        .for_each(|name| cluster.fault(Kind::Secret, name, Fault::Status(403)));
    cluster.add_peer("laptop", json!({}));
    cluster.add_network("lab", json!({}));
    cluster.run(30);
    cluster.assert_status(PEER, "laptop", "Invalid", "its key cannot be stored");
    cluster.assert_status(NETWORK, "lab", "WriteRefused", "403");
    assert!(cluster.run(30).iter().all(|request| request.starts_with("Create Secret")));

    cluster.server.faults.clear();
    cluster.run(12);
    assert_eq!([cluster.reason(PEER, "laptop"), cluster.reason(NETWORK, "lab")], ["Programmed"; 2]);
}

#[test]
fn a_deleted_network_leaves_the_gateways_and_returns_with_the_same_configs() {
    for is_controller_down in [false, true] {
        let mut cluster = Cluster::serving(json!({}), &["laptop"]);
        let config = cluster.config("laptop");
        let spec = cluster.get(NETWORK, "vpn")["spec"].take();
        if is_controller_down {
            cluster.delete(NETWORK, "vpn");
            cluster.restart_controller();
        } else {
            let metadata = json!({"deletionTimestamp": "2030-01-01T00:00:00Z"});
            cluster.apply(NETWORK, "vpn", json!({"metadata": metadata}));
        }
        cluster.run(6);
        cluster.assert_status(PEER, "laptop", "WaitingForWireguard", "there is no Wireguard");
        assert!(cluster.server.store.list("Secret").all(|(id, _)| id.namespace == "default"));
        assert_eq!(cluster.run(30), [""; 0]);

        if !is_controller_down {
            cluster.delete(NETWORK, "vpn");
        }
        cluster.add_network("vpn", spec);
        cluster.settle();
        assert_eq!(
            (cluster.reason(PEER, "laptop"), cluster.config("laptop")),
            ("Programmed".into(), config)
        );
    }
}

#[test]
fn objects_from_a_backup_keep_their_keys_and_their_secrets_get_the_new_owners() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    let config = cluster.config("laptop");
    for (kind, name) in [(NETWORK, "vpn"), (PEER, "laptop")] {
        let spec = cluster.delete(kind, name)["spec"].take();
        cluster.apply(kind, name, json!({"spec": spec}));
    }
    cluster.fault(Kind::Secret, "laptop-peer", Fault::Status(500));
    cluster.restart_controller();
    cluster.settle();
    cluster.server.faults.clear();
    cluster.run(5);
    for (secret, kind, name) in
        [("laptop-peer", PEER, "laptop"), ("vpn-peer-configs", NETWORK, "vpn")]
    {
        let owner = cluster.get("Secret", secret)["metadata"]["ownerReferences"][0].take();
        assert_eq!(owner["uid"], cluster.get(kind, name)["metadata"]["uid"], "{secret}");
    }
    assert_eq!(cluster.config("laptop"), config);
}

#[test]
fn no_key_is_made_in_the_namespace_whose_secrets_gateways_can_read() {
    let mut cluster = Cluster::new(0);
    cluster.add_network("wgnode-system/vpn", json!({}));
    cluster.add_peer("wgnode-system/laptop", json!({}));
    cluster.settle();
    cluster.assert_status(NETWORK, "wgnode-system/vpn", "Invalid", "gateways can read the Secrets");
    assert_eq!(cluster.reason(PEER, "wgnode-system/laptop"), "WaitingForWireguard");
    assert_eq!(cluster.server.store.list("Secret").count(), 0);
}

/// Deletes `laptop` and makes it again with `spec`, while its Secret is still there. wgnode set the
/// Secret's owner this many seconds before the API server dated the Secret.
fn recreate_laptop(cluster: &mut Cluster, seconds_before: i64, spec: serde_json::Value) {
    let created = cluster.get("Secret", "laptop-peer")["metadata"]["creationTimestamp"].take();
    let created: jiff::Timestamp = serde_json::from_value(created).unwrap();
    let time = created - jiff::SignedDuration::from_secs(seconds_before);
    let fields = json!({"f:metadata": {"f:ownerReferences": {}}});
    let entry = json!({"manager": "wgnode", "time": time, "fieldsV1": fields});
    cluster.apply("Secret", "laptop-peer", json!({"metadata": {"managedFields": [entry]}}));
    cluster.delete(PEER, "laptop");
    cluster.add_peer("laptop", spec);
    cluster.settle();
}

#[test]
fn a_peer_that_is_made_again_waits_for_the_old_secret_to_go_and_gets_a_new_key() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    let old = cluster.get(PEER, "laptop");
    recreate_laptop(&mut cluster, 1, json!({}));
    cluster.assert_status(PEER, "laptop", "WaitingForSecret", "belongs to a deleted peer");
    assert!(cluster.get(PEER, "laptop")["status"]["accepted"].is_null());
    assert!(cluster.secret("vpn-peer-configs").is_empty());
    let secret = cluster.delete("Secret", "laptop-peer");
    assert_eq!(secret["metadata"]["ownerReferences"][0]["uid"], old["metadata"]["uid"]);

    cluster.settle();
    assert_eq!(cluster.reason(PEER, "laptop"), "Programmed");
    assert_ne!(cluster.get(PEER, "laptop")["spec"]["publicKey"], old["spec"]["publicKey"]);
}

#[test]
fn a_peer_that_is_made_again_keeps_a_key_that_is_restored_or_that_its_spec_names() {
    for is_restored in [true, false] {
        let mut cluster = Cluster::serving(json!({}), &["laptop"]);
        let (config, spec) = (cluster.config("laptop"), cluster.get(PEER, "laptop")["spec"].take());
        match is_restored {
            true => recreate_laptop(&mut cluster, 3600, json!({})),
            false => recreate_laptop(&mut cluster, 0, spec),
        }
        assert_eq!(
            (cluster.reason(PEER, "laptop"), cluster.config("laptop")),
            ("Programmed".into(), config)
        );
    }
}
