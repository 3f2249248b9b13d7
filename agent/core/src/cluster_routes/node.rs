//! Decides what one node does with the published prefixes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use wgnode_api::{ObjectId, Wireguard};

use super::publish::{MOST_PREFIXES, outside, parse};
use crate::assemble::facts::ClusterNode;
use crate::guard::{ReservedPrefix, conflict};
use crate::pool::{Family, overlaps};

/// What a node knows of the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterRoutes {
    /// This node's name.
    pub node: String,
    pub nodes: BTreeMap<String, ClusterNode>,
    pub networks: Vec<RoutedNetwork>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoutedNetwork {
    pub id: ObjectId,
    pub prefixes: Vec<IpNetwork>,
    /// The name of the active gateway's node. It is empty while there is none.
    pub gateway: String,
}

/// A network's WireGuard device on this node.
#[derive(Clone, Debug)]
pub struct LocalTunnel {
    pub network: ObjectId,
    pub device: u32,
    /// What the node routes to it.
    pub prefixes: Vec<IpNetwork>,
}

/// What a prefix is to this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// This node is its gateway, and takes other nodes' packets for it.
    Served,
    /// It is routed to the gateway at this address. Without one, its packets are dropped.
    Remote(Option<IpAddr>),
    /// It leads into one of this node's tunnels, and is not for other nodes.
    Tunnel,
    /// An address of the node that is reached at this one.
    Node(IpAddr),
    /// That node's pods.
    Pods(IpAddr),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RoutePlan {
    /// Empty if no network has a prefix here.
    pub targets: BTreeMap<IpNetwork, Target>,
    /// For each network, why the first prefix that this node cannot route was left out.
    pub refused: BTreeMap<ObjectId, String>,
}

impl RoutedNetwork {
    /// `None` for a network without such prefixes. Turning the field off needs no controller.
    pub fn of(wireguard: &Wireguard, gateway: &str) -> Option<Self> {
        let is_wanted = (wireguard.spec.cluster_routes || wireguard.fault.is_some())
            && wireguard.metadata.deletion_timestamp.is_none();
        let prefixes: Vec<_> =
            parse(&wireguard.status.cluster_routes).take(MOST_PREFIXES).collect();
        (is_wanted && !prefixes.is_empty()).then(|| Self {
            id: wireguard.id(),
            prefixes,
            gateway: gateway.to_owned(),
        })
    }
}

impl ClusterRoutes {
    /// The checks repeat the controller's, since anyone who may write a status can bypass it.
    /// `reserved` is what the node and the cluster use, without the `tunnels`.
    pub fn plan(
        &self,
        ranges: &[IpNetwork],
        reserved: &[ReservedPrefix],
        tunnels: &[LocalTunnel],
    ) -> RoutePlan {
        let mut plan = RoutePlan::default();
        for RoutedNetwork { id, prefixes, gateway } in &self.networks {
            let remote = self.nodes.get(gateway).and_then(|node| self.address_of(node));
            let (own, others): (Vec<_>, Vec<_>) =
                tunnels.iter().partition(|one| one.network == *id);
            for &prefix in prefixes {
                let other = others
                    .iter()
                    .find(|tunnel| tunnel.prefixes.iter().any(|other| overlaps(*other, prefix)))
                    .map(|tunnel| format!("{prefix} overlaps Wireguard {} here", tunnel.network));
                let cause =
                    outside(prefix, ranges).or_else(|| conflict(prefix, reserved)).or(other);
                if let Some(cause) = cause {
                    plan.refused.entry(id.clone()).or_insert(cause);
                } else if *gateway != self.node {
                    plan.targets.entry(prefix).or_insert(Target::Remote(remote));
                } else if own.iter().any(|tunnel| tunnel.prefixes.contains(&prefix)) {
                    plan.targets.insert(prefix, Target::Served);
                }
            }
        }
        if plan.targets.is_empty() {
            return plan;
        }
        let local = tunnels.iter().flat_map(|tunnel| &tunnel.prefixes);
        for (prefix, target) in local.map(|prefix| (*prefix, Target::Tunnel)).chain(self.others()) {
            plan.targets.entry(prefix).or_insert(target);
        }
        plan
    }

    pub fn own(&self) -> Option<&ClusterNode> {
        self.nodes.get(&self.node)
    }

    fn others(&self) -> impl Iterator<Item = (IpNetwork, Target)> {
        let others = self.nodes.iter().filter(|(name, _)| **name != self.node);
        others.filter_map(|(_, node)| Some((node, self.address_of(node)?))).flat_map(
            |(node, at)| {
                let addresses =
                    node.addresses.iter().map(move |one| ((*one).into(), Target::Node(at)));
                addresses.chain(node.pod_ranges.iter().map(move |range| (*range, Target::Pods(at))))
            },
        )
    }

    /// The first of the node's addresses whose family this node has too.
    fn address_of(&self, node: &ClusterNode) -> Option<IpAddr> {
        let own = &self.own()?.addresses;
        let is_shared = |one: &IpAddr| own.iter().any(|own| Family::of(*own) == Family::of(*one));
        node.addresses.iter().copied().find(is_shared)
    }
}
