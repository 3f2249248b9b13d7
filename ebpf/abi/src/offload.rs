//! Offloaded flows. An offload caches what the kernel's routing and netfilter did with a flow's
//! last packet, so that the next ones can take the direct path.
//!
//! The agent inserts both directions of a flow once conntrack allows it. The programs fill in the
//! rest from a packet that takes the kernel's path.

use crate::address::Address;
use crate::flow::{Tuple, Way};
use crate::time::SECOND;

/// How long an offload stays active after one of its packets has passed netfilter.
pub const OFFLOAD_LIFETIME: u64 = SECOND;
/// How long an approval lasts before conntrack must be asked again.
pub const APPROVAL_LIFETIME: u64 = 2 * SECOND;

impl<A: Address> Tuple<A> {
    /// The tuple with the tunnel's device index in the spare bits of `protocol`. Two networks can
    /// share a pool, and so a tuple.
    #[inline(always)]
    pub fn in_tunnel(&self, device: u32) -> Self {
        Self { protocol: self.protocol | device << 8, ..*self }
    }
}

/// One direction of an offloaded flow, keyed by the tuple with which its packets arrive.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Offload<A> {
    /// Packets take the direct path until this time.
    pub until: u64,
    /// The peer's config hash when its policy last accepted this flow. The offload is valid only
    /// while the peer's limits have the same hash.
    pub config_hash: u64,
    pub slot: u32,
    /// The packets sent on the direct path since the offload was last activated.
    pub packets: u32,
    /// The device on which the last packet that took the kernel's path arrived.
    pub arriving_on: u32,
    /// Packets that arrive on `from` go out on `to`.
    pub from: u32,
    pub to: u32,
    /// The destination and source MACs, if `ethernet` is 1.
    pub macs: [u32; 3],
    /// The largest packet that the kernel's path has carried without fragmenting it.
    pub longest: u32,
    pub ethernet: u32,
    /// The tuple that packets are rewritten to.
    pub leaves_as: Tuple<A>,
}

impl<A: Address> Offload<A> {
    /// The key of the other direction's offload. `way` is the direction of this one.
    #[inline(always)]
    pub fn opposite(&self, way: Way) -> Tuple<A> {
        self.leaves_as.reversed().in_tunnel(way.pick(0, self.to))
    }
}

/// The agent's permission to activate an offload, keyed by the tuple with which its packets leave.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Approval<A> {
    pub until: u64,
    /// The offload's key.
    pub offload: Tuple<A>,
}

/// A busy flow that the programs ask the agent to approve.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct OffloadRequest<A> {
    /// The key of the flow's outbound offload.
    pub flow: Tuple<A>,
    pub device: u32,
    /// The packets counted since the last request for this flow.
    pub packets: u32,
}
