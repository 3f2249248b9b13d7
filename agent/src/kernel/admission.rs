//! What of a network this node can serve without capturing its own traffic.

use std::collections::{BTreeMap, BTreeSet};

use ipnetwork::IpNetwork;
use wgnode_core::alias::Alias;
use wgnode_core::desired::Network;
use wgnode_core::guard::{Landmark, LandmarkKind, conflict, peer_conflict};
use wgnode_core::pool::{Family, Pool, covers};

use super::topology::Topology;

pub struct Admitted {
    /// The network, less the pools and the peers that conflict, and the peers that have expired.
    pub network: Network,
    pub alias: Option<Alias>,
    /// The pools as the node knows them.
    pub ranges: Vec<Pool>,
    /// Prefixes of peers that no pool covers, which need routes of their own.
    pub routes: BTreeSet<IpNetwork>,
    pub pool_conflict: Option<String>,
    pub refused: BTreeMap<String, String>,
}

/// `taken` holds what the caller knows beyond the topology, and gains what this network takes.
///
/// What the device has already stays, whatever has appeared beside it since: someone else's new
/// route is no reason to end tunnels. `last_alias` is the one that the device was last given.
pub fn admit(
    network: &Network,
    topology: &Topology,
    device: Option<u32>,
    last_alias: Option<Alias>,
    taken: &mut Vec<Landmark>,
) -> Admitted {
    let mut landmarks = topology.landmarks(device);
    landmarks.extend(taken.iter().cloned());
    let addresses = device.into_iter().flat_map(|device| topology.addresses_on(device));
    let held: Vec<Pool> = addresses.filter_map(|address| Pool::new(address.subnet).ok()).collect();
    let routes = device.into_iter().flat_map(|device| topology.routes_on(device));
    let held_routes: BTreeSet<IpNetwork> = routes.map(|route| route.destination).collect();

    let mut network = network.clone();
    let placed: Result<Vec<_>, _> = network
        .settings
        .pools
        .iter()
        .map(|pool| place(*pool, &held, last_alias, &landmarks))
        .collect();
    let (alias, pool_conflict) = match placed {
        Ok(aliases) => (aliases.into_iter().flatten().next(), None),
        Err(cause) => {
            let as_peers_know = |range: &Pool| {
                last_alias.filter(|alias| alias.range == *range).map_or(*range, |alias| alias.pool)
            };
            network.settings.pools = held.iter().map(as_peers_know).collect();
            (last_alias, Some(cause))
        }
    };
    let pools = &network.settings.pools;
    let on_node =
        |pool: &Pool| alias.filter(|alias| alias.pool == *pool).map_or(*pool, |alias| alias.range);
    let ranges: Vec<Pool> = pools.iter().map(on_node).collect();
    let landmark = |prefix, kind| Landmark {
        prefix,
        kind,
        description: format!("which Wireguard {} has on this node", network.id),
    };
    landmarks.extend(alias.map(|alias| landmark(alias.range.prefix(), LandmarkKind::Vital)));

    let (mut routes, mut refused) = (BTreeSet::new(), BTreeMap::new());
    let now = jiff::Timestamp::now();
    network.peers.retain(|peer| peer.member.expires_at.is_none_or(|end| now < end));
    network.peers.retain(|peer| {
        let is_outside =
            |prefix: &IpNetwork| !pools.iter().any(|pool| covers(pool.prefix(), *prefix));
        let outside: Vec<IpNetwork> = peer.member.prefixes().filter(is_outside).collect();
        let mut new = outside.iter().filter(|prefix| !held_routes.contains(prefix));
        let cause = new.find_map(|prefix| peer_conflict(*prefix, &landmarks));
        match &cause {
            Some(cause) => _ = refused.insert(peer.member.name.clone(), cause.clone()),
            None => routes.extend(outside),
        }
        cause.is_none()
    });

    let prefixes = ranges.iter().map(|range| range.prefix()).chain(routes.iter().copied());
    taken.extend(prefixes.map(|prefix| landmark(prefix, LandmarkKind::Network)));
    Admitted { network, alias, ranges, routes, pool_conflict, refused }
}

/// Finds room for a pool on the node: where it is, or under an alias if only other networks are there.
fn place(
    pool: Pool,
    held: &[Pool],
    last_alias: Option<Alias>,
    landmarks: &[Landmark],
) -> Result<Option<Alias>, String> {
    let refusal = |cause| format!("{}: {cause}; choose another pool", pool.family().pool_field());
    if held.contains(&pool)
        || last_alias.is_some_and(|alias| alias.pool == pool && held.contains(&alias.range))
    {
        return Ok(last_alias.filter(|alias| alias.pool == pool));
    }
    let (networks, others): (Vec<_>, Vec<_>) =
        landmarks.iter().cloned().partition(|landmark| landmark.kind == LandmarkKind::Network);
    if let Some(cause) = conflict(pool.prefix(), &others) {
        return Err(refusal(cause));
    }
    match conflict(pool.prefix(), &networks) {
        None => Ok(None),
        Some(cause) if pool.family() == Family::V6 => Err(refusal(cause)),
        Some(cause) => Alias::choose(pool, landmarks).map(Some).ok_or_else(|| refusal(cause)),
    }
}
