//! A peer of the network that is being planned.

use wgnode_api::{Problem, WireguardPeer};
use wgnode_core::resolve::{Config, PeerOutcome};

use crate::kube::names;

/// The API server refuses a whole Secret for one entry with a longer name.
const LONGEST_ENTRY_NAME: usize = 253;
/// The most peers that one plan writes to, or makes keys for. It bounds the plan's memory, and how
/// long a revocation waits behind writes that were planned before it.
pub const PEERS_IN_A_PLAN: usize = 128;

pub struct Member<'a> {
    pub peer: &'a WireguardPeer,
    pub resolved: PeerOutcome,
    /// False until its Secrets have been read. Nothing is written for it until then.
    pub has_secrets: bool,
    /// Whether the record in `peer` is its provisional one. Its stored status is then empty.
    pub is_provisional: bool,
}

impl<'a> Member<'a> {
    pub fn new(peer: &'a WireguardPeer, mut resolved: PeerOutcome, has_secrets: bool) -> Self {
        // A peer whose Secrets are yet to be read was resolved as if they were lost. It holds its
        // address meanwhile, and nothing of it is written.
        if !has_secrets {
            (resolved.config, resolved.tunnel_config) = (Config::Keep, Config::Keep);
        }
        if matches!(resolved.tunnel_config, Config::Text(_))
            && names::tunnel_config(peer.name()).len() > LONGEST_ENTRY_NAME
        {
            resolved.tunnel_config = Config::None;
            let cause = "too long for the entry of its second config, so it has none";
            resolved.outcome.warnings.push(Problem::new("metadata.name", cause));
        }
        Self { peer, resolved, has_secrets, is_provisional: false }
    }
}
