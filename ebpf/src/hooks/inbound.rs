//! From the world back to a peer.

use wgnode_abi::flow::NODE;
use wgnode_abi::{Counter, Peer, protocol};

use super::{errors, fragments, peer_at};
use crate::family::Family;
use crate::maps;
use crate::nat::{self, Way};
use crate::packet::{ACK, End, Kind, Packet, Piece, SYN};
use crate::skb::{self, Skb};
use crate::{Action, Outcome, alias, direct};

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
        if let Some(address) = fragments::follow(&packet) {
            packet.rewrite(skb, End::Destination, *address, 0, 0)?;
        }
        return Ok(Action::Pass);
    }
    if packet.kind == Kind::IcmpError {
        return errors::inbound(skb, &packet);
    }
    let reply = &packet.tuple;
    let owner = if nat::is_nat_port(reply.destination_port) { nat::owner(reply) } else { None };
    let flow = owner.as_ref().and_then(|owner| nat::answered(owner, reply));
    let (Some(owner), Some(flow)) = (owner, flow) else {
        fragments::lead(&packet, None);
        return Ok(Action::Pass);
    };

    let now = skb::now();
    if flow.peer != NODE {
        let peer = peer_at(&owner.address).filter(|peer| peer.id == flow.peer);
        let peer = peer.ok_or(Counter::PeerGone)?;
        if direct::admits(skb, &packet, peer, flow, Way::Inbound, now) {
            let alias = if peer.flags & Peer::<A>::ALIASED != 0 {
                alias::of::<A>(peer.device)
            } else {
                None
            };
            let address =
                alias.map_or(owner.address, |alias| alias.reversed().apply(owner.address));
            packet.rewrite(skb, End::Destination, address, owner.port, 1)?;
            return direct::send(skb, flow, Way::Inbound);
        }
        maps::count(Counter::Translated);
    }
    nat::note(flow, Way::Inbound, &packet, now);
    fragments::lead(&packet, Some(&owner.address));
    if flow.peer != NODE || owner.port != reply.destination_port {
        packet.rewrite(skb, End::Destination, owner.address, owner.port, 0)?;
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
    let peer = peer_at(&key.source);
    let flags = peer.map_or(0, |peer| peer.flags);
    let flow = if packet.has_flow() { nat::flow(&key) } else { None };
    match (flow.filter(|flow| peer.is_some_and(|peer| peer.id == flow.peer)), peer) {
        (Some(flow), _) if flow.is_untranslated(&key) => {
            nat::note(flow, Way::Inbound, &packet, skb::now())
        }
        (Some(flow), _) if flags & Peer::<A>::DIRECT_PATH != 0 => {
            direct::crossed(skb, &packet, &key, flow, Way::Inbound)
        }
        (Some(_), _) | (None, None) => {}
        (None, Some(peer)) => match peer_at(&packet.tuple.source) {
            Some(sender) if sender.device != skb.device() => return Err(Counter::OtherNetwork),
            None if flags & Peer::<A>::SITE != 0 && may_open_a_flow(skb, &packet) => {
                nat::open_untranslated(&key, peer.id)?
            }
            _ => {}
        },
    }
    if flags & Peer::<A>::ALIASED != 0
        && let Some(alias) = alias::of::<A>(skb.device())
    {
        alias::swap(skb, &alias.reversed())?;
    }
    Ok(Action::Pass)
}

/// The node's own packets need no flow, since their replies leave by no uplink.
#[inline(always)]
fn may_open_a_flow<A: Family>(skb: Skb, packet: &Packet<A>) -> bool {
    let is_opening = match packet.kind {
        Kind::Ports => !packet.tuple.is(protocol::TCP) || packet.tcp_flags & (SYN | ACK) == SYN,
        kind => kind == Kind::EchoRequest,
    };
    is_opening && skb.arrived_on() != 0
}
