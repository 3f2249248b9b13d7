//! What of a network this node can serve without capturing its own traffic.

use std::collections::{BTreeMap, BTreeSet};

use ipnetwork::IpNetwork;
use wgnode_core::alias::Alias;
use wgnode_core::bounds::Bounds;
use wgnode_core::desired::{Absence, Member, Network};
use wgnode_core::guard::{ReservedKind, ReservedPrefix, conflict, peer_conflict};
use wgnode_core::pool::{Family, Pool, covers};

use super::Options;
use super::topology::Topology;

#[derive(Clone)]
pub struct Admitted {
    /// The network, less the pools that conflict. Peers that conflict or have expired are absent.
    pub network: Network,
    pub alias: Option<Alias>,
    /// The pools as the node knows them.
    pub ranges: Vec<Pool>,
    /// Prefixes of peers that no pool covers, which need routes of their own.
    pub routes: BTreeSet<IpNetwork>,
    pub pool_conflict: Option<String>,
    pub refused: BTreeMap<String, String>,
}

impl Admitted {
    /// The member's prefixes that need routes of their own.
    pub fn outside_pools(&self, member: &Member) -> impl Iterator<Item = IpNetwork> {
        outside(&self.network.settings.pools, member)
    }
}

fn outside(pools: &[Pool], member: &Member) -> impl Iterator<Item = IpNetwork> {
    member.prefixes().filter(|prefix| !pools.iter().any(|pool| covers(pool.prefix(), *prefix)))
}

pub fn expiry(member: &Member) -> Option<Absence> {
    member.expires_at.filter(|end| *end <= jiff::Timestamp::now()).map(Absence::Expired)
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
    taken: &mut Vec<ReservedPrefix>,
    options: &Options,
) -> Admitted {
    let mut reserved = topology.reserved(device);
    reserved.extend(taken.iter().cloned());
    let addresses = device.into_iter().flat_map(|device| topology.addresses_on(device));
    let held: Vec<Pool> = addresses.filter_map(|address| Pool::new(address.subnet).ok()).collect();
    let routes = device.into_iter().flat_map(|device| topology.routes_on(device));
    let held_routes: BTreeSet<IpNetwork> = routes.map(|route| route.destination).collect();

    let mut network = network.clone();
    // No one beyond the node could route an alias.
    let block = (!network.settings.shows_addresses()).then_some(options.alias_range);
    let placed: Result<Vec<_>, _> = network
        .settings
        .pools
        .iter()
        .map(|pool| place(*pool, &held, last_alias, block, &reserved))
        .collect();
    let (alias, pool_conflict) = match placed {
        Ok(aliases) => (aliases.into_iter().flatten().next(), None),
        Err(cause) => {
            let as_peers_know = |range: &Pool| {
                last_alias.filter(|alias| alias.range == *range).map_or(*range, |alias| alias.pool)
            };
            network.settings.pools = held.iter().map(as_peers_know).collect();
            if last_alias.is_some() {
                (network.settings.masquerade, network.settings.excluded) = (true, Vec::new());
            }
            (last_alias, Some(cause))
        }
    };
    let pools = &network.settings.pools;
    let on_node =
        |pool: &Pool| alias.filter(|alias| alias.pool == *pool).map_or(*pool, |alias| alias.range);
    let ranges: Vec<Pool> = pools.iter().map(on_node).collect();
    let landmark = |prefix, kind| ReservedPrefix {
        prefix,
        kind,
        description: format!("which Wireguard {} has on this node", network.id),
    };
    reserved.extend(alias.map(|alias| landmark(alias.range.prefix(), ReservedKind::Vital)));

    let (mut routes, mut refused) = (BTreeSet::new(), BTreeMap::new());
    let bounds = Bounds::from(&options.bounds);
    for (name, entry) in &mut network.peers {
        let Ok(member) = entry else { continue };
        let clash = |prefix: IpNetwork| {
            let barred = bounds
                .check_route(prefix, "a route or an address")
                .err()
                .map(|problem| problem.cause);
            barred.or_else(|| {
                (!held_routes.contains(&prefix)).then(|| peer_conflict(prefix, &reserved))?
            })
        };
        let cause = outside(pools, member).find_map(clash);
        match (expiry(member), cause) {
            (Some(expired), _) => *entry = Err(expired),
            (None, Some(cause)) => {
                refused.insert(name.clone(), cause.clone());
                *entry = Err(Absence::Refused(cause));
            }
            (None, None) => routes.extend(outside(pools, member)),
        }
    }

    let prefixes = ranges.iter().map(|range| range.prefix()).chain(routes.iter().copied());
    taken.extend(prefixes.map(|prefix| landmark(prefix, ReservedKind::Network)));
    Admitted { network, alias, ranges, routes, pool_conflict, refused }
}

/// Finds room for a pool on the node: where it is, or under an alias if only other networks are there.
fn place(
    pool: Pool,
    held: &[Pool],
    last_alias: Option<Alias>,
    block: Option<IpNetwork>,
    reserved: &[ReservedPrefix],
) -> Result<Option<Alias>, String> {
    let refusal = |cause| format!("{}: {cause}; choose another pool", pool.family().pool_field());
    if held.contains(&pool)
        || block.is_some()
            && last_alias.is_some_and(|alias| alias.pool == pool && held.contains(&alias.range))
    {
        return Ok(last_alias.filter(|alias| alias.pool == pool));
    }
    let (networks, others): (Vec<_>, Vec<_>) =
        reserved.iter().cloned().partition(|landmark| landmark.kind == ReservedKind::Network);
    if let Some(cause) = conflict(pool.prefix(), &others) {
        return Err(refusal(cause));
    }
    match conflict(pool.prefix(), &networks) {
        None => Ok(None),
        Some(cause) if pool.family() == Family::V6 => Err(refusal(cause)),
        Some(cause) => match block {
            Some(block) => {
                Alias::choose(pool, block, reserved).map(Some).ok_or_else(|| refusal(cause))
            }
            None => {
                Err(refusal(format!("{cause}, and only a masqueraded network can share a pool")))
            }
        },
    }
}
