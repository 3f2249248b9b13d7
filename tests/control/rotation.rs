//! A key that someone else changes is noticed, programmed and shown.

use serde_json::json;
use wgnode_lab::client::setting;

use crate::site::*;

#[test]
fn each_rotated_key_outdates_the_config_until_the_client_connects_with_the_new_one() -> Outcome {
    let site = Site::new()?;
    let (objects, controller, gateway) = site.serve(json!({}))?;
    let mut client = site.connect("laptop", json!({}))?;
    let bystander = site.connect("phone", json!({}))?;
    let mut secrets = Vec::new();

    for (secret, entry) in [
        ("laptop-peer", "privateKey"),
        ("laptop-peer", "presharedKey"),
        ("laptop-peer", "presharedKey"),
        ("vpn", "privateKey"),
    ] {
        assert!(bystander.pings(SERVER) && !holds(&objects.get(PEER, "phone")?, "ConfigOutdated"));
        let (private, public) = key_pair()?;
        objects.put_secret(secret, json!({entry: private}))?;
        let config =
            objects.config_with("laptop", if secret == "vpn" { &public } else { &private })?;
        objects.until(PEER, "laptop", |peer| is_ready(peer) && holds(peer, "ConfigOutdated"))?;
        site.kubectl("wait --timeout=5s --for=condition=ConfigOutdated wireguardpeer/laptop")?;
        assert!(!client.pings(SERVER), "the old {entry} of {secret} still works");
        assert!(holds(&objects.get(PEER, "laptop")?, "ConfigOutdated"));

        client = site.client(&config)?;
        until_pings(&client, SERVER)?;
        objects.until_condition(PEER, "laptop", "ConfigOutdated", false)?;
        secrets.push(private);
    }
    assert!(holds(&objects.get(PEER, "phone")?, "ConfigOutdated"));
    let logs = controller.output() + &gateway.agent.output();
    assert!(!secrets.iter().any(|key| logs.contains(key)));
    Ok(())
}

#[test]
fn a_public_key_that_the_user_wrote_is_not_overwritten_when_its_secret_changes() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    let (old, new) = (key_pair()?, key_pair()?);
    objects.put_secret("vault", json!({"wg": old.0}))?;
    let place = json!({"secretKeyRef": {"name": "vault", "key": "wg"}});
    let client = site.connect("laptop", json!({"publicKey": old.1, "privateKeyRef": place}))?;

    objects.put_secret("vault", json!({"wg": new.0}))?;
    let peer = objects.until_condition(PEER, "laptop", "Degraded", true)?;
    assert!(text(&peer["status"]["message"]).contains("does not belong to spec.publicKey"));
    assert_eq!(peer["spec"]["publicKey"], old.1);
    assert!(client.pings(SERVER) && setting(&objects.config("laptop")?, "PrivateKey").eq([&old.0]));

    objects.edit(PEER, "laptop", json!({"publicKey": null}))?;
    let peer = objects.until_ready(PEER, "laptop")?;
    assert!(peer["spec"]["publicKey"] == new.1 && !holds(&peer, "Degraded"));
    assert!(site.client(&objects.config_with("laptop", &new.0)?)?.pings(SERVER));
    Ok(())
}
