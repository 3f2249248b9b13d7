//! From a peer to the world.

use wgnode_abi::flow::{NODE, Tuple};
use wgnode_abi::policy::UNRESTRICTED;
use wgnode_abi::{Counter, Peer, Uplink};

use super::{errors, fragments, peer_at};
use crate::family::Family;
use crate::maps::{self, entry};
use crate::nat::{self, Way};
use crate::packet::{ACK, End, Kind, Packet, Piece, RST, SYN};
use crate::reject::reject;
use crate::skb::{self, Skb};
use crate::{Action, Outcome, alias, direct, policy};

/// WireGuard ingress: policy, then the direct path.
#[inline(never)]
pub fn from_peer<A: Family>(skb: Skb) -> Outcome {
    let mut packet = Packet::<A>::at(0);
    packet.read(skb).ok_or(Counter::Malformed)?;
    let sender = |address: &A| peer_at(address).filter(|peer| peer.device == skb.device());
    // Only a network with an alias pays for looking it up.
    let (peer, alias) = match sender(&packet.tuple.source) {
        Some(peer) if peer.flags & Peer::<A>::ALIASED == 0 => (peer, None),
        _ => {
            let alias = alias::of::<A>(skb.device()).ok_or(Counter::UnknownPeer)?;
            (sender(&alias.apply(packet.tuple.source)).ok_or(Counter::UnknownPeer)?, Some(alias))
        }
    };
    if packet.kind == Kind::Malformed {
        return Err(Counter::Malformed);
    }
    // Under its alias an address would be reached past the rules that name it.
    let is_to_alias = alias.is_some_and(|alias| alias.reversed().covers(packet.tuple.destination));
    if is_to_alias || policy::is_closed(&packet, peer) {
        return Err(Counter::ClosedAddress);
    }
    if peer.policy != UNRESTRICTED && !policy::accepts(&packet, peer.policy) {
        return reject(skb, &packet, peer.id);
    }
    let source = alias.map_or(packet.tuple.source, |alias| alias.apply(packet.tuple.source));
    if packet.kind == Kind::Ports
        && let Some(flow) = nat::flow(&Tuple { source, ..packet.tuple })
        && flow.peer == peer.id
        && direct::admits(skb, &packet, peer, flow, Way::Outbound, skb::now())
    {
        packet.rewrite(skb, End::Source, flow.address, flow.port, 1)?;
        return direct::send(skb, flow, Way::Outbound);
    }
    if let Some(alias) = alias {
        alias::swap(skb, alias)?;
    }
    Ok(Action::Pass)
}

/// Uplink egress: masquerade, if the source is still a peer's address.
#[inline(never)]
pub fn to_uplink<A: Family>(skb: Skb, link_header: u32) -> Outcome {
    let mut packet = Packet::<A>::at(link_header);
    if skb.was_redirected() || packet.read(skb).is_none() {
        return Ok(Action::Pass);
    }
    let peer = peer_at(&packet.tuple.source);
    if packet.kind == Kind::IcmpError {
        return errors::outbound(skb, &packet, peer);
    }
    if peer.is_none() && !(packet.has_flow() && nat::is_nat_port(packet.tuple.source_port)) {
        return Ok(Action::Pass);
    }
    match (peer, entry(A::uplinks().get_ptr_mut(skb.device()))) {
        (Some(peer), Some(uplink)) => masquerade(skb, &packet, peer, uplink),
        (Some(_), None) => Err(Counter::NoSourceAddress),
        (None, Some(uplink)) if uplink.address.same(&packet.tuple.source) => {
            make_room(skb, &packet)
        }
        (None, _) => Ok(Action::Pass),
    }
}

#[inline(always)]
fn masquerade<A: Family>(
    skb: Skb,
    packet: &Packet<A>,
    peer: &Peer<A>,
    uplink: &Uplink<A>,
) -> Outcome {
    if packet.piece == Piece::Later {
        packet.rewrite(
            skb,
            End::Source,
            *fragments::follow(packet).unwrap_or(&uplink.address),
            0,
            0,
        )?;
        return Ok(Action::Pass);
    }
    if !packet.has_flow() {
        let is_malformed = packet.kind == Kind::Malformed;
        return Err(if is_malformed { Counter::Malformed } else { Counter::UnsupportedProtocol });
    }
    let key = &packet.tuple;
    let flow = match nat::flow(key) {
        Some(flow) if flow.peer == peer.id && flow.address.same(&uplink.address) => flow,
        Some(flow) if flow.peer == peer.id && flow.is_untranslated(key) => {
            nat::note(flow, Way::Outbound, packet, skb::now());
            fragments::lead(packet, Some(&key.source));
            return Ok(Action::Pass);
        }
        _ => {
            let is_answer = packet.kind == Kind::EchoReply
                || packet.tcp_flags & RST != 0
                || packet.tcp_flags & (SYN | ACK) == SYN | ACK;
            if is_answer {
                return Err(Counter::NoFlow);
            }
            nat::open(key, peer.id, &uplink.address, skb.device())?;
            nat::flow(key).ok_or(Counter::TableFull)?
        }
    };
    nat::note(flow, Way::Outbound, packet, skb::now());
    fragments::lead(packet, None);
    if peer.flags & Peer::<A>::DIRECT_PATH != 0
        && uplink.takes_redirects != 0
        && skb.arrived_on() == peer.device
    {
        direct::crossed(skb, packet, key, flow, Way::Outbound);
    }
    packet.rewrite(skb, End::Source, flow.address, flow.port, 0)?;
    maps::count(Counter::Translated);
    Ok(Action::Pass)
}

/// The node uses a port of ours, as netfilter's own NAT does at random. Its flow is entered, so that
/// no peer gets that port. If a peer has it already, the node's flow is moved to another.
#[inline(always)]
fn make_room<A: Family>(skb: Skb, packet: &Packet<A>) -> Outcome {
    let key = &packet.tuple;
    // What was translated on a VLAN or the like passes here again on the device beneath it.
    if nat::owner(&key.reversed()).is_some_and(|owner| owner.uplink != skb.device()) {
        return Ok(Action::Pass);
    }
    // The node's packet is never dropped for want of an entry.
    if (nat::flow(key).is_some() || nat::open(key, NODE, &key.source, skb.device()).is_ok())
        && let Some(flow) = nat::flow(key)
    {
        nat::note(flow, Way::Outbound, packet, skb::now());
        if flow.port != key.source_port {
            packet.rewrite(skb, End::Source, flow.address, flow.port, 0)?;
        }
    }
    Ok(Action::Pass)
}
