//! Reads a network's Service.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Service, ServicePort};

use super::names::{PORT_NAME, TUNNEL_PORT_NAME};

/// On the Service: what the spec last asked of it.
pub const APPLIED: &str = "vpn.wireguard-operator.io/applied";

/// Whether wgnode has made the Service or taken it over, and has not given it back.
pub fn is_taken(service: &Service) -> bool {
    note(service).is_some() && selector(service).is_none()
}

pub fn selector(service: &Service) -> Option<&BTreeMap<String, String>> {
    service.spec.as_ref()?.selector.as_ref().filter(|selector| !selector.is_empty())
}

pub fn note(service: &Service) -> Option<&String> {
    service.metadata.annotations.as_ref()?.get(APPLIED)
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
