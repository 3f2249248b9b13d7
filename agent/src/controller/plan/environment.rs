//! What the cluster offers a network where its spec says nothing: an endpoint, DNS and a port.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Service;
use wgnode_api::{ObjectId, Wireguard};
use wgnode_core::floating;
use wgnode_core::policy::Policies;
use wgnode_core::resolve::Environment;

use crate::controller::cache::ControllerCache;
use crate::kube::endpoint;

pub fn of(
    cache: &ControllerCache,
    wireguard: &Wireguard,
    service: Option<&Service>,
    policies: &Arc<Policies>,
) -> Environment {
    // Gateways come first, since a NodePort on a gateway saves clients a hop.
    let gateways = (cache.networks.leases.gateways.all())
        .filter_map(|gateway| cache.nodes.get(&ObjectId::new("default", &gateway.node)));
    let nodes: Vec<_> = gateways.chain(cache.nodes.values()).collect();
    let dns = cache.dns.values().find_map(|dns| *dns);
    let mut addresses_taken =
        floating::taken_by_others(wireguard, cache.networks.wireguards.values());
    let of_nodes = cache.nodes.values().flat_map(|node| node.internal_first());
    addresses_taken.extend(of_nodes.map(|address| (address, "a node's address".to_owned())));
    Environment {
        addresses_taken,
        ports_taken: ports_taken(cache, wireguard)
            .filter_map(|port| port.try_into().ok())
            .collect(),
        bounds: cache.options.bounds.clone(),
        policies: Arc::clone(policies),
        are_policies_unknown: cache.policies.error.is_some() && wireguard.status.policies > 0,
        services: Arc::clone(&cache.services),
        ..endpoint::environment(wireguard, service, &nodes, dns)
    }
}

fn ports_taken(cache: &ControllerCache, wireguard: &Wireguard) -> impl Iterator<Item = i32> {
    fn port(wireguard: &Wireguard) -> Option<i32> {
        wireguard.status.accepted.as_ref().map(|record| record.listen_port)
    }
    let age =
        |wireguard: &Wireguard| (wireguard.metadata.creation_timestamp.clone(), wireguard.id());
    let (network, own) = (wireguard.id(), port(wireguard));
    // Two leaders may have given one port to two networks. The older network keeps it.
    let recorded = (cache.networks.wireguards.values())
        .filter(move |other| port(other) != own || age(other) < age(wireguard))
        .filter_map(port);
    let reserved = (cache.reserved_ports.iter())
        .filter(move |(other, port)| **other != network && Some(**port) != own)
        .map(|(_, port)| *port);
    recorded.chain(reserved)
}
