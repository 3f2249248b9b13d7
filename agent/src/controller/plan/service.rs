//! Plans a network's Service.
//!
//! An annotation keeps what the spec last asked of the Service, and only a change of that is
//! written, so hand edits survive. It is never recreated, since its addresses would go with it.

use k8s_openapi::api::core::v1::{Service, ServicePort};
use serde_json::{Value, json};
use wgnode_api::Wireguard;
use wgnode_core::settings::{DEFAULT_PORT, NetworkSettings, ServiceKind};

use super::draft::Draft;
use crate::controller::cache::labelled::{Found, LOOKUP_TTL};
use crate::controller::request::{Kind, Request};
use crate::controller::write::Progress;
use crate::kube::client::{merge_patch, version};
use crate::kube::names::{self, PORT_NAME, TUNNEL_PORT_NAME, owner};
use crate::kube::services::{APPLIED, applied, foreign, selects_old_pod, tunnel_port, udp_port};

/// The Service that the network's endpoint is taken from.
pub struct NetworkService<'a> {
    pub found: Option<&'a Service>,
}

/// Returns `None` while the Service is being read or written, since configs made from it now would
/// name the wrong endpoint. Unless `owns_service`, an existing Service is left as it is.
pub fn plan<'a>(
    draft: &mut Draft<'a>,
    wireguard: &Wireguard,
    owns_service: bool,
) -> Option<NetworkService<'a>> {
    let (cache, network) = (draft.cache, wireguard.id());
    let (services, bounds) = (&cache.networks.services, &cache.options.bounds);
    let target = Kind::Service.named(names::service(&network));
    let as_it_is = |found| Some(NetworkService { found });
    let settings = NetworkSettings::parse(&wireguard.spec).ok().filter(|settings| {
        wireguard.fault.is_none()
            && bounds.check_namespace(&network.namespace).is_ok()
            && bounds.check_pools(&settings.pools).is_ok()
    });
    let Some(asked) = settings.as_ref().map(asked) else {
        return as_it_is(services.watched.get(&target.id));
    };
    let (found, request) = match draft.plan.find(services, &target) {
        Found::Unknown => return None,
        Found::Absent => (None, Request::create(target.clone(), new(wireguard, &asked))),
        Found::Present(service) if let Some(refusal) = foreign(service, wireguard.name()) => {
            draft.refusal = Some(refusal);
            draft.plan.again_after(LOOKUP_TTL);
            return as_it_is(None);
        }
        Found::Present(service) => match change(service, wireguard, &asked) {
            Some(patch) if owns_service => {
                (Some(service), Request::patch(target.clone(), version(service), patch))
            }
            _ => return as_it_is(Some(service)),
        },
    };
    match draft.add_reported(request) {
        Progress::Pending => None,
        Progress::Failing | Progress::Refused(_) | Progress::Done => as_it_is(found),
    }
}

fn new(wireguard: &Wireguard, asked: &Value) -> Value {
    let mut new = json!({
        "metadata": {
            "labels": names::labels(wireguard.name()),
            "annotations": asked["annotations"],
            "ownerReferences": [owner(wireguard)],
        },
        "spec": {
            "type": asked["type"],
            "loadBalancerIP": asked["loadBalancerIP"],
            "ports": ports(&Service::default(), asked, asked),
        },
    });
    new["metadata"]["annotations"][APPLIED] = asked.to_string().into();
    new
}

/// What the spec asks of the Service, in the form that its annotation keeps.
fn asked(network: &NetworkSettings) -> Value {
    let settings = &network.service;
    let mut asked = json!({
        "type": settings.kind.name(),
        "annotations": settings.annotations,
        "loadBalancerIP": settings.load_balancer_ip.filter(|_| settings.kind == ServiceKind::LoadBalancer),
        "nodePort": settings.node_port.filter(|_| settings.kind != ServiceKind::ClusterIp),
    });
    if let Some(port) = settings.port {
        asked["port"] = port.into();
    }
    if let Some(tunnel) = network.tunnel {
        asked["tunnel"] = json!({"port": tunnel.port, "dualMode": tunnel.dual_mode});
    }
    asked
}

/// The Service's ports: ours as they are asked for, and any that someone else added. When the spec
/// stops naming a node port, the Service keeps the one that clients know.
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
    if let Some(port) = changed.get("port") {
        udp.port = number(port).unwrap_or(DEFAULT_PORT.into());
    }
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

/// The patch for what the spec asks differently since the Service was last written.
fn change(service: &Service, wireguard: &Wireguard, asked: &Value) -> Option<Value> {
    let last: Option<Value> =
        applied(&service.metadata).and_then(|text| serde_json::from_str(text).ok());
    let selects_old_pod = selects_old_pod(service, wireguard.name());
    let is_watched = service
        .metadata
        .labels
        .as_ref()
        .and_then(|all| all.get("app"))
        .is_some_and(|app| app == "wireguard");
    if last.as_ref() == Some(asked) && !selects_old_pod && is_watched {
        return None;
    }

    // A Service that is taken over has no annotation yet, and keeps its type and its ports.
    let changed = merge_patch(last.as_ref().unwrap_or(asked), asked);
    let annotations = changed.get("annotations").cloned().unwrap_or(json!({}));
    let mut change = json!({"metadata": {"labels": {"app": "wireguard"}, "annotations": annotations}, "spec": {}});
    change["metadata"]["annotations"][APPLIED] = asked.to_string().into();
    for field in ["type", "loadBalancerIP"] {
        if let Some(value) = changed.get(field) {
            change["spec"][field] = value.clone();
        }
    }
    if changed["nodePort"].is_number()
        || ["port", "tunnel"].iter().any(|one| changed.get(one).is_some())
    {
        change["spec"]["ports"] = json!(ports(service, asked, &changed));
    }
    if selects_old_pod {
        change["spec"]["selector"] = Value::Null;
    }
    Some(change)
}
