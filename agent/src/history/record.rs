//! A record of the history. Its JSON is stored and printed, so no field may be renamed or removed.

use std::net::{IpAddr, SocketAddr};

use ipnetwork::IpNetwork;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use wgnode_api::ObjectId;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    #[default]
    Granted,
    Revoked,
    KeyChanged,
    Changed,
    Connected,
    Roamed,
    Disconnected,
    Flow,
    Rejected,
}

impl Event {
    /// Whether every gateway of the network records it.
    pub fn is_about_access(self) -> bool {
        matches!(self, Self::Granted | Self::Revoked | Self::KeyChanged)
    }

    pub fn is_about_a_flow(self) -> bool {
        matches!(self, Self::Flow | Self::Rejected)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub time: Timestamp,
    pub event: Event,
    /// These two are `None` only for a flow whose peer was removed while no agent ran.
    pub network: Option<ObjectId>,
    pub peer: Option<String>,
    pub owner: Option<String>,
    pub address: Option<IpAddr>,
    /// Where the client is, while it is connected.
    pub endpoint: Option<SocketAddr>,
    pub gateway: String,
    /// The field manager that has made the change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    /// When the access, the session or the flow began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// If set, the peer itself stays, and only this policy has begun or ceased to select it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// The peer's other addresses and its routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prefixes: Vec<IpNetwork>,
    /// The policies that select the peer and have an `Accept`, and those that have a `Reject`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accepting_policies: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rejecting_policies: Vec<String>,
    /// A hash of the three keys in the peer's config, as in its status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_digest: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protocol: Option<String>,
    /// A flow's opener, and what it addressed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<SocketAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub destination: Option<SocketAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ObjectId>,
    /// The name, from one of the peer's rules, that has led to the destination.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The source that the destination saw, if it is not the peer's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub translated: Option<SocketAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_from_peer: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_to_peer: Option<u64>,
    /// The flow goes on, and a later record will have all of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub open: bool,
}

impl Record {
    /// Whether the address is the peer's, or behind it.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.address == Some(address) || self.prefixes.iter().any(|prefix| prefix.contains(address))
    }

    pub fn append_to(&self, lines: &mut Vec<u8>) {
        if serde_json::to_writer(&mut *lines, self).is_ok() {
            lines.push(b'\n');
        }
    }
}

/// No source of the history is more precise.
pub fn in_milliseconds(time: Timestamp) -> Timestamp {
    Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time)
}
