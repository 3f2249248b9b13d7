//! What the programs know about peers. A peer has an entry for each of its addresses and routes,
//! and a slot: its index in the arrays of limits and meters. Slot 0 is the node's.

use crate::address::Address;
use crate::time::{MILLISECOND, SECOND};

/// A peer, keyed by one of its addresses (aliased, if its network has an alias) or by a prefix that
/// is routed to it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerEntry<A> {
    /// Distinguishes this peer from an earlier holder of the address. Never [`crate::flow::NODE`].
    pub id: u64,
    /// The root table of the peer's policy, or [`crate::policy::UNRESTRICTED`].
    pub policy: u64,
    /// A hash of everything that decides where the peer's packets may go. Never 0.
    pub config_hash: u64,
    pub slot: u32,
    /// The index of the network's WireGuard device. `mtu` is that device's MTU.
    pub device: u32,
    pub mtu: u32,
    pub flags: u32,
    /// The gateway's address in the peer's pool.
    pub gateway: A,
    pub padding: A,
}

/// The bits of [`PeerEntry::flags`].
pub mod flag {
    /// The peer's flows may take the direct path.
    pub const DIRECT_PATH: u32 = 1;
    /// The gateway's address is one of the peer's DNS servers.
    pub const GATEWAY_DNS: u32 = 1 << 1;
    /// The peer's network has an alias.
    pub const ALIASED: u32 = 1 << 2;
    /// This entry is for a prefix behind the peer.
    pub const SITE: u32 = 1 << 3;
    /// The peer has a speed limit.
    pub const LIMITED: u32 = 1 << 4;
    /// No other peer may reach this one.
    pub const ISOLATED: u32 = 1 << 5;
    /// The peer's packets are never masqueraded.
    pub const UNMASQUERADED: u32 = 1 << 6;
    /// The peer's packets are not masqueraded towards the ranges listed for its network's device.
    pub const HAS_EXCLUDED_RANGES: u32 = 1 << 7;
    /// The install settings close some ranges.
    pub const HAS_CLOSED_RANGES: u32 = 1 << 8;
    /// The peer's network has a masquerade address, so standbys need its flows.
    pub const REPLICATED: u32 = 1 << 9;
    /// The agent answers DNS on the gateway's address.
    pub const RESOLVER: u32 = 1 << 10;
    /// The peer has rules by host name.
    pub const HOST_RULES: u32 = 1 << 11;
}

/// The class of a packet, which decides whether it may reach the gateway or a link-local address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Dns,
    Icmp,
    /// A fragment after the first. It has no ports, and is harmless if the first one is dropped.
    LaterFragment,
    Other,
}

impl<A: Address> PeerEntry<A> {
    #[inline(always)]
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Whether `to` is closed to the peer whatever its policy says, so that a tenant cannot reach
    /// the node's own services or its cloud credentials.
    #[inline(always)]
    pub fn is_kept_from(&self, to: A, purpose: Purpose) -> bool {
        if to.same(&self.gateway) {
            return purpose == Purpose::Other
                || purpose == Purpose::Dns && !self.has(flag::GATEWAY_DNS);
        }
        // DNS is exempt: NodeLocal DNSCache and the clouds' resolvers use such addresses.
        to.is_unroutable() || to.is_link_local_or_metadata() && purpose != Purpose::Dns
    }
}

/// The limits of the peer in a slot, written by the agent. All zeros while the slot is free.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerLimits {
    pub id: u64,
    pub config_hash: u64,
    pub upload: Rate,
    pub download: Rate,
    /// The peer's flow quota.
    pub flows: u64,
}

/// What the peer in a slot has used. Only the programs write it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    /// Each of these three is a rate limiter: the time up to which its allowance has been used.
    pub upload_until: u64,
    pub download_until: u64,
    pub rejections_until: u64,
    /// How many flows the slot has ever opened. Less the agent's count of ended flows, this is the
    /// number that counts against the quota.
    pub opened: u64,
}

/// A speed limit, expressed as time per byte so that the programs need not divide. All zeros means
/// no limit.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rate {
    /// Nanoseconds for 1,024 bytes.
    pub cost: u64,
    /// How much unused allowance may build up, in nanoseconds.
    pub burst: u64,
}

impl Rate {
    /// The burst is longer than TCP's shortest retransmission timeout, so a stream makes up for the
    /// time that it waited. It also covers 64 KiB, the largest packet that the kernel builds.
    pub fn of(bits_per_second: core::num::NonZeroU64) -> Self {
        let cost = (8 * 1024 * SECOND).div_ceil(bits_per_second.get());
        Self { cost, burst: (64 * cost).max(250 * MILLISECOND) }
    }

    #[inline(always)]
    pub fn time_for(&self, bytes: u32) -> u64 {
        (self.cost * u64::from(bytes)) >> 10
    }
}

/// A bit for each value of an address's first 16 bits, which is set if no peer or site has such an
/// address. It spares the node's other traffic the lookups. All zeros is slow, and never wrong.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OtherPrefixes(pub [u8; 1 << 13]);

