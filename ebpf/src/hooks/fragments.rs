//! Fragments after the first have no ports, so they follow what was done with the first.

use crate::family::Family;
use crate::maps::{Fragments, entry};
use crate::packet::{Packet, Piece};
use crate::{nat, skb};

const SECONDS: u32 = 5;

/// If this is a first fragment, notes the address that the others are to get. `None` forgets what an
/// earlier packet with the same fragment id left.
#[inline(always)]
pub fn lead<A: Family>(packet: &Packet<A>, address: Option<&A>) {
    if packet.piece == Piece::First {
        note(packet, address);
    }
}

#[inline(never)]
fn note<A: Family>(packet: &Packet<A>, address: Option<&A>) {
    let (key, until) = (packet.fragment_key(), nat::seconds(skb::now()) + SECONDS);
    match address {
        Some(address) => _ = A::fragments().insert(key, Fragments { address: *address, until }, 0),
        None => _ = A::fragments().remove(key),
    }
}

/// For a later fragment, the address that the first one got.
#[inline(always)]
pub fn follow<A: Family>(packet: &Packet<A>) -> Option<&'static A> {
    let noted = entry(A::fragments().get_ptr_mut(packet.fragment_key()))?;
    (nat::seconds(skb::now()) <= noted.until).then_some(&noted.address)
}
