//! The hooks for packets on their way from a peer.

use wgnode_abi::flow::{Flow, NODE, Way, is_dns};
use wgnode_abi::peer::flag;
use wgnode_abi::policy::{ACCEPT, REPLY_ONLY, UNRESTRICTED};
use wgnode_abi::{Alias, Counter, PeerEntry, Uplink};

use super::{connections, errors, fragments};
use crate::action::{Action, Outcome};
use crate::hosts::{self, Access};
use crate::maps::{self, entry};
use crate::packet::{ACK, End, FIN, Family, Fragment, Kind, Packet, RST, SYN};
use crate::peers::{may_be_a_peers, peer_at};
use crate::reject::reject;
use crate::skb::Skb;
use crate::{
    alias, arrival, clock, direct, drops, failover, flow_log, limit, nat, policy, resolver, source,
};

/// WireGuard ingress: takes the direct path, or else applies policy and the upload limit.
#[inline(never)]
pub fn from_peer<A: Family>(skb: Skb, link_header: u32, slot: &mut u32) -> Outcome {
    let mut packet = Packet::<A>::at(link_header);
    packet.read(skb).ok_or(Counter::Malformed)?;
    if let Action::Redirect = direct::try_forward(skb, &packet, Way::Outbound, slot)? {
        return Ok(Action::Redirect);
    }
    let sender = |address: &A| peer_at(address).filter(|peer| peer.device == skb.device());
    // Try the unaliased address first, so that only aliased networks pay for the alias lookup.
    let (peer, alias) = match sender(&packet.tuple.source) {
        Some(peer) if !peer.has(flag::ALIASED) => (peer, None),
        _ => {
            let alias = alias::of::<A>(skb.device()).ok_or(Counter::UnknownPeer)?;
            (sender(&alias.apply(packet.tuple.source)).ok_or(Counter::UnknownPeer)?, Some(alias))
        }
    };
    *slot = peer.slot;
    if packet.kind == Kind::Malformed {
        return Err(Counter::Malformed);
    }
    // Policy rules name pool addresses, so a packet sent to the alias range would bypass them.
    if alias.is_some_and(|alias| alias.reversed().covers(packet.tuple.destination)) {
        return Err(Counter::ClosedAddress);
    }
    let aliased = alias.map(|alias| alias.apply(packet.tuple.destination));
    let guard = policy::guard(&packet, peer, aliased.as_ref().unwrap_or(&packet.tuple.destination));
    if guard.is_err() && !connections::answers_the_gateway(&packet, peer, alias) {
        if flow_log::is_on(peer.config_hash) && !packet.tuple.destination.is_unroutable() {
            flow_log::count_rejected(&packet, peer, may_report(&packet, peer));
        }
        guard?;
    }
    let verdict =
        if peer.policy == UNRESTRICTED { ACCEPT } else { policy::verdict(&packet, peer.policy) };
    if verdict != ACCEPT
        && !(peer.has(flag::HOST_RULES) && is_open_by_name(&packet, peer, alias))
        && !(verdict == REPLY_ONLY && connections::is_reply(skb, &packet, peer, alias))
    {
        drops::note::<A>(skb, link_header, Counter::Policy, peer.slot);
        let may_report = may_report(&packet, peer);
        if flow_log::is_on(peer.config_hash) {
            flow_log::count_rejected(&packet, peer, may_report);
        }
        return Ok(if may_report { reject(skb, &packet) } else { Action::Discard });
    }
    let now = clock::now();
    limit::police(peer, Way::Outbound, skb.len(), now)?;
    resolver::police(&packet, peer, now)?;
    if flow_log::is_on(peer.config_hash) {
        flow_log::count_sent(&packet, peer.device, peer.id);
    }
    packet.clamp_mss(skb, peer.mtu);
    if let Some(arrival) = arrival::record(skb, &packet, Way::Outbound) {
        let source = packet.tuple.source;
        arrival.set_peer(peer, alias.map_or(source, |alias| alias.apply(source)), now);
        arrival.is_offloadable &= peer.has(flag::DIRECT_PATH);
        if packet.changes_state() {
            direct::end_flow(&arrival.key);
        }
    }
    if let Some(alias) = alias {
        alias::swap(skb, alias)?;
    }
    maps::count(Counter::Kernel);
    Ok(Action::Pass)
}

