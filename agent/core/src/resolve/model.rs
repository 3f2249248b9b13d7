//! The input and the result of resolving.

use std::collections::BTreeSet;
use std::sync::Arc;

use wgnode_api::{NetworkRecord, PeerRecord, Problem, Wireguard, WireguardPeer};

use crate::bounds::Bounds;
use crate::fields::Host;
use crate::floating::TakenAddresses;
use crate::keys::{GatewayKeys, KeySecret};
use crate::policy::{Policies, Services};

/// Our field manager, and the value of every `managed-by` label.
pub const MANAGER: &str = "wgnode";
/// The field manager of wireguard-operator, which is the name of its binary.
pub const OLD_MANAGER: &str = "manager";

/// Defaults and limits that come from the cluster or the machine, not from the spec.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    pub endpoint_host: Option<Host>,
    /// The port that clients reach. With `None`, they connect to the listen port.
    pub endpoint_port: Option<u16>,
    /// The WebSocket port that clients connect to, if it differs from wstunnel's listen port.
    pub tunnel_port: Option<u16>,
    /// The cluster's DNS server.
    pub cluster_dns: Option<std::net::IpAddr>,
    /// The listen ports of the other networks.
    pub ports_taken: BTreeSet<u16>,
    /// The addresses of nodes and of other networks, which cannot be floating addresses.
    pub addresses_taken: TakenAddresses,
    pub bounds: Bounds,
    /// These three are for `allowedIPs: auto`. While policies are unknown, configs stay as they are.
    pub policies: Arc<Policies>,
    pub are_policies_unknown: bool,
    pub services: Arc<Services>,
}

/// Finds a Secret of the network's namespace by its name.
pub type Secrets<'a> = &'a dyn Fn(&str) -> Option<&'a KeySecret>;

pub struct Input<'a> {
    pub wireguard: &'a Wireguard,
    /// If two peers of the same age want one key or address, the first in this list gets it.
    pub peers: &'a [&'a WireguardPeer],
    pub secrets: Secrets<'a>,
    /// The keys that the gateways were last given. They are used if a Secret has been lost.
    pub gateway_keys: Option<&'a GatewayKeys>,
    pub surroundings: Environment,
}

#[derive(Debug)]
pub struct Resolution {
    pub network: Outcome<NetworkRecord>,
    /// In the order of the input.
    pub peers: Vec<PeerOutcome>,
    pub gateway_keys: Option<GatewayKeys>,
}

impl Resolution {
    /// The Secrets that need a new key, each with its peer's index, or `None` for the server key.
    pub fn keys_wanted(&self) -> impl Iterator<Item = (&str, Option<usize>)> {
        let peers =
            self.peers.iter().enumerate().map(|(index, peer)| (&peer.outcome.verdict, Some(index)));
        [(&self.network.verdict, None)].into_iter().chain(peers).filter_map(|(verdict, index)| {
            match verdict {
                Verdict::NeedsKey(secret) => Some((secret.as_str(), index)),
                _ => None,
            }
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome<Record> {
    pub verdict: Verdict,
    /// For a refused network, the last good record.
    pub record: Option<Record>,
    /// Set if a key is lost or damaged. The object is still served from its last record.
    pub degraded: Option<Problem>,
    pub warnings: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accepted,
    /// The object never had a key. Store a new one durably in this Secret, and resolve again.
    NeedsKey(String),
    Waiting(Problem),
    Refused(Problem),
}

impl Verdict {
    pub fn problem(&self) -> Option<&Problem> {
        match self {
            Self::Waiting(problem) | Self::Refused(problem) => Some(problem),
            Self::Accepted | Self::NeedsKey(_) => None,
        }
    }
}

#[derive(Debug)]
pub struct PeerOutcome {
    pub outcome: Outcome<PeerRecord>,
    /// Where the private key was found.
    pub key_ref: Option<KeyRef>,
    pub config: Config,
    /// In dual mode, the config that goes through the tunnel.
    pub tunnel_config: Config,
    /// Set if wgnode wrote an address to this peer's spec that an older peer also holds. The caller
    /// should clear this peer's address of that family, so that it gets a new one.
    pub doubly_assigned: Option<crate::pool::Family>,
}

#[derive(PartialEq, Eq)]
pub enum Config {
    Text(String),
    /// No config can be made now. Keep the stored one: it may hold the last copy of a lost key.
    Keep,
    /// Only the client has the private key, or the network has no such config.
    None,
}

impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Text(_) => "Text(hidden)",
            Self::Keep => "Keep",
            Self::None => "None",
        })
    }
}

/// An entry of a Secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyRef {
    pub secret: String,
    pub entry: String,
}
