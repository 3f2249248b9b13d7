//! WireGuard over WebSocket: all of it but wstunnel itself, which no test can fetch.

use serde_json::{Value, json};
use wgnode_lab::client::Client;
use wgnode_lab::cluster::lan_address;
use wgnode_lab::process::Daemon;

use crate::site::*;

fn ports(service: &Value) -> Vec<(&str, &Value)> {
    service["spec"]["ports"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|port| (text(&port["name"]), &port["port"]))
        .collect()
}

#[test]
fn a_tunnel_gets_its_pod_its_port_and_its_configs_and_the_relay_leads_to_the_gateway() -> Outcome {
    let site = Site::new()?;
    let tunnel = json!({"enabled": true, "image": "wstunnel:lab", "resources": {"limits": {"memory": "64Mi"}}});
    let (objects, _controller, gateway) = site.serve(json!({"tunnel": tunnel}))?;
    objects.add_peer("laptop", json!({}))?;
    objects.until_ready(PEER, "laptop")?;
    let status = objects.until_reason(NETWORK, "vpn", "WaitingForTunnel")?["status"].take();
    assert_eq!([&status["tunnel"], &status["port"]], ["wstunnel", "443"]);
    assert_eq!(ports(&objects.get("Service", "vpn-svc")?), [("tunnel", &json!(443))]);
    let config = objects.config("laptop")?;
    let hooks = format!(
        "\nPreUp = wstunnel client -L udp://127.0.0.1:51820:127.0.0.1:51820 wss://{}:443 &\n\
         PostDown = killall wstunnel || true\n\n[Peer]\n",
        gateway.address
    );
    assert!(config.contains(&hooks) && config.ends_with("Endpoint = 127.0.0.1:51820\n"));

    // A host stands in for the pod. The client stands in for wstunnel, since both send to the loopback.
    let pod = objects.get("Deployment", "vpn-tunnel")?["spec"]["template"]["spec"].take();
    let [wstunnel, relay] = [&pod["containers"][0], &pod["containers"][1]];
    assert!(pod["hostNetwork"].is_null() && pod["automountServiceAccountToken"] == false);
    assert_eq!(
        [&wstunnel["image"], &wstunnel["resources"]["limits"]["memory"], &relay["image"]],
        ["wstunnel:lab", "64Mi", "wgnode:dev"]
    );
    let (host, number) = site.host("pod")?;
    site.plane().control.register("pod", number, false)?;
    host.run("ip route add 10.31.0.0/16 dev eth0")?;
    let _proxy = site.plane().control.proxy_on(&host, "pod")?;
    let mut command = wgnode(&host, "".as_ref())?;
    command.args(relay["args"].as_array().into_iter().flatten().map(text));
    let _relay = Daemon::spawn("relay", command)?;
    until_pings(&Client::connect(&host, &config)?, SERVER)?;

    let labels = json!({"app": "wireguard", "kubernetes.io/service-name": "vpn-tunnel", "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"});
    let endpoints = json!([{"addresses": [lan_address(number)], "nodeName": "pod", "conditions": {"ready": true, "serving": true, "terminating": false}}]);
    objects.create(
        "EndpointSlice",
        "vpn-tunnel-x",
        json!({"metadata": {"labels": labels}, "addressType": "IPv4", "endpoints": endpoints}),
    )?;
    objects.until_ready(NETWORK, "vpn")?;
    let slice = objects.get("EndpointSlice", "vpn-svc-tcp-ipv4")?;
    assert_eq!(
        (&slice["endpoints"], &slice["ports"][0]["port"]),
        (&endpoints, &wstunnel["ports"][0]["containerPort"])
    );
    site.settle()?;

    objects.edit(NETWORK, "vpn", json!({"tunnel": {"dualMode": true, "port": 8443}}))?;
    objects.until_ready(NETWORK, "vpn")?;
    assert_eq!(
        ports(&objects.get("Service", "vpn-svc")?),
        [("wireguard", &json!(51820)), ("tunnel", &json!(8443))]
    );
    let configs = objects.secret("vpn-peer-configs")?;
    assert_eq!(configs["laptop.tunnel"], config.replace(":443", ":8443"));
    assert_eq!(site.wgnode("config laptop --tunnel")?, configs["laptop.tunnel"]);
    until_pings(&site.client(&configs["laptop"])?, SERVER)?;

    objects.edit(NETWORK, "vpn", json!({"tunnel": {"enabled": false}}))?;
    for (kind, name) in [
        ("Deployment", "vpn-tunnel"),
        ("Service", "vpn-tunnel"),
        ("EndpointSlice", "vpn-svc-tcp-ipv4"),
    ] {
        objects.until_gone(kind, name)?;
    }
    assert!(objects.secret("vpn-peer-configs")?.keys().eq(["laptop"]));
    Ok(())
}
