//! Looks up peers and the WireGuard devices of their networks.

use aya_ebpf::maps::lpm_trie::Key;
use wgnode_abi::PeerEntry;

use crate::maps::{TUNNELS, entry};
use crate::packet::Family;

/// The peer that has `address`, or else the peer whose site contains it.
#[inline(always)]
pub fn peer_at<A: Family>(address: &A) -> Option<&'static PeerEntry<A>> {
    let behind_a_peer = || A::sites().get(Key::new(8 * size_of::<A>() as u32, *address));
    entry(A::peers().get_ptr_mut(address)).map(|peer| &*peer).or_else(behind_a_peer)
}

/// Whether `address` may be a peer's. This takes no call into the kernel.
#[inline(always)]
pub fn may_be_a_peers<A: Family>(address: &A) -> bool {
    !A::others().get(0).is_some_and(|others| others.contains(address))
}

#[inline(always)]
pub fn is_tunnel(device: u32) -> bool {
    device != 0 && TUNNELS.get_ptr(device).is_some()
}
