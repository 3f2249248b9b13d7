//! Networks that share a pool. The node's routes and conntrack cannot tell two peers at one address
//! apart, so the later network's addresses are swapped, without state, at its WireGuard hooks.

use wgnode_abi::{Alias, Counter};

use crate::family::Family;
use crate::maps::entry;
use crate::packet::{End, Kind, Packet};
use crate::skb::Skb;

/// The alias of the network on `device`, if it has one. IPv6 pools have none, and no such code.
#[inline(always)]
pub fn of<A: Family>(device: u32) -> Option<&'static Alias<A>> {
    if A::VERSION == 4 {
        entry(A::aliases().get_ptr_mut(device)).map(|alias| &*alias)
    } else {
        None
    }
}

/// Moves every address of the packet that is in `alias.from` to `alias.to`, in a quoted header too.
#[inline(always)]
pub fn swap<A: Family>(skb: Skb, alias: &Alias<A>) -> Result<(), Counter> {
    swap_end(skb, alias, End::Source)?;
    swap_end(skb, alias, End::Destination)
}

/// Reads the headers anew, since a rewrite builds on the checksum that the last one left.
#[inline(never)]
fn swap_end<A: Family>(skb: Skb, alias: &Alias<A>, end: End) -> Result<(), Counter> {
    let mut packet = Packet::<A>::at(0);
    packet.read(skb).filter(|()| packet.kind != Kind::Malformed).ok_or(Counter::Malformed)?;
    let mut quoted = packet.quoted();
    if packet.kind == Kind::IcmpError && quoted.read(skb).is_some() && quoted.has_flow() {
        packet.rewrite_quoted(
            skb,
            &quoted,
            end,
            alias.apply(quoted.address(end)),
            quoted.port(end),
        )?;
    }
    packet.rewrite(skb, end, alias.apply(packet.address(end)), packet.port(end))
}
