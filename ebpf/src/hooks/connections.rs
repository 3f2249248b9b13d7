//! Connections that are opened towards a peer. Their replies are not masqueraded, may reach the
//! gateway's address, and need no rule of a policy.
//!
//! Each has an untranslated flow under the tuple that the peer answers with, which names its opener.
//! They are tracked whatever the rules are, since a later rule must know who opened what.

use wgnode_abi::flow::{Flow, Tuple, Way, is_dns, opener};
use wgnode_abi::peer::flag;
use wgnode_abi::policy::UNRESTRICTED;
use wgnode_abi::{Alias, Counter, PeerEntry, protocol};

use super::fragments;
use crate::packet::{ACK, FIN, Family, Fragment, Kind, Packet, RST, SYN};
use crate::peers::peer_at;
use crate::skb::{self, Skb};
use crate::{limit, nat};

/// At WireGuard's egress: notes the packet, and returns whether someone else has opened its flow.
/// `needs_flow` says that no rule accepts the peer's answer.
#[inline(always)]
pub fn track<A: Family>(
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    is_from_a_peer: bool,
    needs_flow: bool,
) -> Result<bool, Counter> {
    // `packet` is a global function's argument, and Linux 6.1 takes no part of that for a map's key.
    let key = packet.tuple.reversed();
    let mut flow = nat::flow(&key).filter(|flow| flow.peer == peer.id);
    if flow.as_ref().is_some_and(|flow| !flow.is_untranslated(&key)) {
        return Ok(false);
    }
    if flow.is_none() || opens(packet) {
        let sender = if is_from_a_peer { peer_at(&key.destination) } else { None };
        if sender.is_some()
            && !opens(packet)
            && let Some(answered) = opened_by_another(&key.reversed())
        {
            nat::note(answered, Way::Outbound, packet, skb::now());
            return Ok(false);
        }
        // A datagram from a host may be the answer to one of the peer's, unless the peer may send none.
        let opener = match sender {
            Some(sender) => opener::peer(sender.id),
            None if opens(packet) || needs_flow => opener::HOST,
            None => opener::UNKNOWN,
        };
        if let Some(earlier) = &mut flow {
            earlier.padding = earlier.padding.combine(key.source, |_, _| opener);
        } else if let Some((slot, is_required)) = quota_for(packet, peer, sender, needs_flow) {
            let opened = nat::open_untranslated(&key, peer.id, slot, opener);
            if is_required {
                opened?;
            }
            flow = nat::flow(&key);
        }
    }
    let Some(flow) = flow else { return Ok(false) };
    nat::note(flow, Way::Inbound, packet, skb::now());
    Ok(flow.opener(&key) != opener::UNKNOWN)
}

/// Whether the packet is certainly the first of a connection.
#[inline(always)]
fn opens<A: Family>(packet: &Packet<A>) -> bool {
    packet.tcp_flags & (SYN | ACK) == SYN || packet.kind == Kind::EchoRequest
}

/// If the packet gets a flow: the slot whose quota that counts against, and whether the packet must
/// be dropped without one.
#[inline(always)]
fn quota_for<A: Family>(
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    sender: Option<&PeerEntry<A>>,
    needs_flow: bool,
) -> Option<(u32, bool)> {
    let Tuple { source_port, destination_port, protocol, .. } = packet.tuple;
    let is_first = opens(packet) || packet.tuple.is(protocol::UDP);
    let is_dns_answer = source_port == 53u16.to_be();
    match sender {
        Some(_) if is_dns_answer && !opens(packet) => None,
        // Without a flow, the answer would pass for an opening. That of a DNS server never does.
        Some(sender) if is_first && (needs_flow || !is_dns(protocol, destination_port)) => {
            Some((sender.slot, true))
        }
        Some(sender) if is_first => {
            limit::has_half_of_quota(sender.slot).then_some((sender.slot, false))
        }
        // After a failover, a connection is taken up again from its client, if a rule has accepted it.
        Some(sender) => (packet.tuple.is(protocol::TCP)
            && packet.tcp_flags & (SYN | FIN | RST) == 0
            && sender.policy != UNRESTRICTED
            && u16::from_be(destination_port) < u16::from_be(source_port))
        .then_some((sender.slot, false)),
        None if !is_first => None,
        None if peer.has(flag::SITE) => Some((peer.slot, true)),
        // A Service's UDP reply looks like an opening, since kube-proxy has masqueraded its flow. So
        // DNS is left out, and these stop at half of the peer's quota.
        None => {
            (!is_dns_answer && limit::has_half_of_quota(peer.slot)).then_some((peer.slot, false))
        }
    }
}

