//! The four places at which a packet meets wgnode, in the order of a request and its reply.
//!
//! Each sets `slot` once it knows the packet's peer, so that a drop is counted as that peer's.

mod errors;
mod fragments;
mod inbound;
mod outbound;

use aya_ebpf::maps::lpm_trie::Key;
use wgnode_abi::PeerEntry;

pub use self::inbound::{from_uplink, to_peer};
pub use self::outbound::{from_peer, to_uplink};
use crate::family::Family;
use crate::maps::{TUNNELS, entry};

#[inline(always)]
fn peer_at<A: Family>(address: &A) -> Option<&'static PeerEntry<A>> {
    let behind_a_peer = || A::sites().get(Key::new(8 * size_of::<A>() as u32, *address));
    entry(A::peers().get_ptr_mut(address)).map(|peer| &*peer).or_else(behind_a_peer)
}

#[inline(always)]
fn is_tunnel(device: u32) -> bool {
    device != 0 && TUNNELS.get_ptr(device).is_some()
}
