//! What the programs know of peers. Each has an entry under each of its addresses, and a slot: its
//! place in the arrays of terms and meters. Slot 0 is the node's.

use crate::{Address, MILLISECOND, SECOND};

/// Under its address as the node knows it, or under a prefix behind it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerEntry<A> {
    /// Tells this peer from an earlier holder of the address. Never [`crate::flow::NODE`].
    pub id: u64,
    /// The first table of its policy, or [`crate::policy::UNRESTRICTED`].
    pub policy: u64,
    /// Stands for all that decides where its packets may go. Never 0.
    pub stamp: u64,
    pub slot: u32,
    /// The index and the MTU of its network's device.
    pub device: u32,
    pub mtu: u32,
    pub flags: u32,
    /// The gateway's address in its network.
    pub gateway: A,
    pub padding: A,
}

pub mod flag {
    /// Its flows may take the direct path.
    pub const DIRECT_PATH: u32 = 1;
    /// The gateway's address is one of its DNS servers.
    pub const GATEWAY_DNS: u32 = 1 << 1;
    /// Its network has an alias.
    pub const ALIASED: u32 = 1 << 2;
    /// This entry is for a prefix behind the peer, to which others may open connections.
    pub const SITE: u32 = 1 << 3;
    /// It has a speed limit.
    pub const LIMITED: u32 = 1 << 4;
    /// No other peer may reach it.
    pub const ISOLATED: u32 = 1 << 5;
    /// It keeps its address towards every destination.
    pub const UNMASQUERADED: u32 = 1 << 6;
    /// It keeps its address towards the ranges that are entered for its device.
    pub const HAS_EXCLUDED_RANGES: u32 = 1 << 7;
    /// The install settings close some ranges.
    pub const HAS_CLOSED_RANGES: u32 = 1 << 8;
}

/// As much of a packet as decides whether a guarded address is open to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Dns,
    Icmp,
    /// Of no use without the first, which is judged by its ports.
    LaterFragment,
    Other,
}

impl<A: Address> PeerEntry<A> {
    #[inline(always)]
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// What no peer may reach, whatever its rules say: a tenant must not gain the node.
    #[inline(always)]
    pub fn is_kept_from(&self, to: A, purpose: Purpose) -> bool {
        if to.same(&self.gateway) {
            return purpose == Purpose::Other
                || purpose == Purpose::Dns && !self.has(flag::GATEWAY_DNS);
        }
        // NodeLocal DNS and the clouds' resolvers are on such addresses.
        to.is_unroutable() || to.is_link_local_or_metadata() && purpose != Purpose::Dns
    }
}

/// What the agent allows the peer in a slot. All zeros while the slot is free.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerLimits {
    pub id: u64,
    pub stamp: u64,
    pub upload: Rate,
    pub download: Rate,
    /// The most flows that it may have.
    pub flows: u64,
}

/// What the peer in a slot has used. Only the programs write it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    /// The times up to which its allowances are spent.
    pub upload_until: u64,
    pub download_until: u64,
    pub rejections_until: u64,
    /// It has this many flows, less the number that the agent has entered as ended.
    pub opened: u64,
}

/// A speed limit, in time: the programs need not divide. All zeros is no limit.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rate {
    /// Nanoseconds for 1,024 bytes.
    pub cost: u64,
    /// How much unused time is kept.
    pub burst: u64,
}

impl Rate {
    /// The burst outlasts TCP's shortest retransmission timeout, so that a stream gets back what it
    /// lost by waiting, and holds the largest packet that the kernel makes.
    pub fn of(bits_per_second: core::num::NonZeroU64) -> Self {
        let cost = (8 * 1024 * SECOND).div_ceil(bits_per_second.get());
        Self { cost, burst: (64 * cost).max(250 * MILLISECOND) }
    }

    #[inline(always)]
    pub fn time_for(&self, bytes: u32) -> u64 {
        (self.cost * u64::from(bytes)) >> 10
    }
}

/// The values in the map of ranges.
pub mod range {
    pub const NONE: u32 = 0;
    /// The install settings close it or, under a device, that network excludes it from masquerade.
    pub const LISTED: u32 = 1;
    /// An address of a pool that leads to the node itself.
    pub const RESERVED: u32 = 2;
}

/// A prefix in the map of ranges. The prefix length counts the device's bits too.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RangeKey<A> {
    /// A network's device, or 0 for the whole node.
    pub device: u32,
    pub address: A,
}

impl<A> RangeKey<A> {
    pub const DEVICE_BITS: u32 = 32;
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;
}
