//! From two manifests to a working tunnel.

use serde_json::json;

use crate::site::*;

#[test]
fn a_peer_is_pending_until_a_gateway_has_it_and_then_its_config_connects() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller) = (site.objects("default"), site.controller()?);
    objects.add_network("vpn", json!({"address": "172.30.0.3"}))?;
    objects.add_peer("laptop", json!({}))?;

    let network = objects.until_reason(NETWORK, "vpn", "NoGateway")?;
    assert!(text(&network["status"]["message"]).contains("kubectl label node"));
    let peer = objects.until_reason(PEER, "laptop", "WaitingForGateway")?;
    assert_eq!(peer["status"]["status"], "pending");

    // No load balancer ever answers here.
    let audit = site.audit();
    let _gateway = site.gateway("one")?;
    site.kubectl("wait --for=condition=Ready wireguard/vpn wireguardpeer/laptop")?;
    let config = site.wgnode("config laptop")?;
    assert_eq!(config, objects.secret("vpn-peer-configs")?["laptop"]);
    let client = site.client(&config)?;
    assert!(client.pings("10.8.0.1") && client.pings(SERVER));
    assert_eq!(audit.requests()?.iter().find(|request| request.code == 403), None);

    objects.delete(PEER, "laptop")?;
    until_silent(&client, SERVER)?;
    objects.until("Secret", "vpn-peer-configs", |secret| entries(secret).is_empty())?;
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

    objects.add_peer("twin", json!({"publicKey": public}))?;
    objects.until_reason(PEER, "twin", "Invalid")?;
    let refusal = site.wgnode("config twin").unwrap_err().to_string();
    assert!(refusal.contains("this key belongs to WireguardPeer own"), "{refusal}");
    Ok(())
}

#[test]
fn a_key_that_a_quota_refuses_is_made_when_there_is_room() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    let client = site.connect("first", json!({}))?;
    let full = json!({"secrets": "3"});
    objects.create("ResourceQuota", "few", json!({"spec": {"hard": full}}))?;
    objects.patch(
        "ResourceQuota",
        "few/status",
        json!({"status": {"hard": full, "used": full}}),
    )?;
    wgnode_lab::wait::until("the quota to bind", PATIENCE, || {
        let path = format!("{}?dryRun=All", collection("Secret", "default"));
        let (code, _) =
            objects.api.request("POST", &path, &json!({"metadata": {"name": "probe"}}))?;
        Ok((code == 403).then_some(()))
    })?;

    objects.add_peer("second", json!({}))?;
    let refused = objects.until_reason(PEER, "second", "Invalid")?;
    assert!(text(&refused["status"]["message"]).contains("exceeded quota"));
    assert!(client.pings(SERVER));
    site.settle()?;
    objects.delete("ResourceQuota", "few")?;
    objects.until_ready(PEER, "second")?;
    Ok(())
}
