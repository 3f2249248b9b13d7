//! The values of the maps that are keyed by a device's index.

use crate::address::Address;

/// Maps a pool to the range that stands for it on the node. The key is the index of the network's
/// device.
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

/// A device that peers' packets may leave by, keyed by its index.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Uplink<A> {
    /// The source address that masqueraded packets get on this device, unless the map of sources
    /// has another.
    pub address: A,
    /// 1 if the device can send a packet that has no route attached. A redirected packet has none.
    pub takes_redirects: u32,
    pub mtu: u32,
}

/// A prefix in the map of sources, whose values are the addresses that new flows get. The
/// unspecified address means that they are not masqueraded. The prefix length counts the devices'
/// bits too.
///
/// Under two zero devices, the map has each address of the node.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SourceKey<A> {
    /// The device of the peer's network, since routing rules may differ between networks.
    pub tunnel: u32,
    pub uplink: u32,
    pub destination: A,
}

impl<A> SourceKey<A> {
    pub const DEVICE_BITS: u32 = 64;
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;
}
