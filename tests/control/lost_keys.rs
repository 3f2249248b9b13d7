//! A lost key is shown and never replaced, and its return heals.

use serde_json::json;

use crate::site::*;

#[test]
fn a_lost_or_damaged_server_key_degrades_the_network_until_it_returns() -> Outcome {
    let site = Site::new()?;
    let (objects, controller, mut gateway) = site.serve(json!({}))?;
    let client = site.connect("laptop", json!({}))?;
    let (keys, config) = (json!(objects.secret("vpn")?), objects.config("laptop")?);

    objects.delete("Secret", "vpn")?;
    let network = objects.until_condition(NETWORK, "vpn", "Degraded", true)?;
    assert_eq!(condition(&network, "Degraded")["reason"], "KeyUnavailable");
    assert!(text(&network["status"]["message"]).contains("Secret vpn, entry privateKey: missing"));
    assert!(client.pings(SERVER));

    // Neither a new leader nor a new agent takes the loss for a new network.
    controller.terminate()?;
    let _controller = site.controller()?;
    gateway.restart()?;
    site.connect("phone", json!({}))?;
    assert!(site.client(&config)?.pings(SERVER));
    assert_eq!(objects.find("Secret", "vpn")?, None);

    let damaged = objects.put_secret("vpn", json!({"privateKey": "damaged"}))?;
    objects
        .until(NETWORK, "vpn", |n| text(&n["status"]["message"]).contains("not a WireGuard key"))?;
    assert_eq!(objects.get("Secret", "vpn")?, damaged);

    objects.put_secret("vpn", keys)?;
    objects.until_condition(NETWORK, "vpn", "Degraded", false)?;
    assert_eq!(objects.config("laptop")?, config);
    assert!(!holds(&objects.get(PEER, "laptop")?, "ConfigOutdated"));
    Ok(())
}

#[test]
fn the_return_of_a_peers_keys_touches_that_peer_alone() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    objects.put_secret("laptop-peer", json!({"presharedKey": key_pair()?.0}))?;
    let client = site.connect("laptop", json!({}))?;
    site.connect("phone", json!({}))?;
    let (keys, config) = (json!(objects.secret("laptop-peer")?), objects.config("laptop")?);

    for name in ["laptop", "phone"] {
        objects.delete("Secret", &format!("{name}-peer"))?;
        objects.until_condition(PEER, name, "Degraded", true)?;
    }
    site.settle()?;
    assert!(client.pings(SERVER));
    assert_eq!(objects.find("Secret", "laptop-peer")?, None);
    assert_eq!(objects.config("laptop")?, config);

    let audit = site.audit();
    objects.put_secret("laptop-peer", keys)?;
    objects.until_condition(PEER, "laptop", "Degraded", false)?;
    writes_after_a_pause(&audit)?;
    let requests = audit.requests()?.into_iter().filter(|request| request.resource != "leases");
    let requests: Vec<_> =
        requests.map(|r| format!("{} {} {}", r.verb, r.resource, r.name)).collect();
    assert_eq!(requests, ["get secrets laptop-peer", "patch wireguardpeers/status laptop"]);
    assert!(client.pings(SERVER));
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
