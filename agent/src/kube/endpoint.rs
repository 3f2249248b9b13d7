//! Where clients find a network, as its Service and the nodes show it.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Service;
use wgnode_api::Wireguard;
use wgnode_core::Host;
use wgnode_core::resolve::Environment;
use wgnode_core::settings::DEFAULT_PORT;

use super::services::{tunnel_port, udp_port};
use crate::kube::nodes::NodeAddresses;

/// The endpoint and the DNS for a network that names none. `nodes` has the preferred ones first.
pub fn environment(
    wireguard: &Wireguard,
    service: Option<&Service>,
    nodes: &[&NodeAddresses],
    dns: Option<IpAddr>,
) -> Environment {
    let spec = service.and_then(|service| service.spec.as_ref());
    let port = service.and_then(udp_port);
    let (host, port) = match spec.and_then(|spec| spec.type_.as_deref()) {
        Some("LoadBalancer") => (service.and_then(load_balancer), port.map(|port| port.port)),
        // Every node forwards a NodePort, so configs keep naming the same node while it exists.
        Some("NodePort") => {
            let external = nodes.iter().flat_map(|node| &node.external);
            let internal = nodes.iter().flat_map(|node| &node.internal);
            let nodes: Vec<IpAddr> = external.chain(internal).copied().collect();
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
    let is_node_port = spec.is_some_and(|spec| spec.type_.as_deref() == Some("NodePort"));
    let tunnel = service
        .and_then(tunnel_port)
        .and_then(|port| if is_node_port { port.node_port } else { Some(port.port) });
    Environment {
        tunnel_port: tunnel.and_then(|port| port.try_into().ok()),
        endpoint_host: host,
        endpoint_port: Some(port.and_then(|port| port.try_into().ok()).unwrap_or(DEFAULT_PORT)),
        cluster_dns: dns,
        ..Environment::default()
    }
}

fn load_balancer(service: &Service) -> Option<Host> {
    let first = service.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref()?.first()?;
    [&first.hostname, &first.ip].into_iter().flatten().find_map(|text| Host::parse(text).ok())
}
