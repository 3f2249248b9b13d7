//! Runs wstunnel for a network, as an ordinary Deployment: a tenant's image never gets the host.
//!
//! Client configs ask wstunnel for 127.0.0.1:51820, so a relay of ours listens there. One helper
//! Service does two jobs. Its UDP port leads the relay to the gateways, by slices of ours. For its
//! TCP port Kubernetes lists the ready pods, which are copied to the network's own Service.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};
use wgnode_api::{NetworkRecord, ObjectId, Wireguard};
use wgnode_core::keys::digest;
use wgnode_core::settings::DEFAULT_PORT;

use super::cache::ControllerCache;
use super::gateways::GatewayHealth;
use super::slices::{self, Backends};
use crate::kube::client::refused;
use crate::kube::names::owner;
use crate::kube::names::{self, PORT_NAME, TUNNEL_PORT_NAME};
use crate::kube::services::{APPLIED, udp_port};
use crate::kube::slices::KUBERNETES_MANAGERS;

/// wireguard-operator's default.
const IMAGE: &str = "ghcr.io/erebe/wstunnel:latest";
/// Whatever port the Service has, the pod's needs no privilege.
pub const POD_PORT: i32 = 8443;

pub fn note(metadata: &ObjectMeta) -> Option<String> {
    metadata.annotations.as_ref()?.get(APPLIED).cloned()
}

/// Returns the tunnel's ready pods.
pub async fn ensure(
    world: &mut ControllerCache,
    wireguard: &Wireguard,
    record: &NetworkRecord,
    gateways: &[GatewayHealth],
) -> Result<Vec<(IpAddr, Option<String>)>> {
    let (network, id) = (wireguard.id(), names::tunnel(&wireguard.id()));
    if record.tunnel_port.is_none() {
        return remove(world, &network).await.map(|()| Vec::new());
    }
    let Some(image) = world.options.image.clone() else {
        return Err(refused("spec.tunnel: the install settings allow no tunnels".to_owned()));
    };
    let mut pod_labels = names::labels(wireguard.name());
    pod_labels.insert("app".to_owned(), "wireguard-tunnel".to_owned());
    let metadata = |note: &str| {
        json!({
            "namespace": id.namespace, "name": id.name, "labels": names::labels(wireguard.name()),
            "annotations": {APPLIED: note}, "ownerReferences": [owner(wireguard)],
        })
    };

    // No pod has a port of the first name, so Kubernetes lists none for it.
    let ports = json!([
        {"name": PORT_NAME, "protocol": "UDP", "port": DEFAULT_PORT, "targetPort": PORT_NAME},
        {"name": TUNNEL_PORT_NAME, "protocol": "TCP", "port": POD_PORT, "targetPort": TUNNEL_PORT_NAME},
    ]);
    let service = match world.services.get(&id).cloned() {
        Some(service) => Some(service),
        None => world.requests.get::<Service>(&id).await?,
    };
    let service = match service {
        Some(service) if note(&service.metadata).is_none() => {
            return Err(is_foreign("Service", &id));
        }
        Some(service) => service,
        None => {
            let new = json!({"metadata": metadata("tunnel"), "spec": {"selector": pod_labels, "ports": ports}});
            world.requests.create(&serde_json::from_value(new)?).await?
        }
    };
    world.services.remember(service.clone(), |service| service);
    slices::ensure(
        world,
        &network,
        &service,
        &[Backends::gateways(udp_port(&service), record.listen_port, gateways)],
    )
    .await?;

    let address: IpAddr =
        service.spec.and_then(|spec| spec.cluster_ip).unwrap_or_default().parse()?;
    let pod = pod(wireguard, &image, (address, DEFAULT_PORT).into());
    let wanted = digest(pod.to_string().as_bytes());
    // An invalid edit leaves the last good pod running.
    let is_valid = wireguard.fault.is_none() && wireguard.spec.tunnel.enabled;
    if is_valid && world.deployments.get(&id) != Some(&Some(wanted.clone())) {
        let spec = json!({"selector": {"matchLabels": pod_labels}, "template": {"metadata": {"labels": pod_labels}, "spec": pod}});
        let deployment = json!({"metadata": metadata(&wanted), "spec": spec});
        let written = match world.requests.get::<Deployment>(&id).await? {
            Some(found) if note(&found.metadata).is_none() => {
                return Err(is_foreign("Deployment", &id));
            }
            Some(found) => world.requests.patch(&found, deployment).await?,
            None => world.requests.create(&serde_json::from_value(deployment)?).await?,
        };
        world.deployments.remember(written, |written: Deployment| note(&written.metadata));
    }
    Ok(slices::endpoints(world, &id, &KUBERNETES_MANAGERS))
}

pub async fn remove(world: &mut ControllerCache, network: &ObjectId) -> Result<()> {
    let id = names::tunnel(network);
    if world.deployments.get(&id).is_some_and(Option::is_some) {
        world.requests.delete::<Deployment>(&id).await?;
        world.deployments.remove(id.clone());
    }
    // Its slices go with it.
    if world.services.get(&id).is_some_and(|service| note(&service.metadata).is_some()) {
        world.requests.delete::<Service>(&id).await?;
        world.services.remove(id);
    }
    Ok(())
}

fn is_foreign(kind: &str, id: &ObjectId) -> anyhow::Error {
    refused(format!("{kind} {id} is something else's; rename it, or this Wireguard"))
}

fn pod(wireguard: &Wireguard, own_image: &str, gateways: SocketAddr) -> Value {
    let tunnel = &wireguard.spec.tunnel;
    let confined = json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}});
    let (allowed, listen) =
        (format!("127.0.0.1:{DEFAULT_PORT}"), if gateways.is_ipv4() { "0.0.0.0" } else { "[::]" });
    json!({
        "automountServiceAccountToken": false,
        "securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            {
                "name": "wstunnel",
                "image": if tunnel.image.is_empty() { IMAGE } else { &tunnel.image },
                "command": ["/usr/bin/dumb-init", "--", "/home/app/wstunnel", "server", "--restrict-to", allowed, format!("wss://{listen}:{POD_PORT}")],
                "ports": [{"name": TUNNEL_PORT_NAME, "containerPort": POD_PORT}],
                "readinessProbe": {"tcpSocket": {"port": POD_PORT}},
                "resources": tunnel.resources,
                "securityContext": confined,
            },
            {
                "name": "relay",
                "image": own_image,
                "args": ["relay", format!("--to={gateways}")],
                "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}},
                "securityContext": confined,
            },
        ],
    })
}
