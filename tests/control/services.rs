//! Services, their slices, and the endpoint and DNS that configs get from the cluster.

use serde_json::json;

use crate::site::*;

#[test]
fn a_load_balancer_gives_the_endpoint_and_the_slice_names_the_gateway() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller) = (site.objects("default"), site.controller()?);
    let _gateway = site.gateway("one")?;
    objects.create(NETWORK, "vpn", json!({}))?;
    objects.add_peer("laptop", json!({}))?;
    objects.until_reason(NETWORK, "vpn", "WaitingForAddress")?;
    objects.until_reason(PEER, "laptop", "WaitingForAddress")?;

    let spec = objects.get("Service", "vpn-svc")?["spec"].take();
    assert!(spec["type"] == "LoadBalancer" && spec["selector"].is_null());
    assert_eq!(spec["externalTrafficPolicy"], "Cluster");
    let slice = objects.get("EndpointSlice", "vpn-svc-ipv4")?;
    let endpoint = json!({"addresses": ["172.30.0.3"], "nodeName": "one", "conditions": {"ready": true, "serving": true, "terminating": false}});
    assert_eq!(slice["endpoints"], json!([endpoint]));
    assert_eq!(
        slice["ports"],
        json!([{"name": spec["ports"][0]["name"], "protocol": "UDP", "port": 51820}])
    );
    assert_eq!(slice["metadata"]["labels"]["kubernetes.io/service-name"], "vpn-svc");

    for (ingress, host) in [
        (json!({"ip": "203.0.113.4"}), "203.0.113.4"),
        (json!({"ip": "2001:db8::4"}), "[2001:db8::4]"),
        (json!({"ip": "203.0.113.4", "hostname": "lb.example.com"}), "lb.example.com"),
    ] {
        let status = json!({"status": {"loadBalancer": {"ingress": [ingress]}}});
        objects.patch("Service", "vpn-svc/status", status)?;
        objects.config_with("laptop", &format!("Endpoint = {host}:51820\n"))?;
    }
    objects.edit(NETWORK, "vpn", json!({"address": "203.0.113.5"}))?;
    objects.config_with("laptop", "Endpoint = 203.0.113.5:51820\n")?;
    objects.edit(
        NETWORK,
        "vpn",
        json!({"externalAddress": "vpn.example.com", "externalPort": 443}),
    )?;
    objects.config_with("laptop", "Endpoint = vpn.example.com:443\n")?;
    assert_eq!(objects.get("Service", "vpn-svc")?["spec"]["loadBalancerIP"], "203.0.113.5");

    let dns = json!({"spec": {"clusterIP": "10.31.0.10", "ports": [{"port": 53}]}});
    site.objects("kube-system").create("Service", "kube-dns", dns)?;
    objects.config_with("laptop", "\nDNS = 10.31.0.10, default.svc.cluster.local\n")?;

    objects.delete("EndpointSlice", "vpn-svc-ipv4")?;
    objects.until("EndpointSlice", "vpn-svc-ipv4", |new| new["endpoints"] == slice["endpoints"])?;
    Ok(())
}

#[test]
fn a_node_port_is_reached_at_an_external_address_and_is_kept() -> Outcome {
    let site = Site::new()?;
    let (objects, _gateway) = (site.objects("default"), site.gateway("one")?);
    let addresses = [("InternalIP", "172.30.0.90"), ("ExternalIP", "203.0.113.90")]
        .map(|(kind, address)| json!({"type": kind, "address": address}));
    objects.create("Node", "worker", json!({"status": {"addresses": addresses}}))?;
    let _controller = site.controller()?;
    objects.add_network("vpn", json!({"serviceType": "NodePort"}))?;
    objects.add_peer("laptop", json!({}))?;
    objects.until_ready(PEER, "laptop")?;
    let random = objects.get("Service", "vpn-svc")?["spec"]["ports"][0]["nodePort"].take();
    objects.config_with("laptop", &format!("Endpoint = 203.0.113.90:{random}\n"))?;

    objects.edit(NETWORK, "vpn", json!({"port": 30020}))?;
    objects.config_with("laptop", "Endpoint = 203.0.113.90:30020\n")?;
    objects.edit(NETWORK, "vpn", json!({"port": null}))?;
    objects.delete("Node", "worker")?;
    objects.config_with("laptop", "Endpoint = 172.30.0.3:30020\n")?;
    assert_eq!(objects.until_ready(NETWORK, "vpn")?["status"]["port"], "30020");

    objects.add_network("late", json!({"serviceType": "NodePort", "port": 30020}))?;
    let late = objects.until_reason(NETWORK, "late", "WriteRefused")?;
    assert!(text(&late["status"]["message"]).contains("already allocated"));

    let cluster_ip = objects.get("Service", "vpn-svc")?["spec"]["clusterIP"].take();
    objects.edit(NETWORK, "vpn", json!({"serviceType": "ClusterIP"}))?;
    objects.config_with("laptop", &format!("Endpoint = {}:51820\n", text(&cluster_ip)))?;
    Ok(())
}
