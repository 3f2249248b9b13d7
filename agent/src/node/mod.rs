//! Makes this node match what is desired: WireGuard devices, their addresses and routes, and eBPF.
//!
//! The kernel is the state. Whatever is there is adopted, only differences are written, and all of
//! it stays when the process ends.

mod admission;
pub mod bpffs;
pub mod datapath;
mod devices;
mod down;
mod drift;
pub mod firewall;
pub mod forwarding;
mod gateway;
mod links;
mod nfnetlink;
mod options;
mod privileges;
pub mod topology;
pub mod uplinks;
pub mod wireguard;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use wgnode_api::ObjectId;
use wgnode_core::desired::Network;
use wgnode_core::guard::ReservedPrefix;

pub use self::admission::Admitted;
pub use self::down::down;
pub use self::gateway::{Gateway, NodeSnapshot, PeerChanges, SnapshotHandle};
pub use self::links::{OVERHEAD, uplink_mtu};
pub use self::options::{BoundsOptions, Options};
pub use self::privileges::require_privileges;
pub use self::topology::main_address;
pub use self::wireguard::Implementation;

#[derive(Clone, Debug, Default)]
pub struct Desired {
    /// Of two new networks that cannot share the node, the first is served.
    pub networks: Vec<Network>,
    /// Networks that exist but cannot be described now. Their devices stay as they are.
    pub untouched: BTreeSet<ObjectId>,
    /// What no pool may capture, besides what the node's own routes show.
    pub reserved: Vec<ReservedPrefix>,
    /// The addresses of the cluster's nodes, where the install settings close them.
    pub nodes: Vec<IpAddr>,
    /// Which gateway the clients of each network are sent to. Without an entry, it is this one.
    pub roles: BTreeMap<ObjectId, Role>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    Active,
    Standby,
    /// Every gateway has some of them.
    Shared,
}

/// A network on its device.
#[derive(Clone)]
pub struct BoundNetwork {
    pub admitted: Admitted,
    pub device: u32,
    pub mtu: u32,
}

pub type Report = BTreeMap<ObjectId, NetworkReport>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetworkReport {
    /// `None` if the network is not being served.
    pub implementation: Option<Implementation>,
    /// Why it is not served, or why its latest settings are not.
    pub error: Option<String>,
    /// What on this node keeps its packets from getting through.
    pub warning: Option<String>,
    /// How many peers are on the device.
    pub peers: usize,
    /// The peers that this node cannot serve, by name, and why.
    pub refused: BTreeMap<String, String>,
}
