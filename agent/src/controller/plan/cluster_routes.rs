//! Adds to a network's status the prefixes that every node routes to its gateway.

use wgnode_api::{Wireguard, WireguardStatus};
use wgnode_core::cluster_routes::{Published, publish};

use super::member::Member;
use crate::controller::cache::ControllerCache;
use crate::kube::conditions::Phase;

/// `is_served` says whether the gateways in use have the record in `status`.
pub fn add_to(
    status: &mut WireguardStatus,
    cache: &ControllerCache,
    (wireguard, is_served): (&Wireguard, bool),
    members: &[Member<'_>],
) {
    let peers = members.iter().filter_map(|Member { peer, .. }| {
        let is_ready = peer.status.status == Phase::Ready.name()
            && peer.status.observed_generation == peer.metadata.generation;
        Some((peer.status.accepted.as_ref()?, is_ready))
    });
    let (others, ranges) =
        (cache.networks.wireguards.values(), &cache.options.cluster_route_ranges);
    let published = (status.accepted.as_ref())
        .map(|record| publish(wireguard, (record, is_served), peers, others, ranges));
    let Published { prefixes, warning } = published.unwrap_or_default();
    status.cluster_routes = prefixes;
    status.message.extend(warning.map(|warning| format!("; {warning}")));
}
