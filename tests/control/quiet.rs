//! Nothing is written without a change.

use serde_json::json;

use crate::site::*;

#[test]
fn a_settled_system_and_a_restart_of_either_role_write_nothing_but_leases() -> Outcome {
    let site = Site::new()?;
    let (objects, controller, mut gateway) = site.serve(json!({"peerCIDRv6": "fd00:8::/64"}))?;
    // One object in each state, since each state has its own status that could be rewritten.
    objects.add_network("invalid", json!({"dns": "not a server"}))?;
    objects.add_network("no-address", json!({"peerCIDR": "10.9.0.0/24"}))?;
    objects.put_secret("laptop-peer", json!({"presharedKey": key_pair()?.0}))?;
    site.connect("laptop", json!({}))?;
    let absent = json!({"secretKeyRef": {"name": "absent", "key": "key"}});
    for (name, spec, reason) in [
        ("disabled", json!({"disabled": true}), "Disabled"),
        ("expired", json!({"expiresAt": "2020-01-01T00:00:00Z"}), "Expired"),
        ("refused", json!({"address": "10.8.0.2"}), "Invalid"),
        ("orphan", json!({"wireguardRef": "absent"}), "WaitingForWireguard"),
        ("keyless", json!({"privateKeyRef": absent}), "WaitingForSecret"),
        ("early", json!({"wireguardRef": "no-address"}), "WaitingForAddress"),
        ("degraded", json!({}), "Programmed"),
    ] {
        objects.add_peer(name, spec)?;
        objects.until_reason(PEER, name, reason)?;
    }
    objects.delete("Secret", "degraded-peer")?;
    objects.until_condition(PEER, "degraded", "Degraded", true)?;
    site.settle()?;

    let audit = site.audit();
    controller.terminate()?;
    let controller = site.controller()?;
    controller.wait_for("ready", PATIENCE)?;
    gateway.restart()?;
    assert_eq!(writes_after_a_pause(&audit)?, []);

    let audit = site.audit();
    writes_after_a_pause(&audit)?;
    let requests = audit.requests()?;
    assert!(requests.iter().all(|request| request.resource == "leases"), "{requests:?}");
    for account in ["wgnode-agent", "wgnode-controller"] {
        assert!(requests.iter().any(|request| request.account == account), "{account} is silent");
    }
    Ok(())
}

#[test]
fn entries_of_others_in_our_secrets_and_hand_edits_to_the_service_survive() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({"serviceAnnotations": {"a": "1"}}))?;
    site.connect("laptop", json!({}))?;
    let theirs = json!({"note": "mine", "spare": objects.config("laptop")?, "key": key_pair()?.0});
    let secrets = ["vpn", "laptop-peer", "vpn-peer-configs"];
    secrets.iter().try_for_each(|name| objects.put_secret(name, theirs.clone()).map(drop))?;
    let edits =
        json!({"type": "NodePort", "externalIPs": ["203.0.113.9"], "sessionAffinity": "ClientIP"});
    let change = json!({"metadata": {"annotations": {"hand": "made"}}, "spec": edits});
    let edited = objects.patch("Service", "vpn-svc", change)?;

    objects.edit(
        NETWORK,
        "vpn",
        json!({"mtu": "1300", "serviceAnnotations": {"a": null, "b": "2"}}),
    )?;
    objects.config_with("laptop", "MTU = 1300")?;
    let service = objects.get("Service", "vpn-svc")?;
    assert_eq!(service["spec"], edited["spec"]);
    let annotations = ["a", "b", "hand"].map(|key| text(&service["metadata"]["annotations"][key]));
    assert_eq!(annotations, ["", "2", "made"]);
    for name in secrets {
        let found = json!(objects.secret(name)?);
        assert!(["note", "spare", "key"].iter().all(|key| found[key] == theirs[key]), "{name}");
    }
    Ok(())
}

#[test]
fn the_secrets_of_others_are_never_read() -> Outcome {
    let site = Site::new()?;
    let (objects, audit) = (site.objects("default"), site.audit());
    let fill = |prefix: &str| {
        let secret = json!({"stringData": {"blob": "x".repeat(1 << 19)}});
        (0..30).try_for_each(|n| {
            objects.create("Secret", &format!("{prefix}{n}"), secret.clone()).map(drop)
        })
    };
    fill("foreign-before")?;
    let (_, controller, _gateway) = site.serve(json!({}))?;
    fill("foreign-after")?;
    site.connect("laptop", json!({}))?;

    assert_eq!(audit.requests()?.iter().find(|request| request.name.starts_with("foreign")), None);
    // The foreign Secrets hold 30 MiB, so this shows that no watch or listing brought them in.
    let counters = std::fs::read_to_string(format!("/proc/{}/status", controller.pid()))?;
    let heap = counters.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    let kibibytes: u64 = heap.trim().trim_end_matches(" kB").parse()?;
    assert!(kibibytes < 20 << 10, "the controller has {kibibytes} KiB");
    Ok(())
}

#[test]
fn a_new_peer_takes_three_writes_besides_its_config_and_is_served_once_it_is_ready() -> Outcome {
    let site = Site::new()?;
    let (_objects, _controller, _gateway) = site.serve(json!({}))?;
    site.connect("first", json!({}))?;
    site.settle()?;
    let audit = site.audit();
    assert!(site.connect("laptop", json!({}))?.pings(SERVER));
    let mut writes = writes_after_a_pause(&audit)?;
    writes.retain(|write| write.name != "vpn-peer-configs");
    let resources: Vec<_> = writes.iter().map(|write| write.resource.as_str()).collect();
    assert_eq!(resources, ["secrets", "wireguardpeers", "wireguardpeers/status"]);
    Ok(())
}
