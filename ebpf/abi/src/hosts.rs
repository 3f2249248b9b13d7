//! The addresses that rules by host name have opened, in one longest-prefix map.

use crate::address::V6;
use crate::peer::{PeerEntry, flag};
use crate::protocol;

/// Each open address has an entry under this protocol, for fragments that have no ports.
pub const LATER_FRAGMENT: u8 = 255;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HostKey {
    /// See [`owner`].
    pub owner: [u32; 2],
    /// An IPv4 address is mapped into IPv6.
    pub address: V6,
    /// ICMPv6 has ICMP's number.
    pub protocol: u8,
    pub port: [u8; 2],
    pub padding: u8,
}

impl HostKey {
    /// The prefix length of an entry for all ports of a protocol.
    pub const PROTOCOL_BITS: u32 = 64 + 128 + 8;
    pub const BITS: u32 = Self::PROTOCOL_BITS + 16;

    /// `port` is in network order.
    #[inline(always)]
    pub fn new(owner: u64, address: V6, ip_protocol: u8, port: u16) -> Self {
        let protocol = if ip_protocol == protocol::ICMPV6 { protocol::ICMP } else { ip_protocol };
        let owner = [owner as u32, (owner >> 32) as u32];
        Self { owner, address, protocol, port: port.to_ne_bytes(), padding: 0 }
    }

    pub fn owner(&self) -> u64 {
        u64::from(self.owner[0]) | u64::from(self.owner[1]) << 32
    }
}

/// Whose entries count for a peer: its own if the gateway answers its queries, and else those of all
/// peers with its policy.
#[inline(always)]
pub fn owner<A>(peer: &PeerEntry<A>) -> u64 {
    if peer.flags & flag::RESOLVER != 0 { peer.id } else { peer.policy }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct HostEntry {
    /// From this time on, only connections that are open may go on.
    pub expires_at: u64,
    /// When the entry last accepted a packet, or 0. Only this is written by the programs.
    pub used_at: u64,
    /// These two let the next agent adopt the entry: who has looked the name up, and the name,
    /// padded with zeros.
    pub asker: u64,
    pub name: [u8; 256],
}