/// A later fragment gets neither an ICMP error nor a record, so it takes none of the peer's allowance.
#[inline(always)]
fn may_report<A: Family>(packet: &Packet<A>, peer: &PeerEntry<A>) -> bool {
    packet.fragment != Fragment::Later && limit::may_report_rejection(peer.slot)
}

#[inline(always)]
fn is_open_by_name<A: Family>(
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    alias: Option<&Alias<A>>,
) -> bool {
    match hosts::access(packet, peer) {
        Access::Expired => connections::continues_a_flow(packet, peer, alias),
        access => access == Access::Open,
    }
}

/// Uplink egress: masquerades the packet if its source is still a peer's address, and activates the
/// offload of requests.
#[inline(never)]
pub fn to_uplink<A: Family>(skb: Skb, link_header: u32, slot: &mut u32) -> Outcome {
    let mut packet = Packet::<A>::at(link_header);
    if packet.read(skb).is_none() {
        return Ok(Action::Pass);
    }
    let has_our_port = packet.has_flow() && nat::is_nat_port(packet.tuple.source_port);
    // kube-proxy has already masqueraded a peer's packet to a Service, so only its arrival shows
    // that it came from a peer.
    let arrival = arrival::take(skb, &packet).filter(|arrival| arrival.is_from_a_peer(skb));
    let may_be_a_peers = may_be_a_peers(&packet.tuple.source);
    if arrival.is_none() && !may_be_a_peers && !has_our_port && packet.kind != Kind::IcmpError {
        return Ok(Action::Pass);
    }
    let arrival = arrival.as_deref();
    let peer = arrival.and_then(|arrival| arrival.peer_at(&packet.tuple.source, clock::now()));
    let peer = peer.or_else(|| may_be_a_peers.then(|| peer_at(&packet.tuple.source)).flatten());
    *slot = peer.map_or(0, |peer| peer.slot);
    if packet.kind == Kind::IcmpError {
        return errors::outbound(skb, &packet, peer);
    }
    let Some(uplink) = entry(A::uplinks().get_ptr_mut(skb.device())) else {
        let may_leave =
            peer.is_none_or(|peer| policy::keeps_address(peer, &packet.tuple.destination));
        return if may_leave { Ok(Action::Pass) } else { Err(Counter::NoSourceAddress) };
    };
    let is_open = match peer {
        Some(peer) => masquerade(skb, &mut packet, peer, uplink)?,
        None if has_our_port
            && (uplink.address.same(&packet.tuple.source)
                || source::is_the_nodes(&packet.tuple.source)) =>
        {
            reserve_node_port(skb, &mut packet)?
        }
        None => true,
    };
    if let Some(arrival) = arrival.filter(|arrival| flow_log::is_on(arrival.peer.config_hash)) {
        flow_log::note_source(&arrival.key, &packet.tuple.source, packet.tuple.source_port);
    }
    if let Some(arrival) = arrival
        && arrival.is_offloadable
        && is_open
        && uplink.takes_redirects != 0
        && !is_dns(packet.tuple.protocol, packet.tuple.destination_port)
    {
        direct::note_request(skb, &packet, arrival, None);
    }
    Ok(Action::Pass)
}

