//! What of a network this node can serve without capturing its own traffic.

use std::collections::{BTreeMap, BTreeSet};

use ipnetwork::IpNetwork;
use wgnode_core::desired::Network;
use wgnode_core::guard::{Landmark, LandmarkKind, conflict};
use wgnode_core::pool::{Pool, covers};

use super::topology::Topology;

pub struct Admitted {
    /// The network, less the pools and the peers that conflict, and the peers that have expired.
    pub network: Network,
    /// Prefixes of peers that no pool covers, which need routes of their own.
    pub routes: BTreeSet<IpNetwork>,
    pub pool_conflict: Option<String>,
    pub refused: BTreeMap<String, String>,
}

/// `taken` holds what the caller knows beyond the topology, and gains what this network takes.
///
/// What the device has already stays, whatever has appeared beside it since: someone else's new
/// route is no reason to end tunnels.
pub fn admit(
    network: &Network,
    topology: &Topology,
    device: Option<u32>,
    taken: &mut Vec<Landmark>,
) -> Admitted {
    let mut landmarks = topology.landmarks(device);
    landmarks.extend(taken.iter().cloned());
    let addresses = device.into_iter().flat_map(|device| topology.addresses_on(device));
    let held_pools: Vec<Pool> =
        addresses.filter_map(|address| Pool::new(address.subnet).ok()).collect();
    let routes = device.into_iter().flat_map(|device| topology.routes_on(device));
    let held_routes: BTreeSet<IpNetwork> = routes.map(|route| route.destination).collect();

    let mut network = network.clone();
    let now = jiff::Timestamp::now();
    network.peers.retain(|peer| peer.member.expires_at.is_none_or(|end| now < end));
    let pool_conflict = network.settings.pools.iter().find_map(|pool| {
        let cause = conflict(pool.prefix(), &landmarks).filter(|_| !held_pools.contains(pool))?;
        Some(format!("{}: {cause}; choose another pool", pool.family().pool_field()))
    });
    if pool_conflict.is_some() {
        network.settings.pools = held_pools;
    }

    let (mut routes, mut refused) = (BTreeSet::new(), BTreeMap::new());
    let pools = &network.settings.pools;
    network.peers.retain(|peer| {
        let is_outside =
            |prefix: &IpNetwork| !pools.iter().any(|pool| covers(pool.prefix(), *prefix));
        let outside: Vec<IpNetwork> = peer.member.prefixes().filter(is_outside).collect();
        let mut new = outside.iter().filter(|prefix| !held_routes.contains(prefix));
        let cause = new.find_map(|prefix| conflict(*prefix, &landmarks));
        match &cause {
            Some(cause) => _ = refused.insert(peer.member.name.clone(), cause.clone()),
            None => routes.extend(outside),
        }
        cause.is_none()
    });

    taken.extend(pools.iter().map(|pool| pool.prefix()).chain(routes.iter().copied()).map(
        |prefix| {
            let description = format!("which Wireguard {} has on this node", network.id);
            Landmark { prefix, kind: LandmarkKind::Vital, description }
        },
    ));
    Admitted { network, routes, pool_conflict, refused }
}
