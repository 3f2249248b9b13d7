//! Answers a packet that policy rejects, so that the client fails at once and does not time out.

use wgnode_abi::Counter;

use crate::action::Action;
use crate::packet::checksum::Sum;
use crate::packet::{Family, Fragment, Kind, Packet, SHORT_TRANSPORT_HEADER};
use crate::skb::Skb;

/// Enough of the rejected packet for the longest IPv4 header and the ports.
const QUOTED_WORDS: usize = 18;

/// Turns the packet into "port unreachable". The answer comes from the denied destination, since a
/// split-tunnel client discards one from an address outside its AllowedIPs.
#[inline(never)]
pub fn reject<A: Family>(skb: Skb, packet: &Packet<A>) -> Action {
    // RFC 1812, section 4.3.2.7: no error about an error or a later fragment.
    let may_answer = packet.kind != Kind::IcmpError && packet.fragment != Fragment::Later;
    match may_answer && rewrite_as_unreachable(skb, packet).is_ok() {
        true => skb.redirect(skb.device()),
        false => Action::Discard,
    }
}

/// Moves the start of the packet to the offset `to`, where the ICMP error quotes it, and returns
/// its sum. It moves in chunks, since the stack has no room for all of it.
#[inline(always)]
fn move_quote(skb: Skb, to: u32) -> Result<u32, Counter> {
    const CHUNK: usize = 3;
    let mut sum = Sum::ZERO;
    // Last to first, so that none is overwritten before it has moved.
    for chunk in (0..QUOTED_WORDS / CHUNK).rev() {
        let offset = (4 * CHUNK * chunk) as u32;
        let words: [u32; CHUNK] = skb.load(offset).ok_or(Counter::RewriteFailed)?;
        skb.store(to + offset, &words, 0)?;
        sum = sum.and(Sum::of(&words));
    }
    Ok(sum.folded())
}

#[inline(always)]
fn rewrite_as_unreachable<A: Family>(skb: Skb, packet: &Packet<A>) -> Result<(), Counter> {
    let header = size_of::<A::Header>() as u32;
    let payload = SHORT_TRANSPORT_HEADER + 4 * QUOTED_WORDS as u32;
    skb.resize(header + payload)?;
    let quote = move_quote(skb, header + SHORT_TRANSPORT_HEADER)?;

    let (from, to) = (packet.tuple.destination, packet.tuple.source);
    let type_and_code = u16::from_ne_bytes(A::PORT_UNREACHABLE);
    let mut sum = Sum::of(&[quote, type_and_code.into()]);
    if A::ICMP_COVERS_ADDRESSES {
        let rest = [payload.to_be(), u32::from(A::ICMP).to_be()];
        sum = sum.and(Sum::of(from.words())).and(Sum::of(to.words())).and(Sum::of(&rest));
    }
    skb.store(header, &[type_and_code, sum.checksum(), 0, 0], 0)?;
    skb.store(0, &A::icmp_header(from, to, payload as u16), 0)
}
