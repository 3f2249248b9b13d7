//! What the agent keeps of a peer.

use wgnode_api::WireguardPeer;
use wgnode_core::assemble::peer_entry;
use wgnode_core::desired::Entry;
use wgnode_core::keys::SecretKey;

use crate::kube::conditions::Phase;
use crate::kube::provisional::Provisional;

#[derive(PartialEq)]
pub struct KnownPeer {
    /// The peer's `spec.wireguardRef`.
    pub network: String,
    /// By the record in its status.
    pub recorded: Entry,
    /// By its provisional record. That is verified on each use, because the server key comes through
    /// another watch, and may arrive later or change.
    provisional: Option<Box<(Provisional, Entry)>>,
}

impl KnownPeer {
    /// `None` for a peer that is being deleted.
    pub fn of(peer: WireguardPeer) -> Option<Self> {
        let provisional = Provisional::of(&peer)
            .and_then(|(provisional, peer)| Some(Box::new((provisional, peer_entry(&peer)?))));
        Some(Self { recorded: peer_entry(&peer)?, provisional, network: peer.spec.wireguard_ref })
    }

    /// The entry to program. `server_key` finds the key of the peer's network.
    pub fn entry<'a>(&self, server_key: impl FnOnce() -> Option<&'a SecretKey>) -> &Entry {
        match self.provisional.as_deref() {
            Some((record, entry)) if server_key().is_some_and(|key| record.is_authentic(key)) => {
                entry
            }
            _ => &self.recorded,
        }
    }
}

/// Whether the controller may be waiting for a gateway to report this version of the peer.
pub fn awaits_report(peer: &WireguardPeer) -> bool {
    let is_ready = peer.status.status == Phase::Ready.name()
        && peer.status.observed_generation == peer.metadata.generation;
    !is_ready && (peer.status.accepted.is_some() || Provisional::of(peer).is_some())
}
