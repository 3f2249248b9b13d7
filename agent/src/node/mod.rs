//! Makes this node match what is desired: WireGuard devices, their addresses and routes, and eBPF.
//!
//! The kernel is the state. Whatever is there is adopted, only differences are written, and all of
//! it stays when the process ends.

pub mod bpffs;
pub mod datapath;
mod devices;
mod down;
mod drift;
mod facts;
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

use std::collections::BTreeMap;

use wgnode_api::ObjectId;
pub use wgnode_core::assemble::{Admitted, Desired, Role};

pub use self::down::down;
pub use self::facts::node_facts;
pub use self::gateway::{Gateway, NodeSnapshot, PeerChanges, SnapshotHandle};
pub use self::links::{OVERHEAD, uplink_mtu};
pub use self::options::{BoundsOptions, Options};
pub use self::privileges::require_privileges;
pub use self::topology::main_address;
pub use self::wireguard::Implementation;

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
