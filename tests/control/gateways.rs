//! Which gateway a network's clients are sent to.

use serde_json::json;
use wgnode_lab::client::setting;

use crate::site::*;

#[test]
fn the_slice_moves_to_a_standby_when_the_gateway_dies_and_does_not_move_back() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, mut first) = site.serve(json!({}))?;
    site.connect("laptop", json!({}))?;
    site.settle()?;
    let audit = site.audit();
    let _second = site.gateway("two")?;
    assert_eq!(writes_after_a_pause(&audit)?, []);

    first.agent.kill()?;
    let slice = objects.until("EndpointSlice", "vpn-svc-ipv4", |slice| {
        slice["endpoints"][0]["nodeName"] == "two"
    })?;
    assert_eq!(slice["endpoints"].as_array().map(Vec::len), Some(1));
    assert!(site.client_of(objects, "vpn", &objects.config("laptop")?)?.pings(SERVER));

    first.restart()?;
    site.settle()?;
    assert_eq!(objects.until_ready(NETWORK, "vpn")?["status"]["gateway"], "two");
    Ok(())
}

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
