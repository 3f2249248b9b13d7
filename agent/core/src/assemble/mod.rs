//! Assembles the state that one node should have, for the agent, `up` and `plan` alike.
//!
//! [`assemble`] first selects the networks that the [`Inputs`] ask this node to serve. It then
//! admits their pools and routes against the [`NodeFacts`], so that no tunnel captures traffic that
//! the node needs.

mod admission;
pub(crate) mod facts;
mod inputs;
mod known_policies;
mod last_good;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use wgnode_api::ObjectId;

pub use self::admission::Admitted;
pub use self::facts::{ClusterFacts, ClusterNode, DeviceFacts, NodeFacts};
pub use self::inputs::{Desired, GatewayNode, Inputs, NetworkInput, Placement, Role, peer_entry};
pub use self::last_good::LastGood;
use crate::desired::{Network, device_name};
use crate::guard::{ReservedKind, ReservedPrefix};

/// What to program on a node. The node keeps only the devices of [`Self::wanted`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assembly {
    /// The networks to program, in the order in which they were given their addresses.
    pub networks: Vec<Admitted>,
    /// Networks that the install settings forbid, each with the cause.
    pub out_of_bounds: BTreeMap<ObjectId, String>,
    /// Networks that are not tried again for now: see [`NodeFacts::failed`].
    pub skipped: BTreeSet<ObjectId>,
}

/// Decides what the node serves at the time `now`.
pub fn assemble(inputs: &Inputs, node: &NodeFacts, now: Timestamp) -> Assembly {
    let Desired { mut networks, reserved: mut claimed, .. } = inputs.desired();
    let mut assembly = Assembly::default();

    // The controller checks the bounds too, but anyone who may write a status can bypass it.
    networks.retain(|Network { id, settings, .. }| {
        let allowed = node.bounds.check_namespace(&id.namespace);
        if let Err(problem) = allowed.and(node.bounds.check_pools(&settings.pools)) {
            assembly.out_of_bounds.insert(id.clone(), problem.to_string());
        }
        !assembly.out_of_bounds.contains_key(id)
    });
    let kept: BTreeSet<String> = networks.iter().map(|network| device_name(&network.id)).collect();

    // Networks that have a device go first, so that a new network cannot take their addresses.
    networks.sort_by_cached_key(|network| !node.devices.contains_key(&device_name(&network.id)));
    for network in networks {
        if node.failed.get(&network.id) == Some(&network.settings) {
            assembly.skipped.insert(network.id);
            continue;
        }
        let device = device_name(&network.id);
        let reserved = reserved_outside(&device, node, &kept).chain(&claimed).cloned().collect();
        let admitted = admission::admit(network, node.devices.get(&device), reserved, node, now);
        claimed.extend(admitted.reserved());
        assembly.networks.push(admitted);
    }
    assembly
}

/// What the node has on links other than `device`. Devices of wgnode's that are not in `kept` are
/// about to be deleted, so their addresses count as free.
fn reserved_outside<'a>(
    device: &'a str,
    node: &'a NodeFacts,
    kept: &'a BTreeSet<String>,
) -> impl Iterator<Item = &'a ReservedPrefix> {
    let others = (node.devices.iter())
        .filter(move |(name, other)| *name != device && (kept.contains(*name) || !other.is_ours));
    node.reserved.iter().chain(others.flat_map(|(_, other)| &other.reserved))
}

impl Assembly {
    /// The networks whose devices the node keeps or creates.
    pub fn wanted(&self) -> BTreeSet<&ObjectId> {
        let admitted = self.networks.iter().map(|admitted| &admitted.network.id);
        admitted.chain(&self.skipped).collect()
    }

    /// The devices that a node has once this is programmed. `plan` uses them for a gateway whose
    /// real devices it cannot read.
    pub fn devices(&self) -> BTreeMap<String, DeviceFacts> {
        let served = self.networks.iter().filter(|admitted| !admitted.ranges.is_empty());
        let device = |admitted: &Admitted| DeviceFacts {
            is_ours: true,
            ranges: admitted.ranges.clone(),
            routes: admitted.routes.clone(),
            alias: admitted.alias,
            reserved: admitted.reserved().filter(|own| own.kind == ReservedKind::Network).collect(),
        };
        served.map(|admitted| (device_name(&admitted.network.id), device(admitted))).collect()
    }
}
