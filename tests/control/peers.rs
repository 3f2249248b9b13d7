//! What a peer's fields do to a real client.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::site::*;

#[test]
fn a_dual_stack_client_reaches_a_server_in_both_families() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({"peerCIDRv6": "fd00:8::/64"}))?;
    let client = site.connect("laptop", json!({}))?;
    until_pings(&client, SERVER_V6)?;
    objects.config_with("laptop", "\nAddress = 10.8.0.2, fd00:8::2\n")?;
    assert_eq!(objects.get(PEER, "laptop")?["spec"]["addressV6"], "fd00:8::2");
    Ok(())
}

#[test]
fn disabling_and_expiry_act_without_the_controller_and_cost_no_key_or_address() -> Outcome {
    let site = Site::new()?;
    let (objects, controller, _gateway) = site.serve(json!({}))?;
    let clients = [site.connect("off", json!({}))?, site.connect("guest", json!({}))?];
    let configs = objects.secret("vpn-peer-configs")?;
    let soon = || (Timestamp::now() + SignedDuration::from_secs(2)).to_string();

    controller.terminate()?;
    objects.edit(PEER, "off", json!({"disabled": true}))?;
    objects.edit(PEER, "guest", json!({"expiresAt": soon()}))?;
    clients.iter().try_for_each(|client| until_silent(client, SERVER))?;

    let _controller = site.controller()?;
    assert_eq!(objects.until_reason(PEER, "off", "Disabled")?["status"]["status"], "disabled");
    assert_eq!(objects.until_reason(PEER, "guest", "Expired")?["status"]["status"], "expired");
    assert_eq!(site.connect("new", json!({}))?.addresses()[0].to_string(), "10.8.0.4");
    for name in ["off", "guest"] {
        objects.edit(PEER, name, json!({"disabled": null, "expiresAt": null}))?;
        objects.until_ready(PEER, name)?;
        assert!(site.client(&configs[name])?.pings(SERVER));
    }

    // The controller wakes by itself when the time comes.
    objects.edit(PEER, "guest", json!({"expiresAt": soon()}))?;
    objects.until_reason(PEER, "guest", "Expired")?;
    Ok(())
}

#[test]
fn a_networks_defaults_bind_the_peers_that_set_nothing_themselves() -> Outcome {
    let site = Site::new()?;
    let spec = json!({"persistentKeepalive": 25, "allowedIPs": "192.0.2.0/24,10.8.0.0/24"});
    let (objects, _controller, _gateway) = site.serve(spec)?;
    let plain = site.connect("plain", json!({"egressNetworkPolicies": []}))?;
    let rules = json!([{"action": "Accept", "to": {"ip": SERVER}}]);
    let spec = json!({"persistentKeepalive": 0, "allowedIPs": "0.0.0.0/0", "egressNetworkPolicies": rules});
    let own = site.connect("own", spec)?;
    let config = objects.config_with("plain", "\nAllowedIPs = 192.0.2.0/24,10.8.0.0/24\n")?;
    assert!(config.ends_with("\nPersistentKeepalive = 25\n"));
    assert!(!objects.config_with("own", "\nAllowedIPs = 0.0.0.0/0\n")?.contains("Keepalive"));

    objects.edit(NETWORK, "vpn", json!({"egressNetworkPolicies": [{"to": {}}]}))?;
    until_silent(&plain, SERVER)?;
    assert!(own.pings(SERVER) && plain.pings("10.8.0.1"));

    objects.edit(PEER, "own", json!({"egressNetworkPolicies": [{"to": {}}]}))?;
    let closed = objects.until_ready(PEER, "own")?;
    assert!(text(&closed["status"]["message"]).contains("an empty rule matches nothing"));
    assert!(!own.pings(SERVER));
    Ok(())
}

#[test]
fn a_site_behind_a_peer_is_reached_and_no_other_peer_can_claim_a_part_of_it() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    let router = site.connect("router", json!({"routes": ["198.51.100.0/24"]}))?;
    router.host().add_address("lo", "198.51.100.7/32")?;
    let laptop = site.connect("laptop", json!({}))?;

    objects.add_peer("rival", json!({"routes": ["198.51.100.0/25"]}))?;
    let rival = objects.until_reason(PEER, "rival", "Invalid")?;
    assert!(text(&rival["status"]["message"]).contains("WireguardPeer router"));
    until_pings(&laptop, "198.51.100.7")?;
    Ok(())
}
