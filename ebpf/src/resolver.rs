//! Guards the agent's DNS server against a flood, and hides its absence during a restart.

use wgnode_abi::peer::flag;
use wgnode_abi::{Counter, MILLISECOND, PeerEntry};

use crate::limit;
use crate::maps::{DNS_METER_COUNT, DNS_METERS, SETTINGS, entry};
use crate::packet::{Family, Fragment, Kind, Packet, RST};
use crate::skb::Skb;

const DNS: u16 = 53u16.to_be();
const BURST: u64 = 250 * MILLISECOND;

/// Limits a peer's packets to the server. All peers share its socket's buffer, which one of them
/// could otherwise keep full. A fragmented query would take much of it, and no client sends one.
#[inline(always)]
pub fn police<A: Family>(packet: &Packet<A>, peer: &PeerEntry<A>, now: u64) -> Result<(), Counter> {
    if !peer.has(flag::RESOLVER)
        || packet.tuple.destination_port != DNS
        || !packet.tuple.destination.same(&peer.gateway)
    {
        return Ok(());
    }
    let is_allowed = packet.fragment == Fragment::Whole && has_allowance(peer.slot, now);
    if is_allowed { Ok(()) } else { Err(Counter::DnsLimit) }
}

#[inline(never)]
fn has_allowance(slot: u32, now: u64) -> bool {
    match (SETTINGS.get(0), entry(DNS_METERS.get_ptr_mut(slot % DNS_METER_COUNT))) {
        (Some(settings), Some(until)) => {
            limit::spend(until, settings.dns_interval.into(), BURST, now)
        }
        _ => false,
    }
}

/// Whether the node's own packet tells the peer that nothing listens on the gateway's address. That
/// makes a client give up at once, while after silence it asks again.
#[inline(always)]
pub fn is_refusal<A: Family>(skb: Skb, packet: &Packet<A>, peer: &PeerEntry<A>) -> bool {
    peer.has(flag::RESOLVER)
        && packet.tuple.source.same(&peer.gateway)
        && match packet.kind {
            Kind::IcmpError => {
                skb.load::<u16>(packet.transport) == Some(u16::from_ne_bytes(A::PORT_UNREACHABLE))
            }
            _ => packet.tuple.source_port == DNS && packet.tcp_flags & RST != 0,
        }
}