/// Returns whether the translation, if there is one, will outlast an offload.
#[inline(always)]
fn masquerade<A: Family>(
    skb: Skb,
    packet: &mut Packet<A>,
    peer: &PeerEntry<A>,
    uplink: &Uplink<A>,
) -> Result<bool, Counter> {
    packet.clamp_mss(skb, uplink.mtu);
    let key = &packet.tuple;
    let flow = if packet.has_flow() { nat::flow(key) } else { None };
    let flow = flow.filter(|flow| flow.peer == peer.id);
    // An existing flow keeps its translation, even if routes or the masquerade settings have changed.
    let flow = match flow {
        Some(flow) if flow.address.same(&uplink.address) || flow.is_untranslated(key) => flow,
        // An unanswered flow may have got its source just before the agent saw a change of addresses.
        Some(flow)
            if flow.is_answered()
                && flow.uplink() == skb.device()
                && source::is_the_nodes(&flow.address) =>
        {
            flow
        }
        _ if packet.fragment == Fragment::Later
            && let Some(address) = fragments::lookup(packet) =>
        {
            return packet.rewrite(skb, End::Source, *address, 0).map(|()| false);
        }
        _ if policy::keeps_address(peer, &key.destination) => return Ok(true),
        _ => {
            let address = source::towards(peer.device, skb.device(), &key.destination)
                .unwrap_or(&uplink.address);
            match flow {
                Some(flow) if flow.address.same(address) => flow,
                _ if source::is_unspecified(address) => return Ok(true),
                _ if packet.fragment == Fragment::Later => {
                    return packet.rewrite(skb, End::Source, *address, 0).map(|()| false);
                }
                _ if packet.kind == Kind::Malformed => return Err(Counter::Malformed),
                _ if !packet.has_flow() => return Err(Counter::UnsupportedProtocol),
                _ if is_reply(packet) => return Err(Counter::NoFlow),
                _ => {
                    nat::open(key, peer.id, peer.slot, address, skb.device())?;
                    nat::flow(key).ok_or(Counter::TableFull)?
                }
            }
        }
    };
    if peer.has(flag::REPLICATED) && packet.tcp_flags & (FIN | RST) != 0 {
        failover::note_change(key);
    }
    fragments::record(packet, &flow.address);
    translate(skb, packet, flow)
}

#[inline(always)]
fn is_reply<A: Family>(packet: &Packet<A>) -> bool {
    packet.kind == Kind::EchoReply
        || packet.tcp_flags & RST != 0
        || packet.tcp_flags & (SYN | ACK) == SYN | ACK
}

/// Handles a packet of the node's own whose source port is in the NAT's range, as netfilter's
/// masquerade picks at random. Its flow is recorded so that no peer gets that port. If a peer has
/// the port already, the node's flow is translated to another.
#[inline(always)]
fn reserve_node_port<A: Family>(skb: Skb, packet: &mut Packet<A>) -> Result<bool, Counter> {
    let key = &packet.tuple;
    // A packet that was translated on an upper device, such as a VLAN, passes this hook again on
    // the lower one.
    let taken_on = nat::owner(&key.reversed()).map_or(0, |owner| owner.uplink);
    if taken_on != 0 && taken_on != skb.device() {
        return Ok(false);
    }
    if nat::flow(key).is_none() && (taken_on != 0 || limit::check_flow_quota(0).is_ok()) {
        nat::open(key, NODE, 0, &key.source, skb.device()).ok();
    }
    match nat::flow(key) {
        Some(flow) => translate(skb, packet, flow),
        // The answer would go to the peer that has the port.
        None if taken_on != 0 => Err(Counter::NoFreePort),
        None => Ok(false),
    }
}

/// Rewrites the source to the flow's, and updates `packet.tuple` to match. Returns whether the flow
/// is open.
#[inline(always)]
fn translate<A: Family>(
    skb: Skb,
    packet: &mut Packet<A>,
    flow: &mut Flow<A>,
) -> Result<bool, Counter> {
    nat::note(flow, Way::Outbound, packet, clock::now());
    if flow.port != packet.tuple.source_port || !flow.address.same(&packet.tuple.source) {
        packet.translate(skb, End::Source, flow.address, flow.port)?;
        (packet.tuple.source, packet.tuple.source_port) = (flow.address, flow.port);
    }
    Ok(flow.is_open())
}
