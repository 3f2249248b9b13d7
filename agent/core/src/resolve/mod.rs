//! Decides what a network and each of its peers hold: keys, a port, addresses and configs.
//!
//! What was accepted before comes in as each object's `status.accepted`, and goes out as a record to
//! store there. Resolving twice gives the same answer, and one bad object does not change
//! the result for any other.

mod claims;
mod identity;
mod model;
mod network;
mod peers;
mod routes;
mod split_tunnel;
mod warnings;

use std::collections::BTreeMap;

use wgnode_api::{Problem, WireguardPeer};

pub use self::identity::{peer_secret_name, secrets_of};
pub use self::model::{
    Config, Environment, Input, KeyRef, MANAGER, OLD_MANAGER, Outcome, PeerOutcome, Resolution,
    Secrets, Verdict,
};
use crate::keys::GatewayKeys;

#[deprecated = "renamed to `Environment`"]
pub type Surroundings = Environment;

/// Resolves one network and its peers.
pub fn resolve(input: &Input<'_>) -> Resolution {
    let (network, accepted) = network::resolve(input);
    let Some(accepted) = accepted else {
        let name = Problem::quote(input.wireguard.name());
        let waiting = Problem::new("spec.wireguardRef", format!("Wireguard {name} is not set up"));
        let peers = input.peers.iter().map(|peer| peers::waiting(peer, &waiting)).collect();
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

/// The outcome for a peer whose `Wireguard` does not exist. It keeps its key and addresses.
pub fn orphan(peer: &WireguardPeer) -> PeerOutcome {
    let name = Problem::quote(&peer.spec.wireguard_ref);
    let cause = format!("there is no Wireguard {name} in this namespace");
    peers::waiting(peer, &Problem::new("spec.wireguardRef", cause))
}
