//! A peer of the network that is being planned.

use wgnode_api::WireguardPeer;
use wgnode_core::resolve::PeerOutcome;

/// The most peers that one plan writes to, or makes keys for. It bounds the plan's memory, and how
/// long a revocation waits behind writes that were planned before it.
pub const PEERS_IN_A_PLAN: usize = 128;

pub struct Member<'a> {
    pub peer: &'a WireguardPeer,
    pub resolved: PeerOutcome,
    /// False until its Secrets have been read. Nothing is written for it until then.
    pub has_secrets: bool,
}
