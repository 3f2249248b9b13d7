//! Makes this node match what is desired: WireGuard devices, their addresses and routes, and eBPF.
//!
//! The kernel is the state. Whatever is there is adopted, only differences are written, and all of
//! it stays when the process ends.

mod admission;
mod alarm;
mod datapath;
mod devices;
mod down;
mod forwarding;
mod gateway;
mod links;
mod privileges;
mod topology;
mod uplinks;
mod wireguard;

use std::collections::{BTreeMap, BTreeSet};

use wgnode_api::ObjectId;
use wgnode_core::desired::Network;
use wgnode_core::guard::Landmark;

pub use self::datapath::mount_bpffs;
pub use self::down::down;
pub use self::forwarding::enable as enable_forwarding;
pub use self::gateway::Gateway;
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
    pub landmarks: Vec<Landmark>,
}

pub type Report = BTreeMap<ObjectId, NetworkReport>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetworkReport {
    /// `None` if the network is not being served.
    pub implementation: Option<Implementation>,
    /// Why it is not served, or why its latest settings are not.
    pub error: Option<String>,
    /// How many peers are on the device.
    pub peers: usize,
    /// The peers that this node cannot serve, by name, and why.
    pub refused: BTreeMap<String, String>,
}
