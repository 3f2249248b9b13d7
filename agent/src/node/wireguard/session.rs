//! What a WireGuard device has learned about its peers from their traffic.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::SystemTime;

use wgnode_core::keys::PublicKey;

#[derive(Clone, Copy, Debug, Default)]
pub struct Session {
    pub endpoint: Option<SocketAddr>,
    /// When the last handshake completed.
    pub handshake: Option<SystemTime>,
    /// In bytes.
    pub received: u64,
    pub sent: u64,
}

/// Holds only the peers that the device has heard from.
pub type Sessions = HashMap<PublicKey, Session>;
