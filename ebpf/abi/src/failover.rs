//! What the programs do for a failover between gateways.

use crate::address::V6;

/// The sizes of WireGuard's handshake messages, and the types of its messages.
pub const INITIATION_BYTES: usize = 148;
pub const RESPONSE_BYTES: usize = 92;
pub const INITIATION: u8 = 1;
pub const RESPONSE: u8 = 2;
pub const DATA: u8 = 4;

/// The capacity of the maps of initiations' sources and of dead sessions.
pub const WAKE_ENTRIES: u32 = 32_768;
/// In the map of ranges, the device under which the gateways' own addresses are listed.
pub const GATEWAYS: u32 = u32::MAX;

/// All zeros without a cluster.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The port on which gateways talk to each other, in network order.
    pub port: u16,
    /// Not 0 while the map of muted ports has an entry.
    pub has_muted_ports: u16,
}

/// An IPv4 address is mapped into IPv6, and the port is in network order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub address: V6,
    pub port: u16,
    pub padding: u16,
}

/// The key under which an initiation finds the source that its client expects.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Recipient {
    pub client: Endpoint,
    /// In network order.
    pub listen_port: u16,
    pub padding: u16,
}

/// A handshake message that this node has sent.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SentHandshake {
    pub from: Endpoint,
    pub to: Endpoint,
    /// A response fills only the start.
    pub message: [u8; INITIATION_BYTES],
}
