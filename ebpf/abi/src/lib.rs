//! What the eBPF programs and the agent share.
//!
//! These layouts outlive the agent in pinned maps. aya does not check a pinned map's layout, so any
//! change to a key or a value needs a new name for its map. No type here has implicit
//! padding: the kernel hashes and copies every byte.

#![no_std]

mod address;
mod counter;
pub mod flow;
pub mod policy;

pub use address::{Address, V4, V6};
pub use counter::Counter;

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
    pub const FLOWS: u32 = 131_072;
    pub const APPROVALS: u32 = 16_384;
    pub const POLICY: u32 = 1 << 20;
}

/// What the programs know of a peer, under its address as the node knows it, or under a prefix
/// behind it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer<A> {
    /// Tells this peer from an earlier holder of the address. Never [`flow::NODE`].
    pub id: u64,
    /// The first table of its policy, or [`policy::UNRESTRICTED`].
    pub policy: u64,
    /// The index of its network's device.
    pub device: u32,
    pub flags: u32,
    /// The gateway's address in its network.
    pub gateway: A,
    pub padding: A,
}

impl<A> Peer<A> {
    /// Its flows may take the direct path.
    pub const DIRECT_PATH: u32 = 1;
    /// The gateway's address is one of its DNS servers.
    pub const GATEWAY_DNS: u32 = 2;
    /// Its network has an [`Alias`].
    pub const ALIASED: u32 = 4;
    /// This entry is for a prefix behind the peer, to which others may open connections.
    pub const SITE: u32 = 8;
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
    plain_data!(V4, V6, policy::PolicyKey, flow::Approval);
    plain_data_of_any_family!(
        Peer<A>,
        Alias<A>,
        Uplink<A>,
        flow::Tuple<A>,
        flow::Flow<A>,
        flow::Owner<A>
    );
}

#[cfg(test)]
mod tests {
    use super::flow::*;
    use super::*;

    /// Each size is the sum of the fields. If one changes, rename the map that holds the type.
    #[test]
    fn pinned_layouts_keep_their_sizes_and_have_no_padding() {
        assert_eq!([size_of::<Peer<V4>>(), size_of::<Peer<V6>>()], [32, 56]);
        assert_eq!([size_of::<Uplink<V4>>(), size_of::<Uplink<V6>>()], [8, 20]);
        assert_eq!([size_of::<Tuple<V4>>(), size_of::<Tuple<V6>>()], [16, 40]);
        assert_eq!([size_of::<Owner<V4>>(), size_of::<Owner<V6>>()], [16, 28]);
        assert_eq!([size_of::<Flow<V4>>(), size_of::<Flow<V6>>()], [136, 160]);
        assert_eq!([size_of::<Approval>(), size_of::<policy::PolicyKey>()], [16, 28]);
    }
}
