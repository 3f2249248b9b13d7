//! What the eBPF programs and the agent share.
//!
//! These layouts outlive the agent in pinned maps. aya does not check a pinned map's layout, so any
//! change to a key or a value needs a new name for its map. No type here has implicit
//! padding: the kernel hashes and copies every byte.

#![no_std]

mod address;
mod counter;
pub mod flow;
pub mod lease;
pub mod peer;
pub mod policy;

pub use address::{Address, V4, V6};
pub use counter::{Counter, DropKey, Drops};
pub use peer::PeerEntry;

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

pub mod protocol {
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ICMPV6: u8 = 58;
}

/// How many entries the maps hold.
pub mod maps {
    pub const PEERS: u32 = 65_536;
    pub const SITES: u32 = 65_536;
    pub const UPLINKS: u32 = 4096;
    pub const RANGES: u32 = 65_536;
    /// Unless the agent is told otherwise.
    pub const FLOWS: u32 = 131_072;
    pub const LEASES: u32 = 32_768;
    pub const DROPS: u32 = 131_072;
    pub const POLICY: u32 = 1 << 20;
}

/// A pool and the range under which the node knows it, under the index of its network's device.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alias<A> {
    pub from: A,
    pub to: A,
    pub mask: A,
}

impl<A: Address> Alias<A> {
    #[inline(always)]
    pub fn covers(&self, address: A) -> bool {
        address.combine(self.mask, |word, mask| word & mask).same(&self.from)
    }

    /// Addresses outside `from` stay as they are.
    #[inline(always)]
    pub fn apply(&self, address: A) -> A {
        let xor = |a: A, b: A| a.combine(b, |a, b| a ^ b);
        if self.covers(address) { xor(xor(address, self.from), self.to) } else { address }
    }

    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self { from: self.to, to: self.from, mask: self.mask }
    }
}

/// A device that peers' packets may leave by, under its index.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Uplink<A> {
    /// The source that packets get on this device.
    pub address: A,
    /// 1 if the device can send a packet that has no route attached, as a redirected one has none.
    pub takes_redirects: u32,
    pub mtu: u32,
}

#[cfg(feature = "aya")]
mod pod {
    use super::*;

    macro_rules! plain_data {
        ($($name:ty),*) => {$(
            // SAFETY: `repr(C)` integers with no padding, so every bit pattern is a value.
            unsafe impl aya::Pod for $name {}
        )*};
    }
    macro_rules! plain_data_of_any_family {
        ($($name:ty),*) => {$(
            // SAFETY: as above, for both families; the test below checks the sizes.
            unsafe impl<A: Address> aya::Pod for $name {}
        )*};
    }
    plain_data!(V4, V6, policy::PolicyKey, peer::PeerLimits, peer::Meter, DropKey, Drops);
    plain_data_of_any_family!(
        PeerEntry<A>,
        Alias<A>,
        Uplink<A>,
        peer::RangeKey<A>,
        flow::Tuple<A>,
        flow::Flow<A>,
        flow::Owner<A>,
        lease::Lease<A>,
        lease::Approval<A>
    );
}

#[cfg(test)]
mod tests {
    use super::flow::*;
    use super::lease::*;
    use super::peer::*;
    use super::*;

    /// Each size is the sum of the fields. If one changes, rename the map that holds the type.
    #[test]
    fn pinned_layouts_keep_their_sizes_and_have_no_padding() {
        assert_eq!([size_of::<PeerEntry<V4>>(), size_of::<PeerEntry<V6>>()], [48, 72]);
        assert_eq!([size_of::<Uplink<V4>>(), size_of::<Uplink<V6>>()], [12, 24]);
        assert_eq!([size_of::<RangeKey<V4>>(), size_of::<RangeKey<V6>>()], [8, 20]);
        assert_eq!([size_of::<Tuple<V4>>(), size_of::<Tuple<V6>>()], [16, 40]);
        assert_eq!([size_of::<Owner<V4>>(), size_of::<Owner<V6>>()], [16, 28]);
        assert_eq!([size_of::<Flow<V4>>(), size_of::<Flow<V6>>()], [40, 64]);
        assert_eq!([size_of::<Lease<V4>>(), size_of::<Lease<V6>>()], [72, 96]);
        assert_eq!([size_of::<Approval<V4>>(), size_of::<Approval<V6>>()], [24, 48]);
        assert_eq!([size_of::<PeerLimits>(), size_of::<Meter>()], [56, 32]);
        assert_eq!([size_of::<DropKey>(), size_of::<Drops>()], [16, 56]);
        assert_eq!(size_of::<policy::PolicyKey>(), 28);
    }
}
