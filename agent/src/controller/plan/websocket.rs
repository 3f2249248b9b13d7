//! Plans a network's WebSocket tunnel: wstunnel in an ordinary Deployment, so that an image that a
//! tenant names never gets the host's network.
//!
//! Client configs ask wstunnel for 127.0.0.1:51820, so a relay of ours listens there. The Service
//! `<wireguard>-tunnel` has two jobs. Its UDP port leads the relay to the gateways, by slices of
//! ours. For its TCP port Kubernetes lists the ready pods, which the failover loop copies to the
//! network's own Service.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};
use wgnode_api::{NetworkRecord, ObjectId, Wireguard};
use wgnode_core::keys::digest;
use wgnode_core::settings::DEFAULT_PORT;

use super::draft::Draft;
use crate::controller::cache::labelled::{Found, LOOKUP_TTL};
use crate::controller::request::{Kind, Request, Target};
use crate::controller::write::Progress;
use crate::kube::client::version;
use crate::kube::install::NO_TUNNELS;
use crate::kube::names::{self, PORT_NAME, TUNNEL_POD_PORT, TUNNEL_PORT_NAME, owner};
use crate::kube::services::{APPLIED, applied};

/// wireguard-operator's default.
const IMAGE: &str = "ghcr.io/erebe/wstunnel:latest";

/// Returns the writes that the network's status should wait for.
pub fn plan(draft: &mut Draft<'_>, wireguard: &Wireguard, record: &NetworkRecord) -> Vec<Target> {
    if record.tunnel_port.is_none() {
        remove(draft, &wireguard.id());
        return Vec::new();
    }
    let deployment = Kind::Deployment.named(names::tunnel(&wireguard.id()));
    let outcome = plan_service(draft, wireguard).and_then(|address| match address {
        Some(address) => plan_deployment(draft, wireguard, &deployment, address),
        None => {
            draft.plan.hold(deployment.clone());
            Ok(())
        }
    });
    match outcome {
        Ok(()) => vec![deployment],
        Err(refusal) => {
            draft.refusal = Some(refusal);
            Vec::new()
        }
    }
}

pub fn remove(draft: &mut Draft<'_>, network: &ObjectId) {
    let (cache, id) = (&draft.cache.networks, names::tunnel(network));
    if cache.deployments.watched.get(&id).is_some_and(|found| found.applied.is_some()) {
        draft.add_reported(Request::delete(Kind::Deployment.named(id.clone())));
    }
    // The garbage collector deletes the Service's slices.
    if cache.services.watched.get(&id).is_some_and(|found| applied(&found.metadata).is_some()) {
        draft.add_reported(Request::delete(Kind::Service.named(id)));
    }
}

/// Returns the Service's cluster address once it has one, or why there can be no tunnel.
fn plan_service(draft: &mut Draft<'_>, wireguard: &Wireguard) -> Result<Option<IpAddr>, String> {
    let cache = draft.cache;
    if cache.options.image.is_none() {
        return Err(NO_TUNNELS.to_owned());
    }
    let target = Kind::Service.named(names::tunnel(&wireguard.id()));
    let service = match draft.plan.find(&cache.networks.services, &target) {
        Found::Unknown => return Ok(None),
        Found::Absent => {
            // No pod has a port of the first name, so Kubernetes lists no endpoint for it.
            let ports = json!([
                {"name": PORT_NAME, "protocol": "UDP", "port": DEFAULT_PORT, "targetPort": PORT_NAME},
                {"name": TUNNEL_PORT_NAME, "protocol": "TCP", "port": TUNNEL_POD_PORT, "targetPort": TUNNEL_PORT_NAME},
            ]);
            let spec = json!({"selector": pod_labels(wireguard), "ports": ports});
            let new = json!({"metadata": metadata(wireguard, "tunnel"), "spec": spec});
            return add(draft, Request::create(target, new)).map(|()| None);
        }
        Found::Present(service) if applied(&service.metadata).is_none() => {
            return Err(name_is_taken(draft, &target));
        }
        Found::Present(service) => service,
    };
    // The failover loop sees only Services that have the label.
    if cache.networks.services.watched.get(&target.id).is_none() {
        let patch = json!({"metadata": {"labels": names::labels(wireguard.name())}});
        add(draft, Request::patch(target.clone(), version(service), patch))?;
    }
    let address = service.spec.as_ref().and_then(|spec| spec.cluster_ip.as_ref()?.parse().ok());
    address.map(Some).ok_or_else(|| format!("Service {} has no cluster address", target.id))
}

