//! The addresses that a node and its cluster already use, as plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use wgnode_api::ObjectId;

use crate::alias::{self, Alias};
use crate::bounds::Bounds;
use crate::guard::{ReservedKind, ReservedPrefix};
use crate::pool::Pool;
use crate::settings::NetworkSettings;

/// One reading of a node's addresses and routes, with its install settings. A running instance
/// sends it to `plan` as JSON, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeFacts {
    /// The addresses, routes and routers of every link that is not in `devices`.
    pub reserved: Vec<ReservedPrefix>,
    /// The links that are, or are named like, a network's WireGuard device, by link name.
    pub devices: BTreeMap<String, DeviceFacts>,
    pub bounds: Bounds,
    /// The IPv4 block from which aliases are taken.
    pub alias_range: IpNetwork,
    /// Networks whose new device could not be set up with these settings. While the settings stay
    /// the same the network is skipped, and its pools are free for others.
    #[serde(skip)]
    pub failed: BTreeMap<ObjectId, NetworkSettings>,
}

/// A node with no address, no route and the default install settings.
impl Default for NodeFacts {
    fn default() -> Self {
        Self {
            reserved: Vec::new(),
            devices: BTreeMap::new(),
            bounds: Bounds::default(),
            alias_range: alias::DEFAULT_BLOCK.parse().expect("the constant is a valid prefix"),
            failed: BTreeMap::new(),
        }
    }
}

/// What a network's WireGuard device has now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceFacts {
    /// Whether wgnode has marked the link as its own, and so deletes it when no network wants it.
    pub is_ours: bool,
    /// The subnets of the device's addresses.
    pub ranges: Vec<Pool>,
    /// The destinations of the routes through the device.
    pub routes: BTreeSet<IpNetwork>,
    /// The alias that the eBPF maps hold for the device.
    pub alias: Option<Alias>,
    /// The device's addresses and routes, which other networks must avoid.
    pub reserved: Vec<ReservedPrefix>,
}

/// The cluster's own addresses. A gateway may reach any of them by its default route, so its
/// routing table does not show that they are in use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterFacts {
    pub service_ranges: Vec<IpNetwork>,
    pub api_servers: Vec<IpAddr>,
    pub nodes: Vec<ClusterNode>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterNode {
    pub addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNetwork>,
}

impl ClusterFacts {
    pub fn node_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.nodes.iter().flat_map(|node| &node.addresses).copied()
    }

    pub fn reserved(&self) -> Vec<ReservedPrefix> {
        let services = self.service_ranges.iter().map(|range| (*range, "the Service range"));
        let api_servers = (self.api_servers.iter())
            .map(|address| (IpNetwork::from(*address), "the API server's address"));
        let nodes = self.nodes.iter().flat_map(|node| {
            let addresses = (node.addresses.iter())
                .map(|address| (IpNetwork::from(*address), "a node's address"));
            addresses.chain(node.pod_ranges.iter().map(|range| (*range, "a node's pod range")))
        });
        let vital = |(prefix, description): (IpNetwork, &str)| ReservedPrefix {
            prefix,
            kind: ReservedKind::Vital,
            description: description.to_owned(),
        };
        services.chain(api_servers).chain(nodes).map(vital).collect()
    }
}
