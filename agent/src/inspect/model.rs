//! The answers of the control socket. The commands print them as they are with `-o json`, so no
//! field may be renamed or removed.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnetwork::IpNetwork;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use wgnode_api::ObjectId;

use crate::failover::status::FailoverStatus;
use crate::history::Record;
use crate::node::{Implementation, Role};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GatewayStatus {
    pub node: String,
    pub version: String,
    pub kernel: String,
    /// False until the resources have been listed for the first time. Until then the kernel keeps
    /// serving what the previous process programmed.
    pub listed: bool,
    pub networks: Vec<NetworkStatus>,
    pub programs: Vec<ProgramStatus>,
    pub nat: Vec<TableUse>,
    pub packets: Packets,
    /// Dropped packets on the whole node, by reason.
    pub drops: BTreeMap<String, u64>,
    /// `None` without a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failover: Option<FailoverStatus>,
    #[serde(default)]
    pub history: HistoryGaps,
}

/// What the history has lost since the process started.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HistoryGaps {
    pub dropped_records: u64,
    pub unlogged_packets: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GatewayHistory {
    pub gateway: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub records: Vec<Record>,
    /// Whether older records were left out for the limit.
    pub is_cut: bool,
    /// The oldest record that is kept, if older ones have been removed.
    pub events_since: Option<Timestamp>,
    pub flows_since: Option<Timestamp>,
    #[serde(flatten)]
    pub gaps: HistoryGaps,
}

/// A peer that may reach a destination.
#[derive(Serialize, Deserialize)]
pub struct Permitted {
    pub peer: ObjectId,
    pub network: ObjectId,
    pub owner: Option<String>,
    pub address: IpAddr,
    pub rule: String,
    /// The `WireguardPolicy` that has the rule.
    pub policy: Option<String>,
    /// The host name by which the rule accepts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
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
    /// The range under which the node routes the IPv4 pool, if another network has the same pool.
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Box<str>>,
    pub state: PeerState,
    /// Why the peer is expired or refused.
    pub message: Option<String>,
    pub public_key: Option<String>,
    #[serde(rename = "allowedIPs")]
    pub allowed_ips: Vec<IpNetwork>,
    pub endpoint: Option<SocketAddr>,
    pub last_handshake: Option<Timestamp>,
    /// From the gateway's side: received from the peer, and sent to it.
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// The two rates are filled in by `status --watch`, never by the gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub received_bits_per_second: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_bits_per_second: Option<u64>,
    /// The peer's dropped packets, by reason.
    pub drops: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PeerState {
    /// The peer completed a handshake within the last three minutes.
    Connected,
    /// The peer is on the device, without a session.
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

/// How full the NAT table of one address family is.
#[derive(Serialize, Deserialize)]
pub struct TableUse {
    pub family: String,
    pub flows: u32,
    pub capacity: u32,
}

/// Peers' packets in both directions, by the path that they took.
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
    /// The source address and port after NAT.
    pub translated: SocketAddr,
    pub state: FlowState,
    pub idle_seconds: u64,
    /// Whether the flow is offloaded to the direct path just now.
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
    /// This field and those below describe the last dropped packet.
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
    /// Why the packet would not arrive: a reason of `drops`, or one that only `trace` knows, such as
    /// `no_route`.
    pub reason: Option<String>,
    /// The policy rule that accepts or rejects the packet.
    pub rule: Option<String>,
    /// The `WireguardPolicy` that has that rule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// The host name by which the rule accepts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The device by which the packet would leave.
    pub device: Option<String>,
    /// The source address that the destination would see.
    pub source: Option<IpAddr>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Forwarded,
    /// Dropped by the policy, which sends the client an ICMP error.
    Rejected,
    Dropped,
}

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub stage: String,
    pub detail: String,
}

/// The result of one check of `doctor`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub subject: String,
    pub check: String,
    pub cause: String,
    /// `None` if the check passed.
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Broken,
}
