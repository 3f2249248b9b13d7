//! Decides which pools and peers of one network a node can serve without capturing its own traffic.
//!
//! A pool or a route that the device already has is never refused for an overlap: a route that
//! someone adds to the node later must not end running tunnels.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use jiff::Timestamp;

use super::facts::{DeviceFacts, NodeFacts};
use crate::alias::Alias;
use crate::desired::{Absence, Member, Network};
use crate::floating::conflict_on_node;
use crate::guard::{ReservedKind, ReservedPrefix, conflict, peer_conflict};
use crate::pool::{Family, Pool, covers};

/// A network, reduced to what one node can serve.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admitted {
    /// Peers that conflict or have expired are an [`Absence`] here. After a pool conflict the pools
    /// are those that the device already has, and so none for a new network.
    pub network: Network,
    pub alias: Option<Alias>,
    /// The pools as the node routes them: the alias range stands in for an aliased pool.
    pub ranges: Vec<Pool>,
    /// The peers' prefixes outside the pools. Each needs a route to the device.
    pub routes: BTreeSet<IpNetwork>,
    /// Why the node cannot serve the pools in the network's record.
    pub pool_conflict: Option<String>,
    /// Why the node cannot hold the floating addresses. The network's settings then have none.
    pub floating_conflict: Option<String>,
    /// The peers that this node cannot serve, by name, each with the cause.
    pub refused: BTreeMap<String, String>,
}

impl Admitted {
    /// The member's prefixes that need routes of their own.
    pub fn outside_pools(&self, member: &Member) -> impl Iterator<Item = IpNetwork> {
        outside(&self.network.settings.pools, member)
    }

    /// Translates an address of the pools to the one that the node routes.
    pub fn on_node(&self, address: IpAddr) -> IpAddr {
        self.alias.map_or(address, |alias| alias.on_node(address))
    }

    /// The gateway's address in each of the ranges, with that range's prefix length.
    pub fn device_addresses(&self) -> impl Iterator<Item = IpNetwork> {
        self.ranges.iter().filter_map(|range| {
            let mut own = self.network.settings.gateways().map(|address| self.on_node(address));
            let address = own.find(|address| range.contains(*address));
            IpNetwork::new(address.unwrap_or(range.gateway()), range.prefix().prefix()).ok()
        })
    }

    /// The prefixes that this network occupies on the node, which later networks must avoid.
    pub(super) fn reserved(&self) -> impl Iterator<Item = ReservedPrefix> {
        let ranges = self.ranges.iter().map(|range| range.prefix());
        let floating = self.network.settings.floating.iter();
        (ranges.chain(self.routes.iter().copied()))
            .map(|prefix| occupied_by(&self.network, prefix, ReservedKind::Network))
            .chain(
                floating
                    .map(|(_, one)| occupied_by(&self.network, one.into(), ReservedKind::Vital)),
            )
    }
}

/// `device` is the network's own device, if it has one. `reserved` is everything else in use.
pub(super) fn admit(
    mut network: Network,
    device: Option<&DeviceFacts>,
    mut reserved: Vec<ReservedPrefix>,
    node: &NodeFacts,
    now: Timestamp,
) -> Admitted {
    let no_device = DeviceFacts::default();
    let device = device.unwrap_or(&no_device);
    let (alias, pool_conflict) = match place_pools(&network, device, &reserved, node) {
        Ok(alias) => (alias, None),
        Err(cause) => {
            keep_current_pools(&mut network, device);
            (device.alias, Some(cause))
        }
    };
    reserved.extend(
        alias.map(|alias| occupied_by(&network, alias.range.prefix(), ReservedKind::Vital)),
    );

    let floating = &mut network.settings.floating;
    let floating_conflict = (node.bounds.check_floating(floating))
        .and_then(|()| floating.check(|address| conflict_on_node(address, &reserved)))
        .inspect_err(|_| *floating = Default::default())
        .err()
        .map(|problem| problem.to_string());

    let pools = &network.settings.pools;
    let refusal = |prefix: IpNetwork| match node.bounds.check_route(prefix, "spec.routes") {
        Err(problem) => Some(problem.cause),
        Ok(()) if device.routes.contains(&prefix) => None,
        Ok(()) => peer_conflict(prefix, &reserved),
    };
    let (mut routes, mut refused) = (BTreeSet::new(), BTreeMap::new());
    for (name, entry) in &mut network.peers {
        let Ok(member) = entry else { continue };
        let cause = outside(pools, member).find_map(refusal);
        match (member.expiry(now), cause) {
            (Some(expired), _) => *entry = Err(expired),
            (None, Some(cause)) => {
                refused.insert(name.clone(), cause.clone());
                *entry = Err(Absence::Refused(cause));
            }
            (None, None) => routes.extend(outside(pools, member)),
        }
    }

    let on_node =
        |pool: &Pool| alias.filter(|alias| alias.pool == *pool).map_or(*pool, |alias| alias.range);
    let ranges = pools.iter().map(on_node).collect();
    Admitted { network, alias, ranges, routes, pool_conflict, floating_conflict, refused }
}

