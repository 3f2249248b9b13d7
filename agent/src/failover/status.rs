//! The failover's state, for `status`, `doctor` and the metrics. No field may be renamed or removed.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use wgnode_api::ObjectId;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FailoverStatus {
    /// Where this gateway listens for the others.
    pub address: Option<SocketAddr>,
    /// Why it exchanges no heartbeats.
    pub error: Option<String>,
    /// Whether it can announce addresses, and see packets of dead sessions.
    pub has_raw_sockets: bool,
    pub gateways: Vec<OtherGateway>,
    pub networks: Vec<NetworkFailover>,
    /// How often it has claimed a failed gateway's network.
    pub takeovers: u64,
    /// Heartbeats and state that it has dropped, by reason.
    pub dropped: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OtherGateway {
    pub node: String,
    pub address: Option<SocketAddr>,
    pub heartbeats: Heartbeats,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Heartbeats {
    Arriving,
    Stopped,
    /// None has arrived since either agent started.
    Never,
    /// The gateway sends none.
    Off,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkFailover {
    pub name: ObjectId,
    /// The gateway that holds the network's Lease.
    pub holder: Option<String>,
    /// The floating addresses that this node has.
    pub addresses: Vec<IpAddr>,
    /// On a standby, whether it has all of the holder's state.
    pub replicated: bool,
    /// On a standby, how many handshakes the present holder has told it of.
    #[serde(default)]
    pub handshakes: u64,
    /// Why replication fails, or the addresses cannot be held.
    pub error: Option<String>,
}
