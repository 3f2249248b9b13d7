//! The tables of compiled policy, which share one longest-prefix map.

use crate::address::Address;
use crate::protocol;

/// The root table of a peer that has no policy.
pub const UNRESTRICTED: u64 = 0;
/// A table of ports holds `REJECT`, [`ACCEPT`] or [`REPLY_ONLY`]. A table of destinations holds
/// `REJECT` or the id of a table of ports.
pub const REJECT: u64 = 0;
pub const ACCEPT: u64 = 1;
/// The packet may answer a connection that was opened towards the peer, and may not open one.
pub const REPLY_ONLY: u64 = 2;
/// This bit is set in the id of every table but a table of ports that accepts nothing.
pub const ACCEPTS_SOMETHING: u64 = 1 << 63;

/// Selectors in a table of destinations. In a table of ports the selector is the IP protocol.
pub const SELECT_V4: u8 = 4;
pub const SELECT_V6: u8 = 6;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyKey {
    pub table: [u8; 8],
    pub selector: u8,
    /// An address or a port, in network order.
    pub data: [u8; 19],
}

impl PolicyKey {
    pub const TABLE_BITS: u32 = 64;
    pub const BITS: u32 = Self::TABLE_BITS + 8 + 128;

    #[inline(always)]
    pub fn new<const N: usize>(table: u64, selector: u8, bytes: [u8; N]) -> Self {
        let mut data = [0; 19];
        data[..N].copy_from_slice(&bytes);
        Self { table: table.to_ne_bytes(), selector, data }
    }

    /// The key for the first lookup, which yields a table of ports.
    #[inline(always)]
    pub fn destination<A: Address>(table: u64, address: A) -> Self {
        let [[a, b, c, d], [e, f, g, h], [i, j, k, l], [m, n, o, p]] =
            address.widened().0.map(u32::to_ne_bytes);
        match A::VERSION {
            4 => Self::new(table, SELECT_V4, [m, n, o, p]),
            _ => Self::new(table, SELECT_V6, [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p]),
        }
    }

    /// The key for the second lookup, which yields the verdict. `port` is in network order.
    #[inline(always)]
    pub fn port<A: Address>(table: u64, ip_protocol: u8, port: u16) -> Self {
        // Rules select both ICMP and ICMPv6 by ICMP's number. In IPv6 the two numbers are swapped,
        // so that a packet with protocol 1 does not match an ICMP rule.
        let selector = match (A::VERSION, ip_protocol) {
            (6, protocol::ICMPV6) => protocol::ICMP,
            (6, protocol::ICMP) => protocol::ICMPV6,
            (_, other) => other,
        };
        Self::new(table, selector, port.to_ne_bytes())
    }
}
