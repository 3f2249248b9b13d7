//! A network's Service, and the endpoint and DNS that follow from it.
//!
//! The Service remembers what the spec last asked of it, and only a change of that is written. So
//! hand edits survive. It is never recreated, since its addresses would go with it.

use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Service, ServicePort};
use serde_json::{Value, json};
use wgnode_api::Wireguard;
use wgnode_core::Host;
use wgnode_core::resolve::Surroundings;
use wgnode_core::settings::{DEFAULT_PORT, ServiceKind, ServiceSettings};

use super::keys::owner;
use super::world::World;
use crate::cluster::client::difference;
use crate::cluster::names::{self, PORT_NAME};

/// On the Service: what the spec last asked of it.
pub const APPLIED: &str = "vpn.wireguard-operator.io/applied";

/// `may_cut_over` allows taking the Service from wireguard-operator's pod.
pub async fn ensure(
    world: &mut World,
    wireguard: &Wireguard,
    settings: &ServiceSettings,
    may_cut_over: bool,
) -> Result<Service> {
    let id = names::service(&wireguard.id());
    let asked = asked(settings);
    let existing = match world.services.get(&id) {
        Some(service) => Some(service.clone()),
        // Someone may have taken off the label by which it is watched.
        None => world.requests.get::<Service>(&id).await?,
    };
    let written = match existing {
        Some(service) => match change(&service, wireguard, &asked).filter(|_| may_cut_over) {
            Some(change) => world.requests.patch(&service, change).await?,
            None => return Ok(service),
        },
        None => {
            let mut new = json!({
                "metadata": {
                    "namespace": id.namespace,
                    "name": id.name,
                    "labels": names::labels(wireguard.name()),
                    "annotations": asked["annotations"],
                    "ownerReferences": [owner(wireguard)],
                },
                "spec": {
                    "type": asked["type"],
                    "loadBalancerIP": asked["loadBalancerIP"],
                    "ports": [{"name": PORT_NAME, "protocol": "UDP", "port": DEFAULT_PORT, "nodePort": asked["nodePort"]}],
                },
            });
            new["metadata"]["annotations"][APPLIED] = asked.to_string().into();
            world.requests.create(&serde_json::from_value(new)?).await?
        }
    };
    world.services.remember(written.clone(), |service| service);
    Ok(written)
}

fn asked(settings: &ServiceSettings) -> Value {
    json!({
        "type": settings.kind.name(),
        "annotations": settings.annotations,
        "loadBalancerIP": settings.load_balancer_ip.filter(|_| settings.kind == ServiceKind::LoadBalancer),
        "nodePort": settings.node_port.filter(|_| settings.kind != ServiceKind::ClusterIp),
    })
}

fn change(service: &Service, wireguard: &Wireguard, asked: &Value) -> Option<Value> {
    let spec = service.spec.clone().unwrap_or_default();
    let note = service.metadata.annotations.as_ref().and_then(|all| all.get(APPLIED));
    let last: Option<Value> = note.and_then(|text| serde_json::from_str(text).ok());
    let selects_old_pod = spec.selector == Some(names::labels(wireguard.name()));
    let is_watched = service
        .metadata
        .labels
        .as_ref()
        .and_then(|all| all.get("app"))
        .is_some_and(|app| app == "wireguard");
    if last.as_ref() == Some(asked) && !selects_old_pod && is_watched {
        return None;
    }

    // A Service that is taken over stays as it is.
    let changed = difference(last.as_ref().unwrap_or(asked), asked);
    let annotations = changed.get("annotations").cloned().unwrap_or(json!({}));
    let mut change = json!({"metadata": {"labels": {"app": "wireguard"}, "annotations": annotations}, "spec": {}});
    change["metadata"]["annotations"][APPLIED] = asked.to_string().into();
    for field in ["type", "loadBalancerIP"] {
        if let Some(value) = changed.get(field) {
            change["spec"][field] = value.clone();
        }
    }
    // When the spec stops naming a node port, the Service keeps the one that clients know.
    if let (Some(node_port), Some(udp)) = (changed["nodePort"].as_i64(), udp_port(service)) {
        let mut ports = spec.ports.unwrap_or_default();
        ports
            .iter_mut()
            .filter(|port| *port == udp)
            .for_each(|port| port.node_port = node_port.try_into().ok());
        change["spec"]["ports"] = json!(ports);
    }
    if selects_old_pod {
        change["spec"]["selector"] = Value::Null;
    }
    Some(change)
}

/// The port that clients' packets come in by, whatever it has been renamed to.
pub fn udp_port(service: &Service) -> Option<&ServicePort> {
    let ports = service.spec.as_ref()?.ports.as_ref()?;
    let udp = || ports.iter().filter(|port| port.protocol.as_deref() == Some("UDP"));
    udp().find(|port| port.name.as_deref() == Some(PORT_NAME)).or_else(|| udp().next())
}

/// The endpoint and the DNS for a network that names none. `nodes` are the addresses of every node,
/// the preferred ones first.
pub fn surroundings(
    wireguard: &Wireguard,
    service: Option<&Service>,
    nodes: &[IpAddr],
    dns: Option<IpAddr>,
) -> Surroundings {
    let spec = service.and_then(|service| service.spec.as_ref());
    let port = service.and_then(udp_port);
    let (host, port) = match spec.and_then(|spec| spec.type_.as_deref()) {
        Some("LoadBalancer") => (service.and_then(load_balancer), port.map(|port| port.port)),
        // Any node will do, so configs go on naming the same one for as long as it exists.
        Some("NodePort") => {
            let before =
                wireguard.status.address.parse().ok().filter(|address| nodes.contains(address));
            (
                before.or(nodes.first().copied()).map(Host::Address),
                port.and_then(|port| port.node_port),
            )
        }
        Some(_) => {
            let address = spec.and_then(|spec| spec.cluster_ip.as_ref()?.parse().ok());
            (address.map(Host::Address), port.map(|port| port.port))
        }
        None => (None, wireguard.status.port.parse().ok()),
    };
    Surroundings {
        endpoint_host: host,
        endpoint_port: Some(port.and_then(|port| port.try_into().ok()).unwrap_or(DEFAULT_PORT)),
        cluster_dns: dns,
        ..Surroundings::default()
    }
}

fn load_balancer(service: &Service) -> Option<Host> {
    let first = service.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref()?.first()?;
    [&first.hostname, &first.ip].into_iter().flatten().find_map(|text| Host::parse(text).ok())
}
