//! What a WireGuard device has learned about its peers from their traffic.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use wgnode_core::keys::PublicKey;

use crate::history::Seen;

/// WireGuard's Reject-After-Time: a session is unusable this long after its handshake.
pub const SESSION_LIFETIME: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, Debug, Default)]
pub struct Session {
    pub endpoint: Option<SocketAddr>,
    /// When the last handshake completed.
    pub handshake: Option<SystemTime>,
    /// In bytes.
    pub received: u64,
    pub sent: u64,
}

impl Session {
    /// `None` until a handshake has completed.
    pub fn seen(&self) -> Option<Seen> {
        // A dual-stack socket reports an IPv4 client as an IPv4-mapped address.
        let endpoint =
            self.endpoint.map(|one| SocketAddr::new(one.ip().to_canonical(), one.port()))?;
        let handshake = self.handshake?;
        Some(Seen { endpoint, handshake, ends: handshake + SESSION_LIFETIME })
    }
}

/// Gives a peer the endpoint at which its client is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wake {
    pub peer: PublicKey,
    pub endpoint: SocketAddr,
    /// Whether to start a handshake now, and not only with the next packet for the peer.
    pub initiates: bool,
}

/// Holds only the peers that the device has heard from.
pub type Sessions = HashMap<PublicKey, Session>;
