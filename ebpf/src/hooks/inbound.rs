//! From the world back to a peer.

use wgnode_abi::flow::{NODE, Way};
use wgnode_abi::peer::flag;
use wgnode_abi::{Counter, PeerEntry, protocol};

use super::{errors, fragments, is_tunnel, peer_at};
use crate::family::Family;
use crate::packet::{ACK, End, Kind, Packet, Piece, SYN};
use crate::skb::{self, Skb};
use crate::{Action, Outcome, alias, direct, limit, maps, nat};

/// Uplink ingress: the direct path, or else undoes the masquerade on an exact tuple.
#[inline(never)]
pub fn from_uplink<A: Family>(skb: Skb, link_header: u32, slot: &mut u32) -> Outcome {
    // A tagged packet comes by again on its VLAN's device.
    let is_tagged = skb.has_vlan_tag() != 0 && skb.vlan_tag() & 0xfff != 0;
    let mut packet = Packet::<A>::at(link_header);
    if is_tagged || packet.read(skb).is_none() {
        return Ok(Action::Pass);
    }
    if let Action::Redirect = direct::attempt(skb, &packet, Way::Inbound, slot)? {
        return Ok(Action::Redirect);
    }
    if packet.piece == Piece::Later {
        if let Some(address) = fragments::follow(&packet) {
            packet.rewrite(skb, End::Destination, *address, 0)?;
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

    if flow.peer != NODE {
        *slot = peer_at(&owner.address)
            .filter(|peer| peer.id == flow.peer)
            .ok_or(Counter::PeerGone)?
            .slot;
        if packet.tcp_flags & SYN != 0
            && let Some(uplink) = maps::entry(A::uplinks().get_ptr_mut(owner.uplink))
        {
            packet.clamp_mss(skb, uplink.mtu);
        }
    }
    nat::note(flow, Way::Inbound, &packet, skb::now());
    fragments::lead(&packet, Some(&owner.address));
    if flow.peer != NODE || owner.port != reply.destination_port {
        packet.rewrite(skb, End::Destination, owner.address, owner.port)?;
    }
    Ok(Action::Pass)
}

/// WireGuard egress: keeps peers apart, applies the download limit, and is the far hook of replies.
#[inline(never)]
pub fn to_peer<A: Family>(skb: Skb, link_header: u32, slot: &mut u32) -> Outcome {
    let mut packet = Packet::<A>::at(link_header);
    if packet.read(skb).is_none() {
        return Ok(Action::Pass);
    }
    // The device tells who sent it even after a Service has changed its source. But the kernel forgets
    // the device when it fragments again what conntrack has put together.
    let from = match skb.arrived_on() {
        0 if packet.piece != Piece::Whole => {
            peer_at(&packet.tuple.source).map_or(0, |sender| sender.device)
        }
        device => device,
    };
    let is_from_a_peer = is_tunnel(from);
    let Some(peer) = peer_at(&packet.tuple.destination) else {
        // One that gets no traffic may still be on the WireGuard device.
        return if is_from_a_peer { Err(Counter::PeerGone) } else { Ok(Action::Pass) };
    };
    *slot = peer.slot;
    if is_from_a_peer && from != peer.device {
        return Err(Counter::OtherNetwork);
    }
    if is_from_a_peer && peer.has(flag::ISOLATED) {
        return Err(Counter::Isolated);
    }
    limit::police(peer, Way::Inbound, skb.len())?;
    packet.clamp_mss(skb, peer.mtu);
    // The replies to the node's own packets leave by no uplink.
    let is_from_outside = from != 0 && !is_from_a_peer;
    if is_from_outside && peer.has(flag::SITE) {
        to_site(&packet, peer)?;
    }
    if peer.has(flag::ALIASED)
        && let Some(alias) = alias::of::<A>(peer.device)
    {
        let back = alias.reversed();
        alias::swap(skb, &back)?;
        packet.tuple.destination = back.apply(packet.tuple.destination);
    }
    if is_from_outside && peer.has(flag::DIRECT_PATH) {
        direct::allowed(skb, &packet, peer, Way::Inbound);
        direct::crossed(skb, &packet, Way::Inbound);
    }
    maps::count(Counter::Kernel);
    Ok(Action::Pass)
}

/// Follows the connections that are opened to a site, whose replies must leave as they are.
#[inline(never)]
fn to_site<A: Family>(packet: &Packet<A>, peer: &PeerEntry<A>) -> Result<(), Counter> {
    let is_opening = match packet.kind {
        Kind::Ports => !packet.tuple.is(protocol::TCP) || packet.tcp_flags & (SYN | ACK) == SYN,
        Kind::EchoRequest => true,
        Kind::EchoReply => false,
        _ => return Ok(()),
    };
    let key = packet.tuple.reversed();
    match nat::flow(&key).filter(|flow| flow.peer == peer.id) {
        Some(flow) if flow.is_untranslated(&key) => {
            nat::note(flow, Way::Inbound, packet, skb::now())
        }
        None if is_opening => nat::open_untranslated(&key, peer.id, peer.slot)?,
        _ => {}
    }
    Ok(())
}
