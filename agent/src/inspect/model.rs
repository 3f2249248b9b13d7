//! The answers, which are also the commands' JSON output.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnetwork::IpNetwork;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use wgnode_api::ObjectId;

use crate::node::{Implementation, Role};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GatewayStatus {
    pub node: String,
    pub version: String,
    pub kernel: String,
    /// False until the resources have been listed. The kernel then serves what it had.
    pub listed: bool,
    pub networks: Vec<NetworkStatus>,
    pub programs: Vec<ProgramStatus>,
    pub nat: Vec<TableUse>,
    pub packets: Packets,
    /// By reason.
    pub drops: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkStatus {
    pub name: ObjectId,
    pub role: Role,
    pub device: String,
    pub implementation: Option<Implementation>,
    pub listen_port: u16,
    pub pools: Vec<IpNetwork>,
    /// The range under which the node knows the IPv4 pool, if that is shared.
    pub alias: Option<IpNetwork>,
    pub error: Option<String>,
    pub warning: Option<String>,
    /// How the kernel differs from the resources.
    pub drift: Vec<String>,
    pub peers: Vec<PeerStatus>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PeerStatus {
    pub name: String,
    pub state: PeerState,
    /// Why it is not served.
    pub message: Option<String>,
    pub public_key: Option<String>,
    #[serde(rename = "allowedIPs")]
    pub allowed_ips: Vec<IpNetwork>,
    pub endpoint: Option<SocketAddr>,
    pub last_handshake: Option<Timestamp>,
    /// As the gateway counts them.
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// With `--watch`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub received_bits_per_second: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_bits_per_second: Option<u64>,
    pub drops: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PeerState {
    /// It has a session.
    Connected,
    Idle,
    Disabled,
    Expired,
    Refused,
}

#[derive(Serialize, Deserialize)]
pub struct ProgramStatus {
    pub device: String,
    pub program: String,
    pub state: String,
}

#[derive(Serialize, Deserialize)]
pub struct TableUse {
    pub family: String,
    pub flows: u32,
    pub capacity: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Packets {
    pub direct: u64,
    pub kernel: u64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub peer: ObjectId,
    pub protocol: String,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The source as it leaves the node.
    pub translated: SocketAddr,
    pub state: FlowState,
    pub idle_seconds: u64,
    pub direct: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FlowState {
    Unanswered,
    Open,
    Closed,
}

/// The drops of one peer for one reason.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Drops {
    pub node: String,
    pub peer: Option<ObjectId>,
    pub reason: String,
    pub meaning: String,
    pub count: u64,
    /// The last of them.
    pub seconds_ago: u64,
    pub protocol: String,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trace {
    pub node: String,
    pub peer: ObjectId,
    pub protocol: String,
    pub destination: SocketAddr,
    pub verdict: Verdict,
    /// As `drops` would name it.
    pub reason: Option<String>,
    pub rule: Option<String>,
    pub device: Option<String>,
    /// As the destination sees it.
    pub source: Option<IpAddr>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Forwarded,
    /// Dropped, and the client is told.
    Rejected,
    Dropped,
}

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub stage: String,
    pub detail: String,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub subject: String,
    pub check: String,
    pub cause: String,
    /// `None` where all is well.
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Broken,
}
