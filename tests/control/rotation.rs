//! A key that someone else changes is noticed, programmed and shown.

use serde_json::json;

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
