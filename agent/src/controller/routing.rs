//! Where a network's clients are sent.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use wgnode_api::{NetworkRecord, ObjectId, Wireguard};

use super::cache::ControllerCache;
use super::gateways::GatewayHealth;
use super::slices::{self, Backends};
use super::websocket::POD_PORT;
use crate::kube::names::{self, MANAGER};
use crate::kube::services::{tunnel_port, udp_port};

/// The gateway that the status names, and whose word makes peers ready.
pub fn gateway(world: &mut ControllerCache, wireguard: &Wireguard) -> Option<GatewayHealth> {
    let mut load = BTreeMap::new();
    world
        .wireguards
        .values()
        .for_each(|other| *load.entry(other.status.gateway.as_str()).or_default() += 1);
    world.gateways.place(&wireguard.id(), &wireguard.status.gateway, &load)
}

/// That one, or with ActiveActive all.
pub fn gateways(
    world: &ControllerCache,
    network: &ObjectId,
    record: &NetworkRecord,
    gateway: Option<&GatewayHealth>,
) -> Vec<GatewayHealth> {
    if !record.active_active {
        return gateway.cloned().into_iter().collect();
    }
    let services = [names::service(network), names::tunnel(network)];
    let current = services.iter().flat_map(|service| slices::endpoints(world, service, &[MANAGER]));
    world.gateways.choose_all(network, &current.filter_map(|(_, node)| node).collect::<Vec<_>>())
}

pub async fn lead(
    world: &mut ControllerCache,
    network: &ObjectId,
    service: &Service,
    record: &NetworkRecord,
    gateways: &[GatewayHealth],
    tunnel_pods: Vec<(IpAddr, Option<String>)>,
) -> Result<()> {
    let from = tunnel_port(service).filter(|_| record.tunnel_port.is_some());
    let ports = [
        Backends::gateways(udp_port(service), record.listen_port, gateways),
        Backends { from, port: POD_PORT, endpoints: tunnel_pods },
    ];
    slices::ensure(world, network, service, &ports).await
}
