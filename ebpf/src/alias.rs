//! Lets networks share a pool. The node's routes and conntrack cannot tell two peers with the same
//! address apart, so the WireGuard hooks map the later network's pool to an alias range,
//! statelessly.

use wgnode_abi::{Alias, Counter};

use crate::maps::entry;
use crate::packet::{End, Family, Kind, Packet};
use crate::skb::Skb;

/// The alias of the network on `device`, if it has one. Only IPv4 pools can, so this compiles to
/// nothing for IPv6.
#[inline(always)]
pub fn of<A: Family>(device: u32) -> Option<&'static Alias<A>> {
    if A::VERSION == 4 {
        entry(A::aliases().get_ptr_mut(device)).map(|alias| &*alias)
    } else {
        None
    }
}

/// Maps each address in `alias.from` to `alias.to`, also in the packet that an ICMP error quotes.
#[inline(always)]
pub fn swap<A: Family>(skb: Skb, alias: &Alias<A>) -> Result<(), Counter> {
    swap_end(skb, alias, End::Source)?;
    swap_end(skb, alias, End::Destination)
}

/// Parses the packet again, because each rewrite starts from the checksum that the last one wrote.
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
