//! Reads a network's Service.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use wgnode_api::ObjectId;

use super::names::{self, PORT_NAME, TUNNEL_PORT_NAME};

/// On a Service or a Deployment of ours: what the spec last asked of it.
pub const APPLIED: &str = "vpn.wireguard-operator.io/applied";

/// Whether wgnode has made the Service or taken it over, and has not given it back.
pub fn is_taken(service: &Service) -> bool {
    applied(&service.metadata).is_some() && selector(service).is_none()
}

pub fn selector(service: &Service) -> Option<&BTreeMap<String, String>> {
    service.spec.as_ref()?.selector.as_ref().filter(|selector| !selector.is_empty())
}

pub fn applied(metadata: &ObjectMeta) -> Option<&String> {
    metadata.annotations.as_ref()?.get(APPLIED)
}

/// The refusal of a Service that has the name of the network's by chance, and leads to other pods.
pub fn foreign(service: &Service, network: &str) -> Option<String> {
    let is_foreign = applied(&service.metadata).is_none()
        && selector(service).is_some()
        && !selects_old_pod(service, network);
    let cause = "leads to pods of something else; rename it, or this Wireguard";
    is_foreign.then(|| format!("Service {} {cause}", ObjectId::of(&service.metadata)))
}

/// Whether the Service leads to wireguard-operator's pod for the network.
pub fn selects_old_pod(service: &Service, network: &str) -> bool {
    let labels = names::labels(network);
    selector(service).is_some_and(|all| labels.iter().all(|(k, v)| all.get(k) == Some(v)))
}

/// The port that clients' packets come in by, whatever it has been renamed to.
pub fn udp_port(service: &Service) -> Option<&ServicePort> {
    let ports = service.spec.as_ref()?.ports.as_ref()?;
    let udp = || ports.iter().filter(|port| port.protocol.as_deref() == Some("UDP"));
    udp().find(|port| port.name.as_deref() == Some(PORT_NAME)).or_else(|| udp().next())
}

pub fn tunnel_port(service: &Service) -> Option<&ServicePort> {
    service
        .spec
        .as_ref()?
        .ports
        .as_ref()?
        .iter()
        .find(|port| port.name.as_deref() == Some(TUNNEL_PORT_NAME))
}