fn plan_deployment(
    draft: &mut Draft<'_>,
    wireguard: &Wireguard,
    target: &Target,
    service_address: IpAddr,
) -> Result<(), String> {
    let cache = draft.cache;
    // An invalid edit leaves the last good pod running.
    let is_valid = wireguard.fault.is_none() && wireguard.spec.tunnel.enabled;
    let Some(own_image) = cache.options.image.as_ref().filter(|_| is_valid) else { return Ok(()) };
    let mut pod = pod(wireguard, own_image, (service_address, DEFAULT_PORT).into());
    if !cache.options.assigns_users {
        pod["securityContext"]["runAsUser"] = json!(1000);
    }
    let (hash, labels) = (digest(pod.to_string().as_bytes()), pod_labels(wireguard));
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let deployment = json!({"metadata": metadata(wireguard, &hash), "spec": spec});
    let deployments = &cache.networks.deployments;
    match draft.plan.find(deployments, target) {
        Found::Unknown => Ok(()),
        Found::Absent => add(draft, Request::create(target.clone(), deployment)),
        Found::Present(found) if found.applied.is_none() => Err(name_is_taken(draft, target)),
        Found::Present(found)
            if found.applied == Some(hash) && deployments.watched.get(&target.id).is_some() =>
        {
            Ok(())
        }
        Found::Present(found) => {
            add(draft, Request::patch(target.clone(), found.version, deployment))
        }
    }
}

fn add(draft: &mut Draft<'_>, request: Request) -> Result<(), String> {
    if let Progress::Refused(refusal) = draft.add_reported(request) { Err(refusal) } else { Ok(()) }
}

fn name_is_taken(draft: &mut Draft<'_>, Target { kind, id }: &Target) -> String {
    draft.plan.again_after(LOOKUP_TTL);
    format!("{kind:?} {id} belongs to something else; rename it, or this Wireguard")
}

fn pod_labels(wireguard: &Wireguard) -> Value {
    let mut labels = json!(names::labels(wireguard.name()));
    labels["app"] = json!("wireguard-tunnel");
    labels
}

/// `applied` marks the object as ours.
fn metadata(wireguard: &Wireguard, applied: &str) -> Value {
    let (labels, owner) = (names::labels(wireguard.name()), owner(wireguard));
    json!({"labels": labels, "annotations": {APPLIED: applied}, "ownerReferences": [owner]})
}

fn pod(wireguard: &Wireguard, own_image: &str, gateways: SocketAddr) -> Value {
    let tunnel = &wireguard.spec.tunnel;
    let confined = json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}});
    let (allowed, listen) =
        (format!("127.0.0.1:{DEFAULT_PORT}"), if gateways.is_ipv4() { "0.0.0.0" } else { "[::]" });
    json!({
        "automountServiceAccountToken": false,
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            {
                "name": "wstunnel",
                "image": if tunnel.image.is_empty() { IMAGE } else { &tunnel.image },
                "command": ["/usr/bin/dumb-init", "--", "/home/app/wstunnel", "server", "--restrict-to", allowed, format!("wss://{listen}:{TUNNEL_POD_PORT}")],
                "ports": [{"name": TUNNEL_PORT_NAME, "containerPort": TUNNEL_POD_PORT}],
                "readinessProbe": {"tcpSocket": {"port": TUNNEL_POD_PORT}},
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
