//! The direct path: a cache of what the kernel's path did with a flow's last packet.
//!
//! The agent enters both directions of a flow that conntrack has no objection to. The programs
//! fill in the rest from a packet that crosses the kernel's path.

use crate::flow::{Tuple, Way};
use crate::{Address, SECOND};

/// How long a direction goes direct after one of its packets crossed netfilter.
pub const LEASE: u64 = SECOND;
/// How long conntrack's word on a flow is trusted.
pub const APPROVAL: u64 = 2 * SECOND;

impl<A: Address> Tuple<A> {
    /// Told apart from the same tuple in another network's tunnel, by the protocol's spare bits.
    #[inline(always)]
    pub fn in_tunnel(&self, device: u32) -> Self {
        Self { protocol: self.protocol | device << 8, ..*self }
    }
}

/// One direction of a flow, under the tuple with which its packets arrive.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Lease<A> {
    pub until: u64,
    /// The peer's when the lease was given. It holds only while that is still the peer's stamp.
    pub stamp: u64,
    pub slot: u32,
    /// Since it was last given.
    pub packets: u32,
    /// The device on which the last packet for the kernel's path arrived.
    pub arriving_on: u32,
    /// Packets that arrive on `from` go out on `to`.
    pub from: u32,
    pub to: u32,
    /// The destination and source MACs, if `ethernet` is 1.
    pub macs: [u32; 3],
    /// The largest packet that the kernel's path has carried whole.
    pub longest: u32,
    pub ethernet: u32,
    pub leaves_as: Tuple<A>,
}

impl<A: Address> Lease<A> {
    /// The key of the other direction, for the lease of the direction `way`.
    #[inline(always)]
    pub fn opposite(&self, way: Way) -> Tuple<A> {
        self.leaves_as.reversed().in_tunnel(way.pick(0, self.to))
    }
}

/// The agent's word that a lease may be given, under the tuple with which its packets leave.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Approval<A> {
    pub until: u64,
    pub lease: Tuple<A>,
}

/// A busy flow, which the programs put to the agent.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Nomination<A> {
    /// The key of its outbound lease.
    pub flow: Tuple<A>,
    pub device: u32,
    /// Since it was last nominated.
    pub packets: u32,
}