impl OtherPrefixes {
    pub const ALL: Self = Self([u8::MAX; 1 << 13]);

    #[inline(always)]
    pub fn contains<A: Address>(&self, address: &A) -> bool {
        let prefix = Self::prefix_of(address);
        self.0[usize::from(prefix >> 3)] >> (prefix & 7) & 1 != 0
    }

    /// Removes all addresses from `first` to `last`. Returns whether any was there.
    pub fn remove<A: Address>(&mut self, first: &A, last: &A) -> bool {
        (Self::prefix_of(first)..=Self::prefix_of(last)).fold(false, |was_there, prefix| {
            let (byte, bit) = (&mut self.0[usize::from(prefix >> 3)], 1 << (prefix & 7));
            (core::mem::replace(byte, *byte & !bit) & bit != 0) | was_there
        })
    }

    #[inline(always)]
    fn prefix_of<A: Address>(address: &A) -> u16 {
        (u32::from_be(address.words().first().copied().unwrap_or(0)) >> 16) as u16
    }
}

/// The values in the map of ranges.
pub mod range {
    pub const NONE: u32 = 0;
    /// Under device 0, the install settings close the range. Under a network's device, that network
    /// excludes the range from masquerade.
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

#[deprecated(note = "use `PeerEntry`, in which `stamp` is `config_hash`")]
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peer<A> {
    pub id: u64,
    pub policy: u64,
    pub stamp: u64,
    pub slot: u32,
    pub device: u32,
    pub mtu: u32,
    pub flags: u32,
    pub gateway: A,
    pub padding: A,
}

#[expect(deprecated)]
impl<A: Address> Peer<A> {
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    pub fn is_kept_from(&self, to: A, purpose: Purpose) -> bool {
        let entry = PeerEntry { flags: self.flags, gateway: self.gateway, ..PeerEntry::default() };
        entry.is_kept_from(to, purpose)
    }
}

#[deprecated(note = "use `PeerLimits`, in which `stamp` is `config_hash`")]
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub id: u64,
    pub stamp: u64,
    pub upload: Rate,
    pub download: Rate,
    pub flows: u64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{V4, V6};

    fn is_closed<A: Address>(flags: u32, gateway: &str, to: &str, purpose: Purpose) -> bool {
        let [gateway, to] = [gateway, to].map(|text| A::from_ip(text.parse().unwrap()).unwrap());
        PeerEntry { flags, gateway, ..PeerEntry::default() }.is_kept_from(to, purpose)
    }

    #[test]
    fn the_gateway_answers_pings_and_dns_only_if_it_is_the_peers_resolver() {
        let is_closed = |flags, purpose| is_closed::<V4>(flags, "10.8.0.1", "10.8.0.1", purpose);
        assert!(!is_closed(0, Purpose::Icmp) && !is_closed(0, Purpose::LaterFragment));
        assert!(is_closed(0, Purpose::Dns) && !is_closed(flag::GATEWAY_DNS, Purpose::Dns));
        assert!(is_closed(flag::GATEWAY_DNS, Purpose::Other));
    }

    #[test]
    fn link_local_addresses_are_open_for_dns_only_and_unroutable_ones_never() {
        let v4 = |to| [Purpose::Dns, Purpose::Other].map(|p| is_closed::<V4>(0, "10.8.0.1", to, p));
        let v6 = |to| [Purpose::Dns, Purpose::Other].map(|p| is_closed::<V6>(0, "fd00::1", to, p));
        assert_eq!([v4("203.0.113.5"), v6("2001:db8::5")], [[false, false]; 2]);
        assert_eq!([v4("169.254.20.10"), v6("fe80::1")], [[false, true]; 2]);
        assert_eq!([v4("127.0.0.1"), v4("224.0.0.251"), v6("::1"), v6("ff02::1")], [[true; 2]; 4]);
    }

    #[test]
    fn a_burst_covers_a_retransmission_timeout_and_the_largest_packet() {
        let rate = |bits: u64| Rate::of(bits.try_into().unwrap());
        assert_eq!(rate(8_000_000).time_for(1_000_000), SECOND);
        assert_eq!(rate(8_000_000).burst, 250 * MILLISECOND);
        assert_eq!(rate(80_000).burst, rate(80_000).time_for(64 << 10));
    }

    #[test]
    fn removing_a_range_removes_every_prefix_that_it_touches_and_no_other() {
        let (mut others, v4) = (OtherPrefixes::ALL, |text: &str| V4::new(text.parse().unwrap()));
        assert!(others.remove(&v4("10.8.0.0"), &v4("10.15.255.255")));
        assert!(!others.remove(&v4("10.9.0.2"), &v4("10.9.0.2")));
        let found = ["10.7.255.255", "10.8.0.0", "10.15.3.1", "10.16.0.0"]
            .map(|text| others.contains(&v4(text)));
        assert_eq!(found, [true, false, false, true]);
    }
}
