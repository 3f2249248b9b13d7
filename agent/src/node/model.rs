//! The results of programming the node: each network's device, and a report on each network.

use std::collections::BTreeMap;

use ipnetwork::IpNetwork;
use wgnode_api::ObjectId;
use wgnode_core::alias::Alias;
use wgnode_core::assemble::Admitted;
use wgnode_core::floating::FloatingAddresses;

use super::dial::DialState;
use super::floating::Placed;
use super::wireguard::Implementation;

/// In the state folder: the gateway's [`wgnode_core::assemble::LastGood`].
pub const LAST_GOOD_FILE: &str = "last-good.json";

/// An admitted network and the WireGuard device that serves it.
#[derive(Clone)]
pub struct BoundNetwork {
    pub admitted: Admitted,
    /// The device's index.
    pub device: u32,
    pub mtu: u32,
}

impl BoundNetwork {
    /// The prefixes that the node should route to the network's device.
    pub fn routed_prefixes(&self) -> impl Iterator<Item = IpNetwork> + Clone {
        let pools = self.admitted.ranges.iter().map(|range| range.prefix());
        pools.chain(self.admitted.routes.iter().copied())
    }
}

/// What a failover needs to know of a network that the node serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServedDevice {
    pub index: u32,
    pub listen_port: u16,
    pub alias: Option<Alias>,
    pub floating: FloatingAddresses,
    pub placed: Vec<Placed>,
}

/// How a network's sites and names fared in the last full pass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SiteReport {
    /// Why DNS is not answered, or not passed on to one of the servers.
    pub dns: Option<String>,
    /// Why some of its cluster routes are missing on this node.
    pub cluster_routes: Option<String>,
    /// The peers that have an endpoint, by name.
    pub dials: BTreeMap<String, DialState>,
}

pub type Report = BTreeMap<ObjectId, NetworkReport>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetworkReport {
    /// `None` if the network is not being served.
    pub implementation: Option<Implementation>,
    /// Why the network is not served, or why its latest settings are not applied.
    pub error: Option<String>,
    /// Something on this node, such as a firewall, that keeps the network's packets from getting
    /// through.
    pub warning: Option<String>,
    /// Whether that is about DNS, cluster routes or dialling, so that peers' other traffic flows.
    pub warns_of_sites: bool,
    /// Whether the node can hold the network's floating addresses. `None` if it has none.
    pub can_float: Option<bool>,
    /// How many peers are on the device.
    pub peers: usize,
    /// The peers that this node cannot serve, by name, and why.
    pub refused: BTreeMap<String, String>,
}
