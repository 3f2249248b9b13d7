//! The maps of the programs that carry packets between a gateway and the other nodes.

use crate::address::V6;

/// The capacities of the maps of prefixes, of learned addresses and of WireGuard devices.
pub const PREFIXES: u32 = 1 << 18;
pub const LEARNED: u32 = 16_384;
pub const TUNNELS: u32 = 4096;

/// The values of [`Destination::kind`]. `wgnode_core::cluster_routes::Target` describes them.
pub mod kind {
    pub const UNKNOWN: u32 = 0;
    pub const SERVED: u32 = 1;
    pub const REMOTE: u32 = 2;
    pub const TUNNEL: u32 = 3;
    pub const NODE: u32 = 4;
    pub const PODS: u32 = 5;
}

/// What a prefix is to this node. Here and in the keys, IPv4 is mapped into IPv6.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Destination {
    pub kind: u32,
    /// The node to send its packets to. All zeros if there is none.
    pub node: V6,
}
