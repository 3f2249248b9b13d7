//! The programs' part in a failover: they report what standbys need, and help a new gateway to wake
//! its peers.

use wgnode_abi::failover::{
    DATA, Endpoint, INITIATION, INITIATION_BYTES, RESPONSE, RESPONSE_BYTES, Recipient,
    SentHandshake,
};
use wgnode_abi::flow::Tuple;
use wgnode_abi::{V4, protocol};

use crate::maps::{
    self, CHANGED_FLOWS, DEAD_SESSIONS, FAILOVER, HANDSHAKE, HANDSHAKES, LOST_CHANGES, MUTED_PORTS,
    WAKE_SOURCES, entry,
};
use crate::packet::{End, Family, Kind, Packet, SHORT_TRANSPORT_HEADER};
use crate::skb::Skb;

/// Tells the agent that the flow which has `tuple` in one direction has opened or ended.
#[inline(always)]
pub fn note_change<A: Family>(tuple: &Tuple<A>) {
    if CHANGED_FLOWS.output::<Tuple<A>>(tuple, 0).is_err()
        && let Some(lost) = entry(LOST_CHANGES.get_ptr_mut(0))
    {
        maps::add(lost, 1);
    }
}

/// Uplink egress, for the node's own packets. Returns whether the packet must be dropped.
#[inline(always)]
pub fn on_egress<A: Family>(skb: Skb, link_header: u32) -> bool {
    let headers = link_header + size_of::<A::Header>() as u32 + SHORT_TRANSPORT_HEADER;
    let payload = skb.len().wrapping_sub(headers) as usize;
    skb.arrived_on() == 0
        && FAILOVER.get(0).is_some_and(|settings| {
            settings.has_muted_ports != 0
                || settings.port != 0 && (payload == INITIATION_BYTES || payload == RESPONSE_BYTES)
        })
        && inspect::<A>(skb, link_header)
}

#[inline(never)]
fn inspect<A: Family>(skb: Skb, link_header: u32) -> bool {
    let mut packet = Packet::<A>::at(link_header);
    if packet.read(skb).is_none() || packet.kind != Kind::Ports || !packet.tuple.is(protocol::UDP) {
        return false;
    }
    if MUTED_PORTS.get_ptr(packet.tuple.source_port).is_some() {
        return true;
    }
    let Some(sent) = entry(HANDSHAKE.get_ptr_mut(0)) else { return false };
    let Tuple { source, source_port, destination, destination_port, .. } = &packet.tuple;
    sent.from = Endpoint { address: source.widened(), port: *source_port, padding: 0 };
    sent.to = Endpoint { address: destination.widened(), port: *destination_port, padding: 0 };
    let is_handshake =
        match (skb.load::<[u8; 4]>(packet.payload), skb.len().wrapping_sub(packet.payload)) {
            (Some([INITIATION, 0, 0, 0]), length) if length as usize == INITIATION_BYTES => {
                set_source(skb, &packet, sent);
                skb.load_into::<INITIATION_BYTES>(packet.payload, &mut sent.message)
            }
            (Some([RESPONSE, 0, 0, 0]), length) if length as usize == RESPONSE_BYTES => {
                let start = sent.message.first_chunk_mut::<RESPONSE_BYTES>();
                start.is_some_and(|start| skb.load_into(packet.payload, start))
            }
            _ => false,
        };
    if is_handshake {
        HANDSHAKES.output::<SentHandshake>(&*sent, 0).ok();
    }
    false
}

/// WireGuard sends an initiation from the route's source, where a client expects the address that it
/// has connected to. From the response on, WireGuard keeps that address by itself.
#[inline(always)]
fn set_source<A: Family>(skb: Skb, packet: &Packet<A>, sent: &mut SentHandshake) {
    let recipient = Recipient { client: sent.to, listen_port: sent.from.port, padding: 0 };
    if let Some(source) = entry(WAKE_SOURCES.get_ptr_mut(recipient)) {
        sent.from = *source;
        packet.rewrite(skb, End::Source, A::narrowed(&sent.from.address), sent.from.port).ok();
    }
}

/// The filter of a raw UDP socket: whether the datagram is WireGuard data for a dead session. Such a
/// socket sees the IP header only for IPv4.
#[inline(always)]
pub fn is_for_dead_session(skb: Skb) -> Option<()> {
    let transport = match skb.ether_type() {
        V4::ETHER_TYPE => u32::from(skb.load::<u8>(0)? & 0xf) * 4,
        _ => 0,
    };
    let [kind, index] = skb.load::<[u32; 2]>(transport + SHORT_TRANSPORT_HEADER)?;
    (kind.to_ne_bytes() == [DATA, 0, 0, 0]).then_some(())?;
    DEAD_SESSIONS.get_ptr(u32::from_le(index)).map(drop)
}
