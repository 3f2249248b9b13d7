//! Fragments after the first have no ports, so they get the address that the first one was given.

use crate::maps::{FragmentAddress, entry};
use crate::packet::{Family, Fragment, Packet};
use crate::{nat, skb};

const TIMEOUT_SECONDS: u32 = 5;

/// If this is a first fragment, records the address for the later ones. `None` clears what an
/// earlier packet with the same fragment id recorded.
#[inline(always)]
pub fn record<A: Family>(packet: &Packet<A>, address: Option<&A>) {
    if packet.fragment == Fragment::First {
        store(packet, address);
    }
}

#[inline(never)]
fn store<A: Family>(packet: &Packet<A>, address: Option<&A>) {
    let (key, until) = (packet.fragment_key(), nat::seconds(skb::now()) + TIMEOUT_SECONDS);
    match address {
        Some(address) => {
            _ = A::fragments().insert(key, FragmentAddress { address: *address, until }, 0)
        }
        None => _ = A::fragments().remove(key),
    }
}

/// For a later fragment, the address that the first one got.
#[inline(always)]
pub fn lookup<A: Family>(packet: &Packet<A>) -> Option<&'static A> {
    let recorded = entry(A::fragments().get_ptr_mut(packet.fragment_key()))?;
    (nat::seconds(skb::now()) <= recorded.until).then_some(&recorded.address)
}
