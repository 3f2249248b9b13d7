//! NAT flows.
//!
//! Times are nanoseconds of `CLOCK_MONOTONIC_COARSE`. Ports are in network order.

use core::ops::Range;

use crate::{Address, SECOND, protocol};

/// Below the ephemeral and NodePort ranges, since netfilter ignores `ip_local_reserved_ports`.
pub const PORTS: Range<u16> = 12_000..20_000;

/// In place of a peer's id: a flow of the node's own, whose source port is in [`PORTS`].
pub const NODE: u64 = 0;

/// How long a closed TCP connection keeps its place from a flow that needs it.
pub const LINGER: u64 = 2 * SECOND;

/// The same for a DNS query that got no answer. Its resolver has given up by then (RFC 4787, REQ-5a).
const DNS_PATIENCE: u64 = 10 * SECOND;

/// RFC 5382, REQ-5: two hours and four minutes.
pub const TCP_ESTABLISHED_SECONDS: u32 = 7440;

/// A packet's addresses and ports. An echo's id is its request's source port; the other port is 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tuple<A> {
    pub source: A,
    pub destination: A,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u32,
}

impl<A: Address> Tuple<A> {
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            protocol: self.protocol,
        }
    }

    /// What replies look like on the wire, once this tuple's source has become `address` and `port`.
    #[inline(always)]
    pub fn reply_to(&self, address: A, port: u16) -> Self {
        Self { destination: address, destination_port: port, ..self.reversed() }
    }

    /// Both ports, as they lie in a packet.
    #[inline(always)]
    pub fn ports(&self) -> u32 {
        let ([a, b], [c, d]) =
            (self.source_port.to_ne_bytes(), self.destination_port.to_ne_bytes());
        u32::from_ne_bytes([a, b, c, d])
    }

    #[inline(always)]
    pub fn is(&self, protocol: u8) -> bool {
        self.protocol == u32::from(protocol)
    }
}

/// Whose a translated port is, under the tuple of the replies to it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owner<A> {
    pub address: A,
    pub port: u16,
    pub padding: u16,
    /// The device on which the port was taken.
    pub uplink: u32,
    /// When, in seconds. The flow is written just after its port, so a young port is no orphan.
    pub taken_at: u32,
}

impl<A: Address> Owner<A> {
    /// The key of the flow that `reply` answers.
    #[inline(always)]
    pub fn flow(&self, reply: &Tuple<A>) -> Tuple<A> {
        Tuple { source: self.address, source_port: self.port, ..reply.reversed() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// From a peer.
    Outbound,
    Inbound,
}

impl Way {
    #[inline(always)]
    pub fn pick<T>(self, outbound: T, inbound: T) -> T {
        match self {
            Self::Outbound => outbound,
            Self::Inbound => inbound,
        }
    }
}

/// A flow, under the tuple that the peer sends. Each direction's fields are written by its own packets.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Flow<A> {
    pub peer: u64,
    pub sent_at: u64,
    /// 0 until the first reply.
    pub answered_at: u64,
    /// The peer's, against whose quota it counts.
    pub slot: u32,
    /// The translated source.
    pub port: u16,
    /// [`FIN`] and [`RESET`], as each side sent them.
    pub outbound_ended: u8,
    pub inbound_ended: u8,
    pub address: A,
    pub padding: A,
}

pub const FIN: u8 = 1;
pub const RESET: u8 = 4;

impl<A: Address> Flow<A> {
    /// Whether it was opened from outside, towards a site. Such a flow of a peer has no port of ours.
    #[inline(always)]
    pub fn is_untranslated(&self, key: &Tuple<A>) -> bool {
        self.address.same(&key.source)
    }

    #[inline(always)]
    pub fn has_port_of(&self, reply: &Tuple<A>) -> bool {
        self.port == reply.destination_port && self.address.same(&reply.destination)
    }

    #[inline(always)]
    pub fn last_seen(&self) -> u64 {
        self.sent_at.max(self.answered_at)
    }

    #[inline(always)]
    pub fn is_answered(&self) -> bool {
        self.answered_at != 0
    }

    /// Whether a TCP connection was reset, or finished by both sides.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        let (out, back) = (self.outbound_ended, self.inbound_ended);
        (out | back) & RESET != 0 || out & back & FIN != 0
    }

    /// Whether it has done its work, and may go before it expires if room is short. Otherwise short
    /// connections and DNS queries would use up a server's ports, or a quota.
    #[inline(always)]
    pub fn is_spent(&self, ip_protocol: u32, server_port: u16, now: u64) -> bool {
        let is_dns = ip_protocol == u32::from(protocol::UDP) && server_port == 53u16.to_be();
        let is_waiting = is_dns && self.answered_at < self.sent_at;
        (is_dns || self.is_closed())
            && self.last_seen() + if is_waiting { DNS_PATIENCE } else { LINGER } < now
    }

    /// The idle times are those of RFC 4787 for UDP, RFC 5382 for TCP and RFC 5508 for ICMP.
    pub fn expires_at(&self, ip_protocol: u32) -> u64 {
        let open = self.is_answered() && self.outbound_ended | self.inbound_ended == 0;
        let seconds = match u8::try_from(ip_protocol) {
            Ok(protocol::TCP) if open => TCP_ESTABLISHED_SECONDS,
            Ok(protocol::TCP) => 240,
            Ok(protocol::UDP) => 300,
            _ => 60,
        };
        self.last_seen().wrapping_add(u64::from(seconds) * SECOND)
    }
}
