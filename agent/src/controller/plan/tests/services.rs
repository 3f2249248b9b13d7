//! Services and tunnels, and the endpoint and DNS that configs get from the cluster.

use serde_json::json;

use crate::controller::request::Kind;
use crate::controller::simulation::{Cluster, Fault, NETWORK, PEER};

#[track_caller]
fn assert_line(cluster: &Cluster, line: &str) {
    let config = cluster.config("laptop");
    let lines: Vec<_> = config.lines().filter(|line| !line.contains("Key = ")).collect();
    assert!(lines.contains(&line), "{lines:?}");
}

#[test]
fn the_endpoint_is_the_external_address_else_the_address_else_the_load_balancers() {
    let mut cluster = Cluster::serving(json!({"externalAddress": ""}), &[]);
    cluster.add_peer("laptop", json!({}));
    cluster.settle();
    assert_eq!(
        [cluster.reason(NETWORK, "vpn"), cluster.reason(PEER, "laptop")],
        ["WaitingForAddress"; 2]
    );
    for (ingress, host) in [
        (json!([{"ip": "203.0.113.4"}]), "203.0.113.4"),
        (json!([{"ip": "2001:db8::4"}]), "[2001:db8::4]"),
        (json!([{"ip": "203.0.113.4", "hostname": "lb.example.com"}]), "lb.example.com"),
        (json!([]), "lb.example.com"),
    ] {
        cluster.apply(
            "Service",
            "vpn-svc",
            json!({"status": {"loadBalancer": {"ingress": ingress}}}),
        );
        cluster.settle();
        assert_line(&cluster, &format!("Endpoint = {host}:51820"));
    }
    cluster.edit(NETWORK, "vpn", json!({"address": "203.0.113.5"}));
    assert_line(&cluster, "Endpoint = 203.0.113.5:51820");
    cluster.edit(
        NETWORK,
        "vpn",
        json!({"externalAddress": "vpn.example.com", "externalPort": 443}),
    );
    assert_line(&cluster, "Endpoint = vpn.example.com:443");
    assert_eq!(cluster.get("Service", "vpn-svc")["spec"]["loadBalancerIP"], "203.0.113.5");
}

#[test]
fn no_config_names_a_port_that_the_service_is_yet_to_be_given() {
    let mut cluster = Cluster::new(0);
    cluster.fault(Kind::Service, "vpn-svc", Fault::Hang);
    cluster.add_network("vpn", json!({"serviceType": "NodePort", "port": 30020}));
    cluster.add_peer("laptop", json!({}));
    cluster.run(5);
    assert!(cluster.secret("vpn-peer-configs").is_empty());
    cluster.server.faults.clear();
    let requests = cluster.settle();
    assert_line(&cluster, "Endpoint = vpn.example.com:30020");
    assert_eq!(
        requests.iter().filter(|request| *request == "Patch Secret vpn-peer-configs").count(),
        1
    );
}

#[test]
fn a_service_that_cannot_be_written_is_in_the_networks_status_and_holds_up_no_peer() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    cluster.fault(Kind::Service, "vpn-svc", Fault::Status(500));
    cluster.add_peer("laptop", json!({}));
    cluster.edit(NETWORK, "vpn", json!({"serviceAnnotations": {"a": "1"}}));
    assert_eq!(
        [cluster.reason(NETWORK, "vpn"), cluster.reason(PEER, "laptop")],
        ["WriteFailing", "Programmed"]
    );
}

