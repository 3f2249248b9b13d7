//! Keys that are already there are used, and never replaced.

use serde_json::json;
use wgnode_lab::client::setting;

use crate::site::*;

#[test]
fn secrets_that_exist_are_used_and_left_as_they_are() -> Outcome {
    let site = Site::new()?;
    let objects = site.objects("default");
    let (server, peer, stale) = (key_pair()?, key_pair()?, key_pair()?.1);
    let secrets = [("vpn", &server.0), ("laptop-peer", &peer.0)].map(|(name, key)| {
        let entries = json!({"privateKey": format!("{key}\n"), "publicKey": stale, "note": "mine"});
        (name, objects.put_secret(name, entries).unwrap())
    });
    let _running = site.serve(json!({}))?;
    site.connect("laptop", json!({}))?;

    assert_eq!(objects.get(NETWORK, "vpn")?["status"]["uniqueIdentifier"], server.1);
    assert_eq!(objects.get(PEER, "laptop")?["spec"]["publicKey"], peer.1);
    assert!(setting(&objects.config("laptop")?, "PrivateKey").eq([&peer.0]));
    for (name, before) in secrets {
        assert_eq!(objects.get("Secret", name)?, before);
    }
    Ok(())
}

#[test]
fn a_peer_waits_for_the_secret_that_it_names() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    let place = json!({"secretKeyRef": {"name": "vault", "key": "wg"}});
    objects.add_peer("laptop", json!({"privateKeyRef": place}))?;
    let waiting = objects.until_reason(PEER, "laptop", "WaitingForSecret")?;
    assert!(text(&waiting["status"]["message"]).contains("Secret vault, entry wg"));

    let (private, public) = key_pair()?;
    objects.put_secret("vault", json!({"wg": private}))?;
    let spec = objects.until_ready(PEER, "laptop")?["spec"].take();
    assert_eq!((text(&spec["publicKey"]), &spec["privateKeyRef"]), (&*public, &place));
    assert_eq!(objects.find("Secret", "laptop-peer")?, None);
    Ok(())
}

#[test]
fn a_secret_with_half_a_key_pair_is_not_given_a_new_one() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    let half = json!({"publicKey": key_pair()?.1});
    let before =
        [objects.put_secret("laptop-peer", half.clone())?, objects.put_secret("lab", half)?];
    objects.add_peer("laptop", json!({}))?;
    objects.add_network("lab", json!({}))?;
    objects.until_reason(PEER, "laptop", "WaitingForSecret")?;
    objects.until_reason(NETWORK, "lab", "Invalid")?;
    assert_eq!([objects.get("Secret", "laptop-peer")?, objects.get("Secret", "lab")?], before);
    Ok(())
}

#[test]
fn a_peer_with_only_a_public_key_gets_no_secret_and_a_config_with_a_place_for_its_key() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    let (private, public) = key_pair()?;
    let unset = json!({"secretKeyRef": {"name": "", "key": ""}});
    objects
        .add_peer("own", json!({"publicKey": public, "privateKeyRef": unset, "uploadSpeed": {}}))?;
    objects.until_ready(PEER, "own")?;
    assert_eq!(objects.find("Secret", "own-peer")?, None);
    assert!(objects.secret("vpn-peer-configs")?.is_empty());

    let config = site.wgnode("config own")?.replace("<your private key>", &private);
    assert!(site.client(&config)?.pings(SERVER));
    Ok(())
}

#[test]
fn a_network_that_is_deleted_and_made_again_has_the_same_configs() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    let client = site.connect("laptop", json!({}))?;
    let config = objects.config("laptop")?;
    for (kind, name) in [("Secret", "vpn"), (PEER, "laptop")] {
        assert!(objects.get(kind, name)?["metadata"]["ownerReferences"].is_null(), "{kind}");
    }

    // A finalizer keeps the object, but must not keep its tunnels.
    objects.patch(NETWORK, "vpn", json!({"metadata": {"finalizers": ["example.com/hold"]}}))?;
    let spec = objects.delete(NETWORK, "vpn")?["spec"].take();
    objects.until_reason(PEER, "laptop", "WaitingForWireguard")?;
    until_silent(&client, SERVER)?;
    assert!(site.objects(INSTALL).list("Secret")?.is_empty());
    objects.patch(NETWORK, "vpn", json!({"metadata": {"finalizers": null}}))?;
    objects.until_gone(NETWORK, "vpn")?;

    objects.add_network("vpn", spec)?;
    objects.until_ready(PEER, "laptop")?;
    assert_eq!(objects.config("laptop")?, config);
    assert!(site.client(&config)?.pings(SERVER));
    Ok(())
}

#[test]
fn objects_from_a_backup_keep_their_keys_and_their_secrets_get_the_new_owners() -> Outcome {
    let site = Site::new()?;
    let (objects, controller, _gateway) = site.serve(json!({}))?;
    site.connect("laptop", json!({}))?;
    let config = objects.config("laptop")?;
    controller.terminate()?;
    for (kind, name) in [(NETWORK, "vpn"), (PEER, "laptop")] {
        let spec = objects.get(kind, name)?["spec"].take();
        objects.delete(kind, name)?;
        objects.create(kind, name, json!({"spec": spec}))?;
    }

    let _controller = site.controller()?;
    let uid = objects.until_ready(PEER, "laptop")?["metadata"]["uid"].take();
    assert_eq!(objects.get("Secret", "laptop-peer")?["metadata"]["ownerReferences"][0]["uid"], uid);
    assert_eq!(objects.config("laptop")?, config);
    Ok(())
}