#[inline(always)]
fn opened_by_another<A: Family>(key: &Tuple<A>) -> Option<&'static mut Flow<A>> {
    nat::flow(key).filter(|flow| flow.opener(key) != opener::UNKNOWN)
}

/// At WireGuard's ingress: whether the peer's packet answers a connection that someone else has opened.
#[inline(always)]
pub fn is_reply<A: Family>(
    skb: Skb,
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    alias: Option<&Alias<A>>,
) -> bool {
    match packet.kind {
        Kind::IcmpError => is_error_about_a_connection(skb, packet, peer, alias),
        _ if packet.fragment == Fragment::Later => follows_a_reply(packet),
        _ => {
            let is_reply = packet.has_flow() && answers(packet, peer, alias, true);
            if is_reply {
                fragments::record(packet, &packet.tuple.source);
            }
            is_reply
        }
    }
}

/// Whether the packet belongs to a flow that the node has opened from the gateway's address, which
/// is otherwise closed.
#[inline(always)]
pub fn answers_the_gateway<A: Family>(
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    alias: Option<&Alias<A>>,
) -> bool {
    !packet.has_options
        && packet.tuple.destination.same(&peer.gateway)
        && answers(packet, peer, alias, false)
}

/// Whether the packet opens nothing, and belongs to a flow of the peer's.
#[inline(always)]
pub fn continues_a_flow<A: Family>(
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    alias: Option<&Alias<A>>,
) -> bool {
    answers(packet, peer, alias, false)
}

#[inline(never)]
fn answers<A: Family>(
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    alias: Option<&Alias<A>>,
    needs_opener: bool,
) -> bool {
    let key = on_node(packet.tuple, alias);
    let flow = nat::flow(&key).filter(|flow| {
        flow.peer == peer.id
            && !opens(packet)
            && (!needs_opener || flow.opener(&key) != opener::UNKNOWN)
    });
    flow.map(|flow| nat::note(flow, Way::Outbound, packet, skb::now())).is_some()
}

#[inline(never)]
fn follows_a_reply<A: Family>(packet: &Packet<A>) -> bool {
    fragments::lookup(packet).is_some_and(|address| address.same(&packet.tuple.source))
}

#[inline(never)]
fn is_error_about_a_connection<A: Family>(
    skb: Skb,
    error: &Packet<A>,
    peer: &PeerEntry<A>,
    alias: Option<&Alias<A>>,
) -> bool {
    let mut quoted = error.quoted();
    if quoted.read_inline(skb).is_none()
        || !quoted.has_flow()
        || !quoted.tuple.source.same(&error.tuple.destination)
    {
        return false;
    }
    quoted.tuple = on_node(quoted.tuple.reversed(), alias);
    opened_by_another(&quoted.tuple).is_some_and(|flow| flow.peer == peer.id)
}

#[inline(always)]
fn on_node<A: Family>(mut tuple: Tuple<A>, alias: Option<&Alias<A>>) -> Tuple<A> {
    if A::VERSION == 4
        && let Some(alias) = alias
    {
        (tuple.source, tuple.destination) =
            (alias.apply(tuple.source), alias.apply(tuple.destination));
    }
    tuple
}
