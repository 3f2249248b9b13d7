//! NAT flows, and the approvals and leases that let them take the direct path.
//!
//! Times are nanoseconds of `CLOCK_MONOTONIC_COARSE`. Ports are in network order.

use core::ops::Range;

use crate::{Address, SECOND, protocol};

/// Below the ephemeral and NodePort ranges, since netfilter ignores `ip_local_reserved_ports`.
pub const PORTS: Range<u16> = 12_000..20_000;

/// In place of a peer's id: a flow of the node's own, whose source port is in [`PORTS`].
pub const NODE: u64 = 0;

/// How long a direction goes direct after one of its packets crossed netfilter.
pub const LEASE: u64 = SECOND;
/// How long conntrack's word on a flow is trusted.
pub const APPROVAL: u64 = 2 * SECOND;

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

/// A flow, under the tuple that the peer sends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Flow<A> {
    pub outbound: Direction,
    pub inbound: Direction,
    pub peer: u64,
    /// When the directions' `packets` were last set to zero.
    pub counted_since: u64,
    /// The agent is not asked about this flow again before then.
    pub quiet_until: u64,
    /// Changes when a TCP connection starts or ends, which voids approvals already on their way.
    pub epoch: u32,
    /// The translated source.
    pub port: u16,
    pub padding: u16,
    pub address: A,
    pub more_padding: A,
}

/// One direction of a flow. Each is written only by its own packets, which may be on another CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Direction {
    pub last_seen: u64,
    pub lease_until: u64,
    pub packets: u32,
    /// The device on which the last packet for the kernel's path arrived.
    pub arriving_on: u32,
    /// Under the lease: packets that arrive on `from` go out on `to`.
    pub from: u32,
    pub to: u32,
    /// Under the lease: the destination and source MACs, if `ethernet` is 1.
    pub macs: [u32; 3],
    /// Under the lease: the largest packet that the kernel's path has carried whole.
    pub longest: u16,
    pub ethernet: u8,
    /// [`Direction::FIN`] and [`Direction::RESET`].
    pub ended: u8,
}

impl Direction {
    pub const FIN: u8 = 1;
    pub const RESET: u8 = 4;
}

impl<A: Address> Flow<A> {
    /// Whether it was opened from outside, towards a site. Such a flow of a peer has no port of ours.
    #[inline(always)]
    pub fn is_untranslated(&self, key: &Tuple<A>) -> bool {
        self.address.same(&key.source)
    }

    #[inline(always)]
    pub fn last_seen(&self) -> u64 {
        self.outbound.last_seen.max(self.inbound.last_seen)
    }

    #[inline(always)]
    pub fn is_answered(&self) -> bool {
        self.inbound.last_seen != 0
    }

    /// Whether a TCP connection was reset, or finished by both sides.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        let (out, back) = (self.outbound.ended, self.inbound.ended);
        (out | back) & Direction::RESET != 0 || out & back & Direction::FIN != 0
    }

    /// The idle times are those of RFC 4787 for UDP, RFC 5382 for TCP and RFC 5508 for ICMP.
    pub fn expires_at(&self, ip_protocol: u32) -> u64 {
        let open = self.is_answered() && self.outbound.ended | self.inbound.ended == 0;
        let seconds = match u8::try_from(ip_protocol) {
            Ok(protocol::TCP) if open => TCP_ESTABLISHED_SECONDS,
            Ok(protocol::TCP) => 240,
            Ok(protocol::UDP) => 300,
            _ => 60,
        };
        self.last_seen().wrapping_add(u64::from(seconds) * SECOND)
    }
}

/// A busy flow, which the programs put to the agent.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Nomination<A> {
    pub flow: Tuple<A>,
    pub epoch: u32,
    /// Since it was last nominated; or 0 if it asks for no approval, only for conntrack's entry.
    pub packets: u32,
}

/// The agent's word that conntrack has no objection to a flow, under the flow's key.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Approval {
    pub until: u64,
    pub epoch: u32,
    pub padding: u32,
}
