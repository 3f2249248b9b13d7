//! ICMP errors, which belong to the flow of the packet that they quote (RFC 5508).

use wgnode_abi::flow::NODE;
use wgnode_abi::{Counter, PeerEntry};

use crate::action::{Action, Outcome};
use crate::packet::{End, Family, Packet};
use crate::peers::peer_at;
use crate::skb::Skb;
use crate::{nat, policy, source};

/// Translates an error about a reply. It comes from the peer (`sender`) or from the node itself, as
/// "fragmentation needed" does.
#[inline(never)]
pub fn outbound<A: Family>(skb: Skb, error: &Packet<A>, sender: Option<&PeerEntry<A>>) -> Outcome {
    let mut quoted = error.quoted();
    let is_valid = quoted.read_inline(skb).is_some()
        && quoted.has_flow()
        && quoted.tuple.source.same(&error.tuple.destination);
    let flow = if is_valid { nat::flow(&quoted.tuple.reversed()) } else { None };
    // A peer, or a router behind it, may send errors only about that peer's own flows.
    let Some(flow) = flow.filter(|flow| sender.is_none_or(|peer| peer.id == flow.peer)) else {
        let to = &error.tuple.destination;
        let may_leave = sender.is_none_or(|peer| {
            policy::keeps_address(peer, to)
                || source::towards(peer.device, skb.device(), to)
                    .is_some_and(source::is_unspecified)
        });
        return if may_leave { Ok(Action::Pass) } else { Err(Counter::NoFlow) };
    };
    if flow.peer == NODE && was_translated_above(skb, &quoted) {
        return Ok(Action::Pass);
    }
    error.rewrite_quoted(skb, &quoted, End::Destination, flow.address, flow.port)?;
    if sender.is_some() {
        error.rewrite(skb, End::Source, flow.address, 0)?;
    }
    Ok(Action::Pass)
}

/// Whether the error was already translated on an upper device, such as a VLAN on this one.
#[inline(always)]
fn was_translated_above<A: Family>(skb: Skb, quoted: &Packet<A>) -> bool {
    nat::owner(&quoted.tuple).is_some_and(|owner| owner.uplink != skb.device())
}

/// Translates an error about a packet that was masqueraded on its way out.
#[inline(never)]
pub fn inbound<A: Family>(skb: Skb, error: &Packet<A>) -> Outcome {
    let mut quoted = error.quoted();
    if quoted.read_inline(skb).is_none()
        || !quoted.has_flow()
        || !quoted.tuple.source.same(&error.tuple.destination)
    {
        return Ok(Action::Pass);
    }
    let reply = quoted.tuple.reversed();
    let Some(owner) = nat::owner(&reply) else { return Ok(Action::Pass) };
    let Some(flow) = nat::answered(owner, &reply) else { return Ok(Action::Pass) };
    if flow.peer != NODE && peer_at(&owner.address).is_none_or(|peer| peer.id != flow.peer) {
        return Err(Counter::PeerGone);
    }
    error.rewrite_quoted(skb, &quoted, End::Source, owner.address, owner.port)?;
    error.rewrite(skb, End::Destination, owner.address, 0)?;
    Ok(Action::Pass)
}
