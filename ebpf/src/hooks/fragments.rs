//! Fragments after the first have no ports, so they get the address that the first one was given.
//!
//! One that arrives before the first may be the node's own, so it passes, and a copy is held. If the
//! first then turns out to be a peer's, the copies are received again.

use crate::maps::{self, FragmentAddress, HELD, HELD_COUNT, HELD_FRAGMENTS, entry};
use crate::packet::{Family, Fragment, Packet};
use crate::skb::{self, Repeat, Skb};
use crate::{nat, source};

const TIMEOUT_SECONDS: u32 = 5;

/// If this is a first fragment, records the address for the later ones. Returns whether some of
/// those are held.
#[inline(always)]
pub fn record<A: Family>(packet: &Packet<A>, address: &A) -> bool {
    packet.fragment == Fragment::First && store(packet, Some(address))
}

#[inline(never)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "copies would take scarce stack")]
fn store<A: Family>(packet: &Packet<A>, address: Option<&A>) -> bool {
    let (key, until) = (packet.fragment_key(), nat::seconds(skb::now()) + TIMEOUT_SECONDS);
    let before = entry(A::fragments().get_ptr_mut(&key));
    let are_held = before.is_some_and(|before| source::is_unspecified(&before.address));
    let address = address.copied().unwrap_or_default();
    A::fragments().insert(&key, &FragmentAddress { address, until }, 0).ok();
    are_held
}

/// For a later fragment, the address that the first one got.
#[inline(always)]
pub fn lookup<A: Family>(packet: &Packet<A>) -> Option<&'static A> {
    let recorded = entry(A::fragments().get_ptr_mut(packet.fragment_key()))?;
    (nat::seconds(skb::now()) <= recorded.until && !source::is_unspecified(&recorded.address))
        .then_some(&recorded.address)
}

/// Keeps a copy of a later fragment for the node whose first has not come.
#[inline(never)]
pub fn hold<A: Family>(skb: Skb, packet: &Packet<A>) {
    if !source::is_the_nodes(&packet.tuple.destination) {
        return;
    }
    let Some(count) = entry(HELD_COUNT.get_ptr_mut(0)) else { return };
    *count = count.wrapping_add(1);
    let Some(held) = entry(HELD.get_ptr_mut(*count % HELD_FRAGMENTS)) else { return };
    held.packet = 0;
    if let Some(length) = skb.copy_to(&mut held.bytes) {
        held.until = nat::seconds(skb::now()) + TIMEOUT_SECONDS;
        (held.length, held.packet) = (length, hash_of(skb, packet));
        store(packet, None);
    }
}

/// Receives the first fragment again, and then the held ones, which now find their address. This
/// uses the packet up.
#[inline(never)]
pub fn release<A: Family>(skb: Skb, first: &Packet<A>) {
    let mut release = Release { skb, packet: hash_of(skb, first) };
    skb.receive_again();
    skb::repeat(HELD_FRAGMENTS, &mut release, release_one);
}

struct Release {
    skb: Skb,
    packet: u32,
}

extern "C" fn release_one(cell: u64, release: &mut Release) -> Repeat {
    if let Some(held) = entry(HELD.get_ptr_mut(cell as u32))
        && held.packet == release.packet
        && nat::seconds(skb::now()) <= held.until
    {
        held.packet = 0;
        if release.skb.replace_by(&held.bytes, held.length).is_ok() {
            release.skb.receive_again();
        }
    }
    Repeat::Again
}

/// A collision is harmless: a fragment of another packet is received twice, and treated as before.
#[inline(always)]
fn hash_of<A: Family>(skb: Skb, packet: &Packet<A>) -> u32 {
    maps::hash(maps::hash(skb.device(), &[packet.fragment_id]), packet.tuple.source.words()) | 1
}