#[test]
fn hand_edits_to_the_service_survive_and_a_lost_label_is_put_back() {
    let mut cluster = Cluster::serving(json!({"serviceAnnotations": {"a": "1"}}), &[]);
    let metadata = json!({"annotations": {"hand": "made"}, "labels": null});
    let spec = json!({"type": "NodePort", "sessionAffinity": "ClientIP"});
    cluster.apply("Service", "vpn-svc", json!({"metadata": metadata, "spec": spec}));
    let edited = cluster.get("Service", "vpn-svc");
    cluster.edit(NETWORK, "vpn", json!({"serviceAnnotations": {"a": null, "b": "2"}}));
    let service = cluster.get("Service", "vpn-svc");
    assert_eq!(service["spec"], edited["spec"]);
    assert_eq!(service["metadata"]["labels"]["app"], "wireguard");
    let annotations =
        ["a", "b", "hand"].map(|key| service["metadata"]["annotations"][key].as_str());
    assert_eq!(annotations, [None, Some("2"), Some("made")]);
}

#[test]
fn a_service_of_something_else_with_our_name_is_left_alone_until_it_is_gone() {
    for labels in [json!({}), json!({"app": "wireguard"})] {
        let mut cluster = Cluster::new(0);
        let spec =
            json!({"selector": {"app": "portal"}, "ports": [{"port": 53, "protocol": "UDP"}]});
        cluster.apply("Service", "vpn-svc", json!({"metadata": {"labels": labels}, "spec": spec}));
        let theirs = cluster.get("Service", "vpn-svc");
        cluster.start_gateway("one");
        cluster.add_network("vpn", json!({}));
        cluster.settle();
        cluster.assert_status(
            NETWORK,
            "vpn",
            "WriteRefused",
            "Service default/vpn-svc leads to pods",
        );
        assert!(cluster.run(30).iter().all(|request| request == "Get Service vpn-svc"));
        assert_eq!(cluster.delete("Service", "vpn-svc")["spec"], theirs["spec"]);
        assert!(cluster.get("EndpointSlice", "vpn-svc-ipv4").is_null());
        cluster.run(12);
        assert_eq!(cluster.reason(NETWORK, "vpn"), "Programmed");
    }
}

#[test]
fn a_network_that_asks_for_a_taken_listen_port_gets_it_when_it_is_free() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    cluster.add_network("lab", json!({"agentListenPort": 51820}));
    cluster.settle();
    cluster.assert_status(NETWORK, "lab", "Invalid", "another Wireguard has port 51820");
    cluster.delete(NETWORK, "vpn");
    cluster.settle();
    assert_eq!(cluster.reason(NETWORK, "lab"), "Programmed");
}

#[test]
fn dns_comes_from_the_peer_the_network_the_cluster_or_else_a_public_server() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    assert_line(&cluster, "DNS = 1.1.1.1");
    for (kind, name, spec, line) in [
        (
            "kube-dns",
            "dns",
            json!({"clusterIP": "10.31.0.10"}),
            "10.31.0.10, default.svc.cluster.local",
        ),
        (NETWORK, "vpn", json!({"dns": "192.0.2.53"}), "192.0.2.53"),
        (NETWORK, "vpn", json!({"dnsSearchDomain": "corp.test"}), "192.0.2.53, corp.test"),
        (PEER, "laptop", json!({"dns": "192.0.2.1,192.0.2.2"}), "192.0.2.1,192.0.2.2, corp.test"),
        (PEER, "laptop", json!({"dnsSearchDomain": "me.test"}), "192.0.2.1,192.0.2.2, me.test"),
    ] {
        cluster.edit(kind, name, spec);
        assert_line(&cluster, &format!("DNS = {line}"));
    }
}

