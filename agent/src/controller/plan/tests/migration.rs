//! The stages by which a network passes from wireguard-operator to wgnode, and back.

use serde_json::{Value, json};

use crate::controller::simulation::{Cluster, NETWORK, PEER};
use crate::kube::names::{CUTTING_OVER, MIGRATION, PREPARING, ROLLED_BACK};

fn set_stage(cluster: &mut Cluster, stage: Value) -> Vec<String> {
    cluster.apply(NETWORK, "vpn", json!({"metadata": {"annotations": {MIGRATION: stage}}}));
    cluster.settle()
}

/// The network `vpn` as wireguard-operator serves it.
fn old_network() -> Cluster {
    let mut cluster = Cluster::new(0);
    let labels = json!({"app": "wireguard", "instance": "vpn"});
    let ports = json!([{"port": 51820, "protocol": "UDP"}]);
    let spec = json!({"type": "NodePort", "selector": labels, "ports": ports});
    cluster.apply("Service", "vpn-svc", json!({"metadata": {"labels": labels}, "spec": spec}));
    cluster.apply("Deployment", "vpn-dep", json!({"metadata": {"labels": labels}}));
    let labels = json!({"app": "wireguard", "kubernetes.io/service-name": "vpn-svc", "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"});
    let slice = json!({"metadata": {"labels": labels}, "addressType": "IPv4", "endpoints": []});
    cluster.apply("EndpointSlice", "vpn-svc-old", slice);
    cluster.start_gateway("one");
    cluster.add_network("vpn", json!({}));
    cluster.add_peer("laptop", json!({}));
    cluster
}

#[test]
fn a_network_that_the_old_pod_serves_gets_one_condition_and_nothing_else() {
    let mut cluster = old_network();
    let mut requests = cluster.run(10);
    requests.retain(|request| !request.starts_with("Get"));
    assert_eq!(requests, ["PatchStatus Wireguard vpn"]);
    assert_eq!(cluster.condition(NETWORK, "vpn", "Managed")["reason"], "MigrationPending");
}

#[test]
fn the_service_leads_to_the_old_pod_until_the_cut_over_and_then_to_the_gateway_alone() {
    let mut cluster = old_network();
    let old_service = cluster.get("Service", "vpn-svc");
    set_stage(&mut cluster, json!(PREPARING));
    assert_eq!([cluster.reason(NETWORK, "vpn"), cluster.reason(PEER, "laptop")], ["Programmed"; 2]);
    assert_eq!(cluster.get("Service", "vpn-svc"), old_service);
    assert_eq!(cluster.server.store.list("EndpointSlice").count(), 1);

    let mut requests = set_stage(&mut cluster, json!(CUTTING_OVER));
    requests.retain(|request| request.contains("Endpoint") && !request.starts_with("Get"));
    let expected = [
        "Create EndpointSlice vpn-svc-ipv4",
        "Delete Endpoints vpn-svc",
        "Delete EndpointSlice vpn-svc-old",
    ];
    assert_eq!(requests, expected);
    let spec = cluster.get("Service", "vpn-svc")["spec"].take();
    assert!(spec["selector"].is_null() && spec["ports"] == old_service["spec"]["ports"]);

    // The old Deployment is still there, and no longer counts.
    assert_eq!(set_stage(&mut cluster, Value::Null), [""; 0]);
}

#[test]
fn a_rollback_takes_the_network_off_the_gateways_and_keeps_its_keys() {
    let mut cluster = Cluster::serving(json!({}), &["laptop"]);
    set_stage(&mut cluster, json!(ROLLED_BACK));
    let status = cluster.get(NETWORK, "vpn")["status"].take();
    assert!(status["accepted"].is_null() && status["gateway"] == "", "{status}");
    assert!(cluster.condition(NETWORK, "vpn", "Ready").is_null());
    assert_eq!(cluster.server.store.list("EndpointSlice").count(), 0);
    let secrets = cluster.server.store.list("Secret").map(|(id, _)| id.name.as_str());
    assert!(secrets.eq(["laptop-peer", "vpn", "vpn-peer-configs"]));
}
