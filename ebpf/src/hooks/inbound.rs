//! From the world back to a peer.

use wgnode_abi::flow::NODE;
use wgnode_abi::{Counter, Peer};

use super::{errors, peer_at};
use crate::family::Family;
use crate::maps::{self, Fragments, entry};
use crate::nat::{self, Way};
use crate::packet::{End, Kind, Packet, Piece};
use crate::skb::{self, Skb};
use crate::{Action, Outcome, direct};

/// How long after a reply's first fragment the others are still sent after it.
const FRAGMENT_SECONDS: u32 = 5;

/// Uplink ingress: undoes the masquerade on an exact tuple, then the direct path.
#[inline(never)]
pub fn from_uplink<A: Family>(skb: Skb, link_header: u32) -> Outcome {
    // A tagged packet comes by again on its VLAN's device.
    let is_tagged = skb.has_vlan_tag() != 0 && skb.vlan_tag() & 0xfff != 0;
    let mut packet = Packet::<A>::at(link_header);
    if is_tagged || packet.read(skb).is_none() {
        return Ok(Action::Pass);
    }
    if packet.piece == Piece::Later {
        return later_fragment(skb, &packet);
    }
    if packet.kind == Kind::IcmpError {
        return errors::inbound(skb, &packet);
    }
    let reply = &packet.tuple;
    let owner = if nat::is_nat_port(reply.destination_port) { nat::owner(reply) } else { None };
    let flow = owner.as_ref().and_then(|owner| nat::answered(owner, reply));
    let (Some(owner), Some(flow)) = (owner, flow) else {
        if packet.piece == Piece::First {
            // An earlier packet for a peer may have had this fragment id.
            A::fragments().remove(packet.fragment_key()).ok();
        }
        return Ok(Action::Pass);
    };

    let now = skb::now();
    if flow.peer != NODE {
        let peer = peer_at(&owner.address).filter(|peer| peer.id == flow.peer);
        if direct::admits(skb, &packet, peer.ok_or(Counter::PeerGone)?, flow, Way::Inbound, now) {
            packet.rewrite(skb, End::Destination, owner.address, owner.port, 1)?;
            return direct::send(skb, flow, Way::Inbound);
        }
        maps::count(Counter::Translated);
    }
    nat::note(flow, Way::Inbound, &packet, now);
    if packet.piece == Piece::First {
        let rest =
            Fragments { address: owner.address, until: nat::seconds(now) + FRAGMENT_SECONDS };
        A::fragments().insert(packet.fragment_key(), rest, 0).ok();
    }
    if flow.peer != NODE || owner.port != reply.destination_port {
        packet.rewrite(skb, End::Destination, owner.address, owner.port, 0)?;
    }
    Ok(Action::Pass)
}

#[inline(always)]
fn later_fragment<A: Family>(skb: Skb, packet: &Packet<A>) -> Outcome {
    if let Some(rest) = entry(A::fragments().get_ptr_mut(packet.fragment_key()))
        && nat::seconds(skb::now()) <= rest.until
    {
        packet.rewrite(skb, End::Destination, rest.address, 0, 0)?;
    }
    Ok(Action::Pass)
}

/// WireGuard egress: the far hook of replies.
#[inline(never)]
pub fn to_peer<A: Family>(skb: Skb) -> Outcome {
    let mut packet = Packet::<A>::at(0);
    if skb.was_redirected() || packet.read(skb).is_none() {
        return Ok(Action::Pass);
    }
    let key = packet.tuple.reversed();
    if packet.has_flow()
        && let Some(flow) = nat::flow(&key)
    {
        if peer_at(&key.source).is_some_and(|peer| peer.flags & Peer::<A>::DIRECT_PATH != 0) {
            direct::crossed(skb, &packet, &key, flow, Way::Inbound);
        }
    } else if peer_at(&packet.tuple.source).is_some_and(|sender| sender.device != skb.device()) {
        return Err(Counter::OtherNetwork);
    }
    Ok(Action::Pass)
}
