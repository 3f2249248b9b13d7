//! A network's objects as wireguard-operator and Kubernetes' own controllers leave them.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use crate::site::*;

/// The old operator's field manager.
const MANAGER: &str = "manager";

pub struct Old<'a> {
    pub objects: Objects<'a>,
    pub name: &'a str,
    /// The client configs, by peer name.
    pub configs: BTreeMap<String, String>,
    pub service: Value,
    pub deployment: Value,
}

fn labels(instance: &str) -> Value {
    json!({"app": "wireguard", "instance": instance})
}

fn owned_by(owner: &Value) -> Value {
    let Value::Object(metadata) = &owner["metadata"] else { panic!("{owner}") };
    json!([{
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"],
        "uid": metadata["uid"], "controller": true, "blockOwnerDeletion": true,
    }])
}

impl<'a> Old<'a> {
    /// `spec` must have a /24 as its `peerCIDR`. The configs of a NodePort network point at 172.30.0.3,
    /// the address of a test's first gateway.
    pub fn create(
        objects: Objects<'a>,
        name: &'a str,
        spec: Value,
        peers: &[&str],
    ) -> Result<Self> {
        let network = objects.add_network(name, spec.clone())?;
        let metadata = json!({"labels": labels(name), "ownerReferences": owned_by(&network)});
        let make = |kind, suffix: &str, mut object: Value| {
            object["metadata"] = metadata.clone();
            objects.create_as(MANAGER, kind, &format!("{name}{suffix}"), object)
        };

        let kind = spec["serviceType"].as_str().unwrap_or("LoadBalancer");
        let port =
            json!({"name": "wireguard", "protocol": "UDP", "port": 51820, "targetPort": 51820});
        let mut service = make(
            "Service",
            "-svc",
            json!({"spec": {"type": kind, "selector": labels(name), "ports": [port]}}),
        )?;
        let (host, port) = if kind == "NodePort" {
            ("172.30.0.3", service["spec"]["ports"][0]["nodePort"].to_string())
        } else {
            let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.4"}]}}});
            service = objects.patch("Service", &format!("{name}-svc/status"), status)?;
            ("203.0.113.4", "51820".to_owned())
        };
        let metrics =
            json!({"selector": labels(name), "ports": [{"name": "metrics", "port": 9586}]});
        make("Service", "-metrics-svc", json!({"spec": metrics}))?;
        make("ConfigMap", "-config", json!({}))?;
        let container =
            json!({"name": "agent", "image": "example.com/wireguard-operator/agent:v2"});
        let template =
            json!({"metadata": {"labels": labels(name)}, "spec": {"containers": [container]}});
        let pods =
            json!({"replicas": 1, "selector": {"matchLabels": labels(name)}, "template": template});
        let deployment = make("Deployment", "-dep", json!({"spec": pods}))?;

        let server = key_pair()?;
        let mtu = spec["mtu"].as_str().map(|mtu| format!("MTU = {mtu}\n")).unwrap_or_default();
        let (mut configs, mut stored) = (BTreeMap::new(), Vec::new());
        for (number, peer) in (2..).zip(peers) {
            let address = text(&spec["peerCIDR"]).replace("0/24", &number.to_string());
            let (private, object) = add_peer(objects, &network, peer, &address)?;
            let config = format!(
                "[Interface]\nPrivateKey = {private}\nAddress = {address}\nDNS = 1.1.1.1\n{mtu}\n\
                 [Peer]\nPublicKey = {}\nAllowedIPs = 0.0.0.0/0\nEndpoint = {host}:{port}\n",
                server.1
            );
            configs.insert((*peer).to_owned(), config);
            stored.push(object);
        }
        let state = json!({"Server": network, "ServerPrivateKey": server.0, "Peers": stored});
        let keys =
            json!({"privateKey": server.0, "publicKey": server.1, "state.json": state.to_string()});
        make("Secret", "", json!({"stringData": keys}))?;
        let secret =
            json!({"metadata": {"ownerReferences": owned_by(&network)}, "stringData": configs});
        objects.create_as(MANAGER, "Secret", &format!("{name}-peer-configs"), secret)?;

        let conditions = [("Progressing", "ServicePending"), ("Ready", "Active")].map(|(kind, reason)| {
            let since = "2025-01-01T00:00:00Z";
            json!({"type": kind, "status": "True", "reason": reason, "message": "", "observedGeneration": 1, "lastTransitionTime": since})
        });
        let status = json!({
            "status": "ready", "message": "VPN is active!", "address": host, "port": port,
            "dns": "1.1.1.1", "tunnel": "disabled", "uniqueIdentifier": server.1,
            "resources": [{"name": format!("{name}-dep"), "type": "Deployment", "status": "Ready"}],
            "conditions": conditions, "observedGeneration": null,
        });
        objects.patch(NETWORK, &format!("{name}/status"), json!({"status": status}))?;
        let old = Self { objects, name, configs, service, deployment };
        old.add_endpoints().map(|()| old)
    }

    /// Creates the Endpoints and the EndpointSlice that Kubernetes would derive from the selector.
    pub fn add_endpoints(&self) -> Result<()> {
        let service = format!("{}-svc", self.name);
        let ports = json!([{"name": "wireguard", "protocol": "UDP", "port": 51820}]);
        let subsets = json!([{"addresses": [{"ip": "10.244.0.9"}], "ports": ports}]);
        let mut metadata = json!({"labels": labels(self.name)});
        self.objects.create(
            "Endpoints",
            &service,
            json!({"metadata": metadata, "subsets": subsets}),
        )?;
        metadata["labels"]["kubernetes.io/service-name"] = json!(service);
        metadata["labels"]["endpointslice.kubernetes.io/managed-by"] =
            json!("endpointslice-controller.k8s.io");
        let endpoints = json!([{"addresses": ["10.244.0.9"]}]);
        let slice = json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints, "ports": ports});
        self.objects.create("EndpointSlice", &format!("{service}-x7k2p"), slice).map(drop)
    }
}

/// Returns the peer's private key and its object.
fn add_peer(
    objects: Objects,
    network: &Value,
    name: &str,
    address: &str,
) -> Result<(String, Value)> {
    let peer = objects.add_peer(name, json!({"wireguardRef": network["metadata"]["name"]}))?;
    let ((private, public), secret) = (key_pair()?, format!("{name}-peer"));
    let metadata = json!({"labels": labels(name), "ownerReferences": owned_by(&peer)});
    let keys = json!({"privateKey": private, "publicKey": public});
    objects.create_as(
        MANAGER,
        "Secret",
        &secret,
        json!({"metadata": metadata, "stringData": keys}),
    )?;
    let spec = json!({
        "address": address, "publicKey": public, "downloadSpeed": {}, "uploadSpeed": {},
        "privateKeyRef": {"secretKeyRef": {"name": secret, "key": "privateKey"}},
    });
    let change = json!({"metadata": {"ownerReferences": owned_by(network)}, "spec": spec});
    objects.patch(PEER, &format!("{name}?fieldManager={MANAGER}"), change)?;
    let status =
        json!({"status": "ready", "message": "Peer configured", "observedGeneration": null});
    Ok((private, objects.patch(PEER, &format!("{name}/status"), json!({"status": status}))?))
}
