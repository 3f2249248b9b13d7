//! The state that a holder sends to a standby. No type here has room for a session's key.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::node::datapath::{Mapping, Opening};

/// This many entries fit a frame.
pub const ENTRIES_AT_ONCE: usize = 256;
/// And this many with a host name in each.
pub const NAMES_AT_ONCE: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Update {
    /// Whatever no update names between this and `SnapshotEnds` is gone.
    SnapshotBegins,
    SnapshotEnds,
    Sessions(Vec<PeerSession>),
    Flows(Vec<Mapping>),
    Keepalive,
    /// These expire by themselves, so a snapshot removes none.
    Openings(Vec<Opening>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerSession {
    pub public_key: [u8; 32],
    pub endpoint: SocketAddr,
    /// The gateway's address that the client sends to, if a handshake has shown it.
    pub gateway: Option<IpAddr>,
    /// The gateway's indices of the latest sessions, newest first. The client may still use any.
    pub indices: [Option<u32>; 3],
    /// 0 if the session has expired, and else the more, the busier the peer is.
    pub activity: u8,
}
