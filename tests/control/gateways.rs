//! Which gateway a network's clients are sent to.

use serde_json::{Value, json};
use wgnode_lab::client::setting;

use crate::site::*;

#[test]
fn a_node_that_loses_the_label_is_cleaned_and_its_network_waits_for_another() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, gateway) = site.serve(json!({}))?;
    site.connect("laptop", json!({}))?;
    site.kubectl("label node one vpn.wireguard-operator.io/gateway-")?;
    assert!(gateway.agent.terminate()?.success());
    gateway.agent.wait_for("no longer a gateway", PATIENCE)?;

    objects.until_reason(NETWORK, "vpn", "NoGateway")?;
    objects.until_reason(PEER, "laptop", "WaitingForGateway")?;
    assert!(objects.get("EndpointSlice", "vpn-svc-ipv4")?["endpoints"][0].is_null());
    Ok(())
}

#[test]
fn networks_on_one_node_may_have_the_same_name_pool_and_client_key() -> Outcome {
    let site = Site::new()?;
    let _controller = site.controller()?;
    let _gateways = [site.gateway("one")?, site.gateway("two")?];
    let (private, mut ports, mut clients) = (key_pair()?.0, Vec::new(), Vec::new());
    for namespace in ["default", "other"] {
        let objects = site.objects(namespace);
        objects.put_secret("laptop-peer", json!({"privateKey": private}))?;
        objects.add_network(
            "vpn",
            json!({"address": "203.0.113.4", "nodeSelector": {"name": "two"}}),
        )?;
        objects.add_peer("laptop", json!({}))?;
        objects.until_ready(PEER, "laptop")?;
        let status = objects.get(NETWORK, "vpn")?["status"].take();
        assert_eq!(status["gateway"], "two");
        ports.push(status["accepted"]["listenPort"].clone());

        let config = site.wgnode(&format!("config {namespace}/laptop"))?;
        assert!(setting(&config, "Address").eq(["10.8.0.2"]));
        clients.push(site.client_of(objects, "vpn", &config)?);
    }
    assert_eq!(ports, [51820, 51821]);
    assert!(clients.iter().all(|client| client.pings(SERVER)));
    Ok(())
}

fn nodes(slice: &Value) -> Vec<&str> {
    slice["endpoints"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|endpoint| text(&endpoint["nodeName"]))
        .collect()
}

#[test]
fn networks_spread_over_the_gateways_and_so_do_the_clients_of_an_active_active_one() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller) = (site.objects("default"), site.controller()?);
    let gateways = [site.gateway("one")?, site.gateway("two")?];
    let names = ["vpn", "b", "c", "d"];
    names.iter().try_for_each(|name| {
        objects.add_network(name, json!({"address": "203.0.113.4"})).map(drop)
    })?;
    let placed =
        names.map(|name| objects.until_ready(NETWORK, name).unwrap()["status"]["gateway"].take());
    assert_eq!(placed.iter().filter(|node| *node == "one").count(), 2, "{placed:?}");

    objects.add_peer("site", json!({"routes": ["172.16.0.0/24"]}))?;
    objects.until_ready(PEER, "site")?;
    for (spec, cause) in [
        (json!({"gatewayMode": "ActiveActive"}), "needs peerIsolation"),
        (json!({"peerIsolation": true}), "would cut off the site of WireguardPeer site"),
    ] {
        objects.edit(NETWORK, "vpn", spec)?;
        assert!(
            text(&objects.until_reason(NETWORK, "vpn", "Invalid")?["status"]["message"])
                .contains(cause)
        );
    }
    objects.edit(PEER, "site", json!({"routes": null}))?;
    objects.until("EndpointSlice", "vpn-svc-ipv4", |slice| nodes(slice) == ["one", "two"])?;
    let port = objects.until_ready(NETWORK, "vpn")?["status"]["accepted"]["listenPort"].take();
    for gateway in &gateways {
        let config = objects
            .config("site")?
            .replace("203.0.113.4:51820", &format!("{}:{port}", gateway.address));
        until_pings(&site.client(&config)?, SERVER)?;
    }
    objects.add_peer("late", json!({"routes": ["172.16.1.0/24"]}))?;
    objects.until_reason(PEER, "late", "Invalid")?;

    gateways[0].agent.kill()?;
    objects.until("EndpointSlice", "vpn-svc-ipv4", |slice| nodes(slice) == ["two"])?;
    Ok(())
}

#[test]
fn a_firewall_that_drops_forwarded_packets_is_named_with_its_fix() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, gateway) = site.serve(json!({}))?;
    objects.until_ready(NETWORK, "vpn")?;
    gateway.host().run("iptables -P FORWARD DROP")?;
    let network = objects.until_condition(NETWORK, "vpn", "Degraded", true)?;
    let (_, fix) = text(&network["status"]["message"]).split_once("allow them with: ").unwrap();
    fix.split(';').try_for_each(|command| gateway.host().run(command).map(drop))?;
    objects.until_condition(NETWORK, "vpn", "Degraded", false)?;
    site.connect("laptop", json!({}))?;
    Ok(())
}
