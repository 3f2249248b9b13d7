//! The hooks for packets on their way to a peer.

use core::mem::transmute;

use wgnode_abi::flow::{NODE, Way, is_dns};
use wgnode_abi::peer::flag;
use wgnode_abi::policy::{ACCEPT, REJECT, UNRESTRICTED};
use wgnode_abi::{Counter, PeerEntry, V4, V6};

use super::{connections, errors, fragments};
use crate::action::{Action, Outcome};
use crate::hosts::{self, Access};
use crate::maps::Arrival;
use crate::packet::{End, Family, Fragment, Kind, Packet, SYN};
use crate::peers::{is_tunnel, peer_at};
use crate::skb::Skb;
use crate::{
    alias, arrival, clock, direct, failover, flow_log, limit, maps, nat, policy, resolver,
};

/// Uplink ingress: takes the direct path, or else undoes the masquerade if the 5-tuple matches a
/// flow.
#[inline(never)]
pub fn from_uplink<A: Family>(skb: Skb, link_header: u32, slot: &mut u32) -> Outcome {
    // A VLAN-tagged packet reaches this hook again, untagged, on the VLAN's device.
    let is_tagged = skb.has_vlan_tag() != 0 && skb.vlan_tag() & 0xfff != 0;
    let mut packet = Packet::<A>::at(link_header);
    if is_tagged || packet.read(skb).is_none() {
        return Ok(Action::Pass);
    }
    if let Action::Redirect = direct::try_forward(skb, &packet, Way::Inbound, slot)? {
        return Ok(Action::Redirect);
    }
    if packet.fragment == Fragment::Later {
        match fragments::lookup(&packet) {
            Some(address) if address.same(&packet.tuple.destination) => {}
            Some(address) => packet.rewrite(skb, End::Destination, *address, 0)?,
            None => fragments::hold(skb, &packet),
        }
        return Ok(Action::Pass);
    }
    if packet.kind == Kind::IcmpError {
        return errors::inbound(skb, &packet);
    }
    if packet.changes_state() {
        direct::end_reply(&packet.tuple);
    }
    let (reply, mut arrival) = (&packet.tuple, arrival::record(skb, &packet, Way::Inbound));
    let owner = if nat::is_nat_port(reply.destination_port) { nat::owner(reply) } else { None };
    let flow = owner.as_ref().and_then(|owner| nat::answered(owner, reply));
    let (Some(owner), Some(flow)) = (owner, flow) else {
        fragments::record(&packet, &reply.destination);
        return Ok(Action::Pass);
    };

    let now = clock::now();
    if let Some(arrival) = &mut arrival {
        // Most flows that get a first reply get no second one, so the first is not counted.
        arrival.is_offloadable &= flow.is_open();
    }
    if flow.peer != NODE {
        let peer =
            peer_at(&owner.address).filter(|peer| peer.id == flow.peer).ok_or(Counter::PeerGone)?;
        *slot = peer.slot;
        if peer.has(flag::REPLICATED)
            && (packet.changes_state() || !flow.is_answered())
            && !is_dns(reply.protocol, reply.source_port)
        {
            failover::note_change(reply);
        }
        if let Some(arrival) = arrival {
            arrival.set_peer(peer, owner.address, now);
            arrival.port = owner.port;
        }
        if packet.tcp_flags & SYN != 0
            && let Some(uplink) = maps::entry(A::uplinks().get_ptr_mut(owner.uplink))
        {
            packet.clamp_mss(skb, uplink.mtu);
        }
    }
    nat::note(flow, Way::Inbound, &packet, now);
    if fragments::record(&packet, &owner.address) && flow.peer != NODE {
        fragments::release(skb, &packet);
        return Ok(Action::Discard);
    }
    if flow.peer != NODE || owner.port != reply.destination_port {
        packet.translate(skb, End::Destination, owner.address, owner.port)?;
    }
    Ok(Action::Pass)
}

/// WireGuard egress: isolates peers and networks, applies policy and the download limit, and
/// activates the offload of replies.
#[inline(never)]
pub fn to_peer<A: Family>(skb: Skb, link_header: u32, slot: &mut u32) -> Outcome {
    let mut packet = Packet::<A>::at(link_header);
    if packet.read(skb).is_none() {
        return Ok(Action::Pass);
    }
    // The input device identifies the sender even after kube-proxy has changed the source address.
    // The kernel loses it when it fragments a packet that conntrack reassembled, so for a fragment
    // fall back on the source address.
    let from = match skb.arrived_on() {
        0 if packet.fragment != Fragment::Whole => {
            peer_at(&packet.tuple.source).map_or(0, |sender| sender.device)
        }
        device => device,
    };
    let (arrival, now) = (arrival::take(skb, &packet).map(|arrival| &*arrival), clock::now());
    let masqueraded = arrival.and_then(|arrival| arrival.masqueraded_peer(&packet, now));
    let is_from_a_peer = masqueraded.is_none() && is_tunnel(from);
    let Some(peer) = masqueraded.or_else(|| peer_at(&packet.tuple.destination)) else {
        // A blocked peer is missing from the maps but still on the WireGuard device, so drop what
        // is forwarded to it. The node's own packets include multicast, which is no peer's.
        return if from != 0 { Err(Counter::PeerGone) } else { Ok(Action::Pass) };
    };
    *slot = peer.slot;
    if is_from_a_peer && from != peer.device {
        return Err(Counter::OtherNetwork);
    }
    if is_from_a_peer && peer.has(flag::ISOLATED) {
        return Err(Counter::Isolated);
    }
    admit(&packet, peer, is_from_a_peer, masqueraded.is_some())?;
    limit::police(peer, Way::Inbound, skb.len(), now)?;
    packet.clamp_mss(skb, peer.mtu);
    if peer.has(flag::ALIASED)
        && let Some(alias) = alias::of::<A>(peer.device)
    {
        let back = alias.reversed();
        alias::swap(skb, &back)?;
        packet.tuple.source = back.apply(packet.tuple.source);
        packet.tuple.destination = back.apply(packet.tuple.destination);
    }
    if from == 0 && resolver::is_refusal(skb, &packet, peer) {
        return Ok(Action::Discard);
    }
    if flow_log::is_on(peer.config_hash) && !is_from_a_peer {
        log(&packet, peer, arrival.filter(|_| masqueraded.is_some()));
    }
    if packet.changes_state() {
        direct::end_flow(&packet.tuple.reversed().in_tunnel(peer.device));
    } else if let Some(arrival) = arrival.filter(|arrival| arrival.is_offloadable)
        && peer.has(flag::DIRECT_PATH)
    {
        // The node's own packets have no input device, and need no offload.
        if arrival.is_from_a_peer(skb) {
            direct::note_request(skb, &packet, arrival, Some(peer));
        } else if from != 0 && !is_from_a_peer && arrival.key.device() == 0 {
            direct::note_reply(skb, &packet, arrival, peer, masqueraded.is_some());
        }
    }
    maps::count(Counter::Kernel);
    Ok(Action::Pass)
}

