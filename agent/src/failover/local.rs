//! What the agent's loop and the failover tell each other.

use std::collections::BTreeMap;
use std::net::IpAddr;

use wgnode_api::ObjectId;

use crate::kube::report::Contact;
use crate::node::ServedDevice;
use crate::node::floating::Placed;
use crate::node::wireguard::DeviceHandle;

/// This node, as of the agent's last pass.
#[derive(Clone, Default)]
pub struct Local {
    /// False until the first pass. `networks` then has only what an earlier agent has left.
    pub is_programmed: bool,
    /// Where other gateways can reach it.
    pub address: Option<IpAddr>,
    pub is_cordoned: bool,
    /// Whether it is about to stop being a gateway.
    pub is_leaving: bool,
    pub networks: BTreeMap<ObjectId, LocalNetwork>,
}

#[derive(Clone, Default)]
pub struct LocalNetwork {
    pub placed: Vec<Placed>,
    pub device: Option<(ServedDevice, DeviceHandle)>,
    /// Whether the node could be the network's gateway, floating addresses included.
    pub is_fit: bool,
    /// Whether clients may still have sessions here.
    pub has_clients: bool,
}

#[derive(Clone, Default, PartialEq)]
pub struct Outcome {
    pub contact: Option<Contact>,
    /// For a network that is missing here, `status.gateway` decides.
    pub networks: BTreeMap<ObjectId, Standing>,
    /// Whether the node is leaving, and has handed over all that a standby can take.
    pub has_left: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Holder {
        has_addresses: bool,
    },
    /// This other gateway has the network, and the sessions here must end without waiting for the status.
    Replaced(String),
}
