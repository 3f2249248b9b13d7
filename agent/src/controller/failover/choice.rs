//! Which gateways a network's clients are sent to.

use std::collections::BTreeMap;

use tokio::time::Instant;
use wgnode_api::ObjectId;

use crate::kube::gateways::{GatewayHealth, Gateways};

/// How many networks each node is the gateway of.
pub type Load<'a> = BTreeMap<&'a str, usize>;

/// The network's one gateway. `current` stays unless it has failed and another can take over, so a
/// network never fails back, and an outage of the API server moves nothing.
pub fn choose<'a>(
    gateways: &'a Gateways,
    network: &ObjectId,
    current: &str,
    load: &Load<'_>,
    now: Instant,
) -> Option<&'a GatewayHealth> {
    let least_loaded = |is_fit: fn(&GatewayHealth, Instant) -> bool| {
        (gateways.eligible(network, now).filter(|gateway| is_fit(gateway, now)))
            .min_by_key(|gateway| load.get(gateway.node.as_str()))
    };
    match gateways.eligible(network, now).find(|gateway| gateway.node == current) {
        Some(current) if current.is_alive(now) => Some(current),
        Some(current) => least_loaded(GatewayHealth::can_take_over).or(Some(current)),
        None => least_loaded(GatewayHealth::is_alive),
    }
}

/// Whether a gateway with fewer networks than `chosen` has yet to say if it serves this one.
pub fn awaits_less_loaded(
    gateways: &Gateways,
    network: &ObjectId,
    chosen: &GatewayHealth,
    load: &Load<'_>,
    now: Instant,
) -> bool {
    gateways.all().any(|other| {
        other.is_alive(now)
            && other.network(network).is_none()
            && load.get(other.node.as_str()) < load.get(chosen.node.as_str())
    })
}

/// The gateways of an ActiveActive network. As in [`choose`], one of the `current` that has fallen
/// silent stays until another can take over.
pub fn choose_all<'a>(
    gateways: &'a Gateways,
    network: &ObjectId,
    current: &[String],
    now: Instant,
) -> Vec<&'a GatewayHealth> {
    let has_successor = gateways.serving(network).any(|gateway| gateway.can_take_over(now));
    let stays = |gateway: &&GatewayHealth| {
        gateway.is_alive(now) || !has_successor && current.contains(&gateway.node)
    };
    gateways.serving(network).filter(stays).collect()
}