#[test]
fn a_tunnel_is_ready_with_its_first_pod_and_is_removed_when_it_is_turned_off() {
    let spec = json!({"tunnel": {"enabled": true, "dualMode": true}});
    let mut cluster = Cluster::serving(spec, &["laptop"]);
    cluster.assert_status(NETWORK, "vpn", "WaitingForTunnel", "Deployment default/vpn-tunnel");
    assert_eq!(cluster.nodes_behind("vpn-tunnel"), ["one"]);
    assert!(cluster.secret("vpn-peer-configs").keys().eq(["laptop", "laptop.tunnel"]));

    let labels = json!({"app": "wireguard", "kubernetes.io/service-name": "vpn-tunnel", "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"});
    let pod = |address, ready| json!({"addresses": [address], "nodeName": "worker", "conditions": {"ready": ready, "serving": true, "terminating": false}});
    let pods = json!({"metadata": {"labels": labels}, "addressType": "IPv4", "endpoints": [pod("10.244.0.5", true), pod("10.244.0.6", false)]});
    cluster.apply("EndpointSlice", "vpn-tunnel-x", pods);
    cluster.settle();
    assert_eq!(cluster.reason(NETWORK, "vpn"), "Programmed");
    let slice = cluster.get("EndpointSlice", "vpn-svc-tcp-ipv4");
    assert_eq!(slice["endpoints"], json!([pod("10.244.0.5", true)]));

    cluster.edit(NETWORK, "vpn", json!({"tunnel": {"enabled": false}}));
    for (kind, name) in [
        ("Deployment", "vpn-tunnel"),
        ("Service", "vpn-tunnel"),
        ("EndpointSlice", "vpn-svc-tcp-ipv4"),
    ] {
        assert!(cluster.get(kind, name).is_null(), "{kind}");
    }
    assert!(cluster.secret("vpn-peer-configs").keys().eq(["laptop"]));
}

#[test]
fn a_deployment_of_something_else_with_the_tunnels_name_is_neither_changed_nor_deleted() {
    let mut cluster = Cluster::serving(json!({}), &[]);
    cluster.apply("Deployment", "vpn-tunnel", json!({"spec": {"replicas": 3}}));
    let theirs = cluster.get("Deployment", "vpn-tunnel");
    cluster.edit(NETWORK, "vpn", json!({"tunnel": {"enabled": true}}));
    cluster.assert_status(
        NETWORK,
        "vpn",
        "WriteRefused",
        "Deployment default/vpn-tunnel belongs to",
    );
    cluster.edit(NETWORK, "vpn", json!({"tunnel": null}));
    assert_eq!(cluster.get("Deployment", "vpn-tunnel"), theirs);
}

#[test]
fn the_service_and_the_configs_follow_the_service_port_and_return_to_the_default() {
    let mut cluster = Cluster::serving(json!({"servicePort": 41194}), &["laptop"]);
    for (next, port) in [(json!(443), 41194), (json!(null), 443), (json!(null), 51820)] {
        assert_eq!(cluster.get("Service", "vpn-svc")["spec"]["ports"][0]["port"], port);
        assert!(cluster.config("laptop").contains(&format!(":{port}\n")));
        cluster.edit(NETWORK, "vpn", json!({"servicePort": next}));
    }
}

#[test]
fn the_gateway_takes_no_peers_address_and_with_a_peer_domain_is_their_dns_server() {
    let spec = json!({"gatewayAddress": "10.8.0.2", "peerDomain": "vpn.test", "dnsSearchDomain": "corp.test"});
    let mut cluster = Cluster::serving(spec, &["laptop", "phone"]);
    assert_line(&cluster, "Address = 10.8.0.1");
    assert_line(&cluster, "DNS = 10.8.0.2, vpn.test, corp.test");
    assert!(cluster.config("phone").contains("Address = 10.8.0.3\n"));
    for (address, cause) in [
        ("10.8.0.3", "WireguardPeer phone"),
        ("", "WireguardPeer laptop"),
        ("10.8.0.255", "not a host"),
        ("10.9.0.1", "not a host"),
    ] {
        cluster.edit(NETWORK, "vpn", json!({"gatewayAddress": address}));
        let status = &cluster.get(NETWORK, "vpn")["status"];
        assert!(status["message"].as_str().unwrap().contains(cause), "{status}");
        assert_eq!([&status["accepted"]["gatewayAddress"], &status["dns"]], ["10.8.0.2"; 2]);
    }
}
