//! A network's Service.
//!
//! The Service remembers what the spec last asked of it, and only a change of that is written. So
//! hand edits survive. It is never recreated, since its addresses would go with it.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Service, ServicePort};
use serde_json::{Value, json};
use wgnode_api::Wireguard;
use wgnode_core::settings::{DEFAULT_PORT, NetworkSettings, ServiceKind};

use super::cache::ControllerCache;
use crate::kube::client::{merge_patch, refused};
use crate::kube::names::owner;
use crate::kube::names::{self, PORT_NAME, TUNNEL_PORT_NAME};
use crate::kube::services::{APPLIED, note, selector, tunnel_port, udp_port};

/// `may_cut_over` allows taking the Service from wireguard-operator's pod.
pub async fn ensure(
    world: &mut ControllerCache,
    wireguard: &Wireguard,
    settings: &NetworkSettings,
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
        Some(service) if is_foreign(&service, wireguard) => {
            let cause = "leads to pods of something else; rename it, or this Wireguard";
            return Err(refused(format!("Service {id} {cause}")));
        }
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
                    "ports": ports(&Service::default(), &asked, &asked),
                },
            });
            new["metadata"]["annotations"][APPLIED] = asked.to_string().into();
            world.requests.create(&serde_json::from_value(new)?).await?
        }
    };
    world.services.remember(written.clone(), |service| service);
    Ok(written)
}

fn is_foreign(service: &Service, wireguard: &Wireguard) -> bool {
    note(service).is_none() && selector(service).is_some() && !selects_old_pod(service, wireguard)
}

fn selects_old_pod(service: &Service, wireguard: &Wireguard) -> bool {
    let labels = names::labels(wireguard.name());
    selector(service).is_some_and(|all| labels.iter().all(|(k, v)| all.get(k) == Some(v)))
}

fn asked(network: &NetworkSettings) -> Value {
    let settings = &network.service;
    let mut asked = json!({
        "type": settings.kind.name(),
        "annotations": settings.annotations,
        "loadBalancerIP": settings.load_balancer_ip.filter(|_| settings.kind == ServiceKind::LoadBalancer),
        "nodePort": settings.node_port.filter(|_| settings.kind != ServiceKind::ClusterIp),
    });
    if let Some(tunnel) = network.tunnel {
        asked["tunnel"] = json!({"port": tunnel.port, "dualMode": tunnel.dual_mode});
    }
    asked
}

/// The Service's ports, with those of ours that are asked for. When the spec stops naming a node
/// port, the Service keeps the one that clients know.
fn ports(service: &Service, asked: &Value, changed: &Value) -> Vec<ServicePort> {
    let number = |value: &Value| value.as_i64().and_then(|number| i32::try_from(number).ok());
    let new = |name: &str, protocol: &str, port| ServicePort {
        name: Some(name.to_owned()),
        protocol: Some(protocol.to_owned()),
        port,
        node_port: number(&asked["nodePort"]).filter(|_| protocol == "UDP"),
        ..ServicePort::default()
    };
    let (udp, tcp) = (udp_port(service), tunnel_port(service));
    let others = service
        .spec
        .iter()
        .flat_map(|spec| spec.ports.iter().flatten())
        .filter(|port| ![udp, tcp].contains(&Some(port)));
    let mut udp = udp.cloned().unwrap_or_else(|| new(PORT_NAME, "UDP", DEFAULT_PORT.into()));
    udp.node_port = number(&changed["nodePort"]).or(udp.node_port);
    let tcp = number(&asked["tunnel"]["port"]).map(|port| match tcp.cloned() {
        Some(tcp) => {
            ServicePort { port: number(&changed["tunnel"]["port"]).unwrap_or(tcp.port), ..tcp }
        }
        None => new(TUNNEL_PORT_NAME, "TCP", port),
    });
    let udp = Some(udp).filter(|_| asked["tunnel"]["dualMode"] != false);
    udp.into_iter().chain(tcp).chain(others.cloned()).collect()
}

fn change(service: &Service, wireguard: &Wireguard, asked: &Value) -> Option<Value> {
    let last: Option<Value> = note(service).and_then(|text| serde_json::from_str(text).ok());
    let selects_old_pod = selects_old_pod(service, wireguard);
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
    let changed = merge_patch(last.as_ref().unwrap_or(asked), asked);
    let annotations = changed.get("annotations").cloned().unwrap_or(json!({}));
    let mut change = json!({"metadata": {"labels": {"app": "wireguard"}, "annotations": annotations}, "spec": {}});
    change["metadata"]["annotations"][APPLIED] = asked.to_string().into();
    for field in ["type", "loadBalancerIP"] {
        if let Some(value) = changed.get(field) {
            change["spec"][field] = value.clone();
        }
    }
    if changed["nodePort"].is_number() || changed.get("tunnel").is_some() {
        change["spec"]["ports"] = json!(ports(service, asked, &changed));
    }
    if selects_old_pod {
        change["spec"]["selector"] = Value::Null;
    }
    Some(change)
}
