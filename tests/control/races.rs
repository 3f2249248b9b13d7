//! Writers do not race: the controller neither undoes other managers' edits nor conflicts with itself.

use std::collections::BTreeSet;
use std::thread;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use wgnode_lab::client::setting;
use wgnode_lab::cluster::Request;

use crate::site::*;

/// Calls `work` with the name of each of `count` peers, from several threads.
fn for_each_peer(count: usize, work: impl Fn(&str) -> Result<Value> + Sync) -> Result<()> {
    const THREADS: usize = 4;
    let share =
        |first| (first..count).step_by(THREADS).try_for_each(|n| work(&format!("p{n}")).map(drop));
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|first| scope.spawn(move || share(first))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

/// Each peer's spec, Secret and config agree, and no key or address is there twice.
fn check_identities(objects: Objects, peers: &[Value]) -> Result<()> {
    let (secrets, configs) = (objects.list("Secret")?, objects.secret("vpn-peer-configs")?);
    for peer in peers {
        let (name, spec) = (text(&peer["metadata"]["name"]), &peer["spec"]);
        let secret = secrets.iter().find(|s| s["metadata"]["name"] == format!("{name}-peer"));
        let keys = entries(secret.unwrap());
        ensure!(spec["publicKey"] == keys["publicKey"], "{name} has another key than its Secret");
        ensure!(setting(&configs[name], "PrivateKey").eq([&keys["privateKey"]]), "{name}'s key");
        ensure!(
            setting(&configs[name], "Address").eq([text(&spec["address"])]),
            "{name}'s address"
        );
    }
    for field in ["publicKey", "address"] {
        let distinct: BTreeSet<_> = peers.iter().map(|peer| text(&peer["spec"][field])).collect();
        ensure!(distinct.len() == peers.len(), "some {field} is held twice");
    }
    Ok(())
}

#[test]
fn a_thousand_peers_get_their_own_keys_and_addresses_while_another_manager_edits_them() -> Outcome {
    let site = Site::new()?;
    let (objects, _gateway) = (site.objects("default"), site.gateway("one")?);
    let (audit, controllers) = (site.audit(), [site.controller()?, site.controller()?]);
    let owners = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "team", "uid": "1"}]);
    let spec = json!({"wireguardRef": "vpn", "dns": "192.0.2.53"});
    for_each_peer(1000, |name| {
        if name == "p500" {
            objects
                .add_network("vpn", json!({"address": "172.30.0.3", "peerCIDR": "10.8.0.0/22"}))?;
        }
        objects.create(PEER, name, json!({"metadata": {"ownerReferences": owners}, "spec": spec}))
    })?;
    for_each_peer(1000, |name| {
        objects.patch(PEER, name, json!({"metadata": {"labels": {"team": name}}}))
    })?;

    let peers = objects.until_all_ready(1000)?;
    check_identities(objects, &peers)?;
    for peer in &peers {
        let metadata = &peer["metadata"];
        assert_eq!(metadata["labels"], json!({"team": metadata["name"]}));
        assert_eq!((&metadata["ownerReferences"], &peer["spec"]["dns"]), (&owners, &spec["dns"]));
    }
    let requests = audit.requests()?;
    let is_key_write =
        |r: &&Request| r.is_write() && r.resource == "secrets" && r.name.ends_with("-peer");
    assert_eq!(requests.iter().filter(is_key_write).count(), 1000);
    let logs = controllers.each_ref().map(|controller| controller.output()).concat();
    assert_eq!(logs.matches("leading").count(), 1, "{logs}");
    assert!(!["modified", "WARN", "ERROR"].iter().any(|word| logs.contains(word)), "{logs}");
    assert!(site.client(&objects.config("p999")?)?.pings(SERVER));
    Ok(())
}

#[test]
fn two_controllers_that_both_believe_they_lead_give_out_each_address_once() -> Outcome {
    let site = Site::new()?;
    let (objects, first, _gateway) = site.serve(json!({}))?;
    let tap = Tap::open(&site.plane().control, &site.plane().controller_config)?;
    tap.give_own_lease();
    let second = site.controller_with(tap.kubeconfig())?;
    [&first, &second].iter().try_for_each(|one| one.wait_for("leading", PATIENCE))?;

    for_each_peer(100, |name| objects.add_peer(name, json!({})))?;
    objects.until_all_ready(100)?;
    site.settle()?;
    check_identities(objects, &objects.until_all_ready(100)?)?;
    assert!(!(first.output() + &second.output()).contains("modified"));
    Ok(())
}

#[test]
fn a_standby_controller_writes_nothing_and_takes_over_when_the_leader_dies() -> Outcome {
    let site = Site::new()?;
    let (_, leader, _gateway) = site.serve(json!({}))?;
    leader.wait_for("leading", PATIENCE)?;
    let tap = Tap::open(&site.plane().control, &site.plane().controller_config)?;
    tap.allow_writes(0);
    let standby = site.controller_with(tap.kubeconfig())?;
    let client = site.connect("before", json!({}))?;
    site.settle()?;
    assert!(!tap.has_held_back() && !standby.output().contains("leading"));

    tap.allow_writes(i64::MAX);
    leader.kill()?;
    assert!(client.pings(SERVER));
    site.connect("after", json!({}))?;
    Ok(())
}