/// Returns the alias that the IPv4 pool needs, if any, or why one of the pools cannot be served.
fn place_pools(
    network: &Network,
    device: &DeviceFacts,
    reserved: &[ReservedPrefix],
    node: &NodeFacts,
) -> Result<Option<Alias>, String> {
    // Other hosts have no route to an alias, so only a fully masqueraded network can have one.
    let alias_range = (!network.settings.shows_addresses()).then_some(node.alias_range);
    network.settings.pools.iter().try_fold(None, |alias: Option<Alias>, pool| {
        Ok(alias.or(place_pool(*pool, device, alias_range, reserved)?))
    })
}

/// A pool keeps its own addresses if they are free, and gets an alias if only other networks have them.
fn place_pool(
    pool: Pool,
    device: &DeviceFacts,
    alias_range: Option<IpNetwork>,
    reserved: &[ReservedPrefix],
) -> Result<Option<Alias>, String> {
    let current_alias = device.alias.filter(|alias| alias.pool == pool);
    let keeps_alias = alias_range.is_some()
        && current_alias.is_some_and(|alias| device.ranges.contains(&alias.range));
    if keeps_alias || device.ranges.contains(&pool) {
        return Ok(current_alias);
    }

    let refusal = |cause| format!("{}: {cause}; choose another pool", pool.family().pool_field());
    let (networks, others): (Vec<_>, Vec<_>) =
        reserved.iter().cloned().partition(|other| other.kind == ReservedKind::Network);
    if let Some(cause) = conflict(pool.prefix(), &others) {
        return Err(refusal(cause));
    }
    match (conflict(pool.prefix(), &networks), alias_range) {
        (None, _) => Ok(None),
        (Some(cause), _) if pool.family() == Family::V6 => Err(refusal(cause)),
        (Some(cause), Some(block)) => {
            Alias::choose(pool, block, reserved).map(Some).ok_or_else(|| refusal(cause))
        }
        (Some(cause), None) => {
            Err(refusal(format!("{cause}, and only a masqueraded network can share a pool")))
        }
    }
}

/// After a pool conflict, the network goes on with the pools that its device has.
fn keep_current_pools(network: &mut Network, device: &DeviceFacts) {
    let in_tunnel = |range: &Pool| {
        device.alias.filter(|alias| alias.range == *range).map_or(*range, |alias| alias.pool)
    };
    network.settings.pools = device.ranges.iter().map(in_tunnel).collect();
    // Alias addresses must never leave the node, even if the refused edit turned masquerading off.
    if device.alias.is_some() {
        (network.settings.masquerade, network.settings.excluded) = (true, Vec::new());
        network.settings.cluster_routes = false;
    }
}

fn outside(pools: &[Pool], member: &Member) -> impl Iterator<Item = IpNetwork> {
    member.prefixes().filter(|prefix| !pools.iter().any(|pool| covers(pool.prefix(), *prefix)))
}

fn occupied_by(network: &Network, prefix: IpNetwork, kind: ReservedKind) -> ReservedPrefix {
    let description = format!("which Wireguard {} has on this node", network.id);
    ReservedPrefix { prefix, kind, description }
}
