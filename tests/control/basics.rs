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
fn a_bad_peer_is_refused_alone_and_with_the_cause() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller) = (site.objects("default"), site.controller()?);
    let _gateway = site.gateway("one")?;
    objects.add_network("vpn", json!({"address": "172.30.0.3", "peerCIDR": "10.8.0.0/30"}))?;
    objects.add_peer("good", json!({}))?;
    let key = objects.until_ready(PEER, "good")?["spec"]["publicKey"].take();

    objects.put_secret("damaged-peer", json!({"privateKey": "half a key"}))?;
    for (name, spec, cause) in [
        ("damaged", json!({}), "Secret damaged-peer, entry privateKey: not a WireGuard key"),
        ("same-address", json!({"address": "10.8.0.2"}), "10.8.0.2 belongs to WireguardPeer good"),
        ("same-key", json!({"publicKey": key}), "this key belongs to WireguardPeer good"),
        ("too-many", json!({}), "the pool 10.8.0.0/30 is full"),
    ] {
        objects.add_peer(name, spec)?;
        let peer = objects.until_reason(PEER, name, "Invalid")?;
        assert!(text(&peer["status"]["message"]).contains(cause), "{}", peer["status"]);
        assert!(peer["status"]["status"] == "error" && holds(&peer, "Stalled"));
        assert!(site.wgnode(&format!("config {name}")).unwrap_err().to_string().contains(cause));
    }
    assert!(site.client(&objects.config("good")?)?.pings(SERVER));

    objects.edit(NETWORK, "vpn", json!({"peerCIDR": "10.8.0.0/29"}))?;
    assert_eq!(objects.until_ready(PEER, "too-many")?["spec"]["address"], "10.8.0.3");
    Ok(())
}
