//! Decides what a network and each of its peers hold: keys, a port, addresses and configs.
//!
//! What was accepted before comes in as each object's `status.accepted`, and goes out as a record to
//! store there. Resolving twice gives the same answer, and one bad object changes no other's.

mod claims;
mod identity;
mod network;
mod peers;
mod routes;

use std::collections::{BTreeMap, BTreeSet};

use wgnode_api::{NetworkRecord, PeerRecord, Problem, Wireguard, WireguardPeer};

pub use self::identity::{KeyRef, peer_secret_name, secrets_of};
use crate::Host;
use crate::bounds::Bounds;
use crate::keys::{GatewayKeys, KeySecret};

/// Our field manager, and the value of every `managed-by` label.
pub const MANAGER: &str = "wgnode";
/// The field manager of wireguard-operator, which is the name of its binary.
pub const OLD_MANAGER: &str = "manager";

/// What the cluster or the machine offers where the spec says nothing.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    pub endpoint_host: Option<Host>,
    /// The port that clients reach. Without it they reach the listen port itself.
    pub endpoint_port: Option<u16>,
    /// The tunnel's port that clients reach, where that is not the one that it listens on.
    pub tunnel_port: Option<u16>,
    /// The cluster's DNS server.
    pub cluster_dns: Option<std::net::IpAddr>,
    /// The listen ports of the other networks.
    pub ports_taken: BTreeSet<u16>,
    pub bounds: Bounds,
}

#[deprecated = "renamed to `Environment`"]
pub type Surroundings = Environment;

/// Finds a Secret of the network's namespace by its name.
pub type Secrets<'a> = &'a dyn Fn(&str) -> Option<&'a KeySecret>;

pub struct Input<'a> {
    pub wireguard: &'a Wireguard,
    /// Of two peers that are equally old, the first wins a tie.
    pub peers: &'a [&'a WireguardPeer],
    pub secrets: Secrets<'a>,
    /// What the gateways were given last. It stands in for Secrets that are lost.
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
    /// The Secrets that need a new key, each with the place of its peer, if it is not the server's.
    pub fn keys_wanted(&self) -> impl Iterator<Item = (&str, Option<usize>)> {
        let peers =
            self.peers.iter().enumerate().map(|(place, peer)| (&peer.outcome.verdict, Some(place)));
        [(&self.network.verdict, None)].into_iter().chain(peers).filter_map(|(verdict, place)| {
            match verdict {
                Verdict::NeedsKey(secret) => Some((secret.as_str(), place)),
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
    /// A key is lost or damaged, and what was accepted before goes on without it.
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
    /// An address that wgnode wrote to the spec belongs to an older peer too. Clear it there.
    pub doubly_assigned: Option<crate::pool::Family>,
}

#[derive(PartialEq, Eq)]
pub enum Config {
    Text(String),
    /// None can be made now. The stored one may be the last copy of a lost key, so it stays.
    Keep,
    /// The peer keeps its private key to itself, or the network has no such config.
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

pub fn resolve(input: &Input<'_>) -> Resolution {
    let (network, accepted) = network::resolve(input);
    let Some(accepted) = accepted else {
        let name = Problem::quote(input.wireguard.name());
        let waiting = Problem::new("spec.wireguardRef", format!("Wireguard {name} is not set up"));
        let peers = input.peers.iter().map(|peer| peers::parked(peer, &waiting)).collect();
        return Resolution { network, peers, gateway_keys: input.gateway_keys.cloned() };
    };
    let mut preshared_keys = BTreeMap::new();
    let peers = peers::resolve(input, &accepted, &mut preshared_keys);
    let gateway_keys = accepted
        .private_key
        .cloned()
        .map(|private_key| GatewayKeys { private_key, preshared_keys });
    Resolution { network, peers, gateway_keys }
}

/// The outcome for a peer whose `Wireguard` does not exist. It keeps what it holds.
pub fn orphan(peer: &WireguardPeer) -> PeerOutcome {
    let name = Problem::quote(&peer.spec.wireguard_ref);
    let cause = format!("there is no Wireguard {name} in this namespace");
    peers::parked(peer, &Problem::new("spec.wireguardRef", cause))
}