/// Applies the peer's policy, and tracks a connection towards it.
#[inline(always)]
fn admit<A: Family>(
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    is_from_a_peer: bool,
    is_masqueraded: bool,
) -> Result<(), Counter> {
    let (packet, peer): (*const _, *const _) = (packet, peer);
    let (is_from_a_peer, is_masqueraded) = (is_from_a_peer.into(), is_masqueraded.into());
    let outcome = match A::VERSION {
        4 => wgn_admit_ipv4(packet.cast(), peer.cast(), is_from_a_peer, is_masqueraded),
        _ => wgn_admit_ipv6(packet.cast(), peer.cast(), is_from_a_peer, is_masqueraded),
    };
    // SAFETY: both functions return the bits of such a result.
    unsafe { transmute::<u32, Result<(), Counter>>(outcome) }
}

/// Defines a global function, which the verifier checks once. Linux 6.1 would otherwise walk it for each
/// way that leads to it, and pass its limit of a million instructions.
macro_rules! admit_as_global {
    ($name:ident, $family:ty) => {
        #[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $name(
            packet: *const Packet<$family>,
            peer: *const PeerEntry<$family>,
            is_from_a_peer: u32,
            is_masqueraded: u32,
        ) -> u32 {
            // SAFETY: the only caller passes references. The verifier requires the null checks.
            let outcome = match unsafe { (packet.as_ref(), peer.as_ref()) } {
                (Some(packet), Some(peer)) => {
                    check_policy(packet, peer, is_from_a_peer != 0, is_masqueraded != 0)
                }
                _ => Err(Counter::PolicyInbound),
            };
            // SAFETY: the result takes all of its four bytes, since `Ok` is a spare value of `Counter`.
            unsafe { transmute::<Result<(), Counter>, u32>(outcome) }
        }
    };
}

admit_as_global!(wgn_admit_ipv4, V4);
admit_as_global!(wgn_admit_ipv6, V6);

#[inline(always)]
fn check_policy<A: Family>(
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    is_from_a_peer: bool,
    is_masqueraded: bool,
) -> Result<(), Counter> {
    let verdict =
        if peer.policy == UNRESTRICTED { ACCEPT } else { verdict_on_answer(packet, peer) };
    let is_opened_by_sender = verdict != REJECT
        && !is_masqueraded
        && packet.has_flow()
        && connections::track(packet, peer, is_from_a_peer, verdict != ACCEPT)?;
    if verdict == ACCEPT || is_opened_by_sender { Ok(()) } else { Err(Counter::PolicyInbound) }
}

#[inline(never)]
fn verdict_on_answer<A: Family>(packet: &Packet<A>, peer: &PeerEntry<A>) -> u64 {
    // Rules name the gateway's address in the pool, not its alias.
    let alias = if peer.has(flag::ALIASED) { alias::of::<A>(peer.device) } else { None };
    let source = packet.tuple.source;
    let sender = alias.map_or(source, |alias| alias.reversed().apply(source));
    let verdict = policy::verdict_on_answer(packet, &sender, peer.policy);
    let (protocol, port) = (packet.tuple.protocol, packet.tuple.source_port.into());
    let is_named = verdict != ACCEPT
        && peer.has(flag::HOST_RULES)
        && packet.has_flow()
        && hosts::look_up(peer, &sender, protocol, port) != Access::Closed;
    if is_named { ACCEPT } else { verdict }
}

/// `masqueraded` is the packet's arrival, if our NAT has translated it. A request that waited for a
/// neighbour's address has left without a record of its source, so the reply supplies that.
#[inline(never)]
fn log<A: Family>(packet: &Packet<A>, peer: &PeerEntry<A>, masqueraded: Option<&Arrival<A>>) {
    flow_log::count_received(packet, &packet.tuple, peer.device, peer.id);
    if let Some(Arrival { key, .. }) = masqueraded {
        let flow = packet.tuple.reversed().in_tunnel(peer.device);
        flow_log::note_source(&flow, &key.destination, key.destination_port);
    }
}
