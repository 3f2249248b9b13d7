//! Counts the bytes of each flow, for peers whose network has `flowLog`. A flow between two peers has
//! one entry, the opener's.

use aya_ebpf::bindings::BPF_NOEXIST;
use wgnode_abi::PeerEntry;
use wgnode_abi::flow::{Tuple, Way};
use wgnode_abi::flow_log::{ACCEPTED, IS_LOGGED, LogKey, LoggedFlow, REJECTED};

use crate::clock;
use crate::maps::{self, LOGGED_FLOW, LOGGED_FLOWS, UNLOGGED, entry};
use crate::packet::{ACK, FIN, Family, Fragment, Kind, Packet, RST, SYN};

#[inline(always)]
pub fn is_on(config_hash: u64) -> bool {
    config_hash & IS_LOGGED != 0
}

/// Counts a packet that the peer sends into the tunnel `device`.
#[inline(never)]
pub fn count_sent<A: Family>(packet: &Packet<A>, device: u32, peer: u64) {
    if !has_tuple(packet) {
        return;
    }
    let mut key = LogKey::new(&packet.tuple.in_tunnel(device), ACCEPTED);
    if !add(&mut key, packet, Way::Outbound) {
        key.tuple = key.tuple.reversed();
        if packet.tcp_flags & (SYN | ACK) == SYN || !add(&mut key, packet, Way::Inbound) {
            key.tuple = key.tuple.reversed();
            open(&key, packet, Way::Outbound, peer);
        }
    }
}

/// Counts a packet from a host. `arrives_as` is its tuple in the tunnel `device`.
#[inline(never)]
pub fn count_received<A: Family>(
    packet: &Packet<A>,
    arrives_as: &Tuple<A>,
    device: u32,
    peer: u64,
) {
    let mut key = LogKey::new(&arrives_as.reversed().in_tunnel(device), ACCEPTED);
    if has_tuple(packet) && !add(&mut key, packet, Way::Inbound) {
        open(&key, packet, Way::Inbound, peer);
    }
}

/// `may_open` bounds how many entries a scan can take.
#[inline(never)]
pub fn count_rejected<A: Family>(packet: &Packet<A>, peer: &PeerEntry<A>, may_open: bool) {
    let mut key = LogKey::new(&packet.tuple.in_tunnel(peer.device), REJECTED);
    if has_tuple(packet) && !add(&mut key, packet, Way::Outbound) {
        if may_open { open(&key, packet, Way::Outbound, peer.id) } else { count_unlogged() }
    }
}

/// Notes the source with which `flow`, as the peer sends it, leaves the node.
#[inline(never)]
pub fn note_source<A: Family>(flow: &Tuple<A>, address: &A, port: u16) {
    if let Some(logged) = entry(LOGGED_FLOWS.get_ptr_mut(LogKey::new(flow, ACCEPTED))) {
        (logged.address, logged.port) = (address.widened(), port);
    }
}

#[inline(always)]
fn has_tuple<A: Family>(packet: &Packet<A>) -> bool {
    packet.fragment != Fragment::Later && packet.kind != Kind::IcmpError
}

/// Returns whether the flow has an entry.
#[inline(never)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "copies would take scarce stack")]
fn add<A: Family>(key: &mut LogKey, packet: &Packet<A>, way: Way) -> bool {
    let Some(flow) = entry(LOGGED_FLOWS.get_ptr_mut(&*key)) else { return false };
    if packet.tcp_flags & (SYN | ACK) == SYN && flow.ended[0] | flow.ended[1] != 0 {
        // The earlier connection moves aside, since it may have left from another port.
        let class = core::mem::replace(&mut key.class, crate::skb::random() | 2);
        if LOGGED_FLOWS.insert(&*key, &*flow, BPF_NOEXIST.into()).is_err() {
            count_unlogged();
        }
        key.class = class;
        LOGGED_FLOWS.remove(&*key).ok();
        return false;
    }
    note(flow, packet, way);
    true
}

#[inline(never)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "copies would take scarce stack")]
fn open<A: Family>(key: &LogKey, packet: &Packet<A>, way: Way, peer: u64) {
    let Some(flow) = entry(LOGGED_FLOW.get_ptr_mut(0)) else { return };
    // The scratch value's address and port are never written, and stay zero.
    (flow.peer, flow.sent, flow.received, flow.ended) = (peer, 0, 0, [0; 2]);
    note(flow, packet, way);
    (flow.started_at, flow.is_inbound) = (flow.last_at, way.pick(0, 1));
    if LOGGED_FLOWS.insert(key, &*flow, BPF_NOEXIST.into()).is_err() {
        count_unlogged();
    }
}

#[inline(always)]
fn note<A: Family>(flow: &mut LoggedFlow, packet: &Packet<A>, way: Way) {
    flow.last_at = clock::now();
    *way.pick(&mut flow.sent, &mut flow.received) += u64::from(packet.length);
    if packet.tcp_flags & (FIN | RST) != 0 {
        let [out, back] = &mut flow.ended;
        *way.pick(out, back) |= packet.tcp_flags & (FIN | RST);
    }
}

#[inline(always)]
fn count_unlogged() {
    if let Some(count) = entry(UNLOGGED.get_ptr_mut(0)) {
        maps::add(count, 1);
    }
}
