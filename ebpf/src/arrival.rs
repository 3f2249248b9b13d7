//! Hands what an ingress hook knows about a packet to the egress hook.
//!
//! The kernel forwards a packet on the CPU on which it arrived, so one record for each CPU is enough. A
//! packet that waits on the way, as for a neighbour's address, finds the record gone and does without.

use wgnode_abi::PeerEntry;
use wgnode_abi::flow::{Way, is_dns};

use crate::maps::{Arrival, entry};
use crate::packet::{FIN, Family, Fragment, Kind, Packet, RST, SYN};
use crate::skb::Skb;

/// Records a packet that is passed to the kernel. `packet` has the addresses that it arrived with.
#[inline(always)]
pub fn record<A: Family>(
    skb: Skb,
    packet: &Packet<A>,
    way: Way,
) -> Option<&'static mut Arrival<A>> {
    let (arrival, control) = (entry(A::arrival().get_ptr_mut(0))?, A::control().get(0)?);
    (arrival.buffer, arrival.length, arrival.device) = (skb.0 as u64, packet.length, skb.device());
    arrival.key = packet.tuple.in_tunnel(way.pick(skb.device(), 0));
    (arrival.generation, arrival.looked_up_at) = (control.generation, 0);
    // The NAT gives a DNS query's port to another flow sooner than an offload would end.
    let server_port = way.pick(packet.tuple.destination_port, packet.tuple.source_port);
    arrival.is_offloadable = packet.is_offloadable() && !is_dns(packet.tuple.protocol, server_port);
    Some(arrival)
}

/// The record of this very packet, if there is one. A record is given out only once.
#[inline(always)]
pub fn take<A: Family>(skb: Skb, packet: &Packet<A>) -> Option<&'static mut Arrival<A>> {
    let arrival = entry(A::arrival().get_ptr_mut(0))?;
    // A packet that was put into another, as by IPsec, keeps its buffer and not its length.
    let is_same = (arrival.buffer == skb.0 as u64
        || A::VERSION == 6 && may_be_clone(arrival, skb, packet))
        && arrival.length == packet.length
        && arrival.key.protocol & 0xff == packet.tuple.protocol;
    is_same.then(|| {
        arrival.buffer = 0;
        arrival
    })
}

/// IPv6 output clones a packet that has too little headroom for its device, as it has for WireGuard.
/// A reply's tuple may have changed, since it is checked against its request's cell before it is used.
#[inline(never)]
fn may_be_clone<A: Family>(arrival: &Arrival<A>, skb: Skb, packet: &Packet<A>) -> bool {
    arrival.buffer != 0
        && arrival.device == skb.arrived_on()
        && (arrival.key.device() == 0 || arrival.key.has_ends_of(&packet.tuple))
}

impl<A: Family> Arrival<A> {
    #[inline(always)]
    pub fn set_peer(&mut self, peer: &PeerEntry<A>, address: A, now: u64) {
        self.peer = *peer;
        (self.address, self.looked_up_at) = (address, now);
    }

    /// The peer that has `address`, if the ingress hook has just looked it up.
    #[inline(always)]
    pub fn peer_at(&self, address: &A, now: u64) -> Option<&PeerEntry<A>> {
        (self.looked_up_at == now && self.address.same(address)).then_some(&self.peer)
    }

    /// The peer that the packet is for, if the ingress hook has just undone its masquerade and nothing
    /// has changed it since.
    #[inline(always)]
    pub fn masqueraded_peer(&self, packet: &Packet<A>, now: u64) -> Option<&PeerEntry<A>> {
        let (arrived, tuple) = (&self.key, &packet.tuple);
        self.peer_at(&tuple.destination, now).filter(|_| {
            arrived.device() == 0
                && arrived.source.same(&tuple.source)
                && (arrived.source_port, self.port) == (tuple.source_port, tuple.destination_port)
        })
    }

    /// Whether the packet came out of a tunnel, and has come straight from there.
    #[inline(always)]
    pub fn is_from_a_peer(&self, skb: Skb) -> bool {
        self.key.device() != 0 && self.device == skb.arrived_on()
    }
}

impl<A: Family> Packet<A> {
    /// Whether the direct path can carry the packet: unfragmented TCP or UDP without IP options, that
    /// neither opens nor closes a connection, and may take another hop.
    #[inline(always)]
    pub fn is_offloadable(&self) -> bool {
        self.kind == Kind::Ports
            && self.fragment == Fragment::Whole
            && !self.has_options
            && !self.changes_state()
            && self.hop_limit > 1
    }

    #[inline(always)]
    pub fn changes_state(&self) -> bool {
        self.tcp_flags & (SYN | FIN | RST) != 0
    }
}
