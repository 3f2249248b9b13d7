//! Counts a flow's packets on the kernel's path, asks the agent to approve it, and activates and ends
//! its offloads.

use wgnode_abi::PeerEntry;
use wgnode_abi::flow::Tuple;
use wgnode_abi::offload::{Control, Offload, config_of_both, event, exit, state, ticks};

use super::table;
use crate::clock;
use crate::maps::{Arrival, Draft, entry};
use crate::packet::{Family, Packet};
use crate::skb::{self, Skb};

/// An approval costs about as much as the direct path saves on this many packets.
const WORTH_APPROVING: u16 = 4;
/// A refused flow is asked about again each time that its count has doubled, and at least this often.
const BETWEEN_REQUESTS: u16 = 1024;
/// Linux accepts no smaller path MTU (`min_pmtu`), so a packet of this size fits any route.
const SMALLEST_MTU: u16 = 552;

/// At an egress hook, for a peer's packet that has its final addresses. `receiver` is the peer that it
/// is for, if any.
#[inline(never)]
pub fn note_request<A: Family>(
    skb: Skb,
    packet: &Packet<A>,
    arrival: &Arrival<A>,
    receiver: Option<&PeerEntry<A>>,
) {
    let index = count(&arrival.key, &packet.tuple, true);
    let Some(offload) = table::cell::<A>(index) else { return };
    let (exit, link) = match receiver {
        Some(receiver) => (exit::OTHER_PEER, [receiver.slot, 0, 0]),
        None if packet.start == 0 => (exit::IP, [0; 3]),
        None => match skb.load(0) {
            Some(macs) => (exit::ETHERNET, macs),
            None => return,
        },
    };
    let config =
        config_of_both(arrival.peer.config_hash, receiver.map_or(0, |peer| peer.config_hash));
    if let Some(draft) = entry(A::draft().get_ptr_mut(0)) {
        draft.flow = arrival.key;
        draft.set_route(skb, packet, link, arrival.peer.slot);
        activate(offload, draft, exit, arrival, config);
    }
}

/// At WireGuard's egress, for a packet from an uplink that has its final addresses. `is_paired` says
/// that our own NAT gave it those, so that `arrival` is certainly of the same flow.
#[inline(never)]
pub fn note_reply<A: Family>(
    skb: Skb,
    packet: &Packet<A>,
    arrival: &Arrival<A>,
    peer: &PeerEntry<A>,
    is_paired: bool,
) {
    let Some(draft) = entry(A::draft().get_ptr_mut(0)) else { return };
    draft.flow = packet.tuple.reversed().in_tunnel(peer.device);
    draft.route.leaves_as = arrival.key.reversed();
    if count(&draft.flow, &draft.route.leaves_as, is_paired) != NO_CELL
        && let Some(offload) = table::cell::<A>(place(&arrival.key, true))
    {
        draft.set_route(skb, packet, [arrival.device, 0, 0], peer.slot);
        activate(offload, draft, exit::PEER, arrival, config_of_both(peer.config_hash, 0));
    }
}

/// Ends both offloads of the flow that a peer sends as `flow`. Conntrack must see a connection open
/// and close, and every later packet until the agent approves it again.
#[inline(never)]
pub fn end_flow<A: Family>(flow: &Tuple<A>) {
    if let Some(request) = table::cell::<A>(place(flow, false)) {
        table::free(request);
        end_reply(&request.route.leaves_as.without_device().reversed());
    }
}

/// Ends the offload of the replies that arrive as `reply`. The flow's other cell may have been taken,
/// and then only this keeps a later connection on the same port from inheriting the offload.
#[inline(always)]
pub fn end_reply<A: Family>(reply: &Tuple<A>) {
    table::cell::<A>(place(reply, false)).map(table::free);
}

/// An index that no cell has.
const NO_CELL: u32 = u32::MAX;

/// The index of the cell that has `key`. If none has, and `may_take`, that of one which it may take.
#[inline(never)]
fn place<A: Family>(key: &Tuple<A>, may_take: bool) -> u32 {
    let Some(control) = A::control().get(0) else { return NO_CELL };
    let set = control.set_of(key.digest(control.seed.into()));
    let room = || may_take.then(|| table::find_room(control, set, key, clock::now())).flatten();
    table::find(set, key).map(|(index, _)| index).or_else(room).unwrap_or(NO_CELL)
}

/// Counts a packet of the flow that a peer sends as `flow` and that leaves the node as `leaves_as`.
/// Returns the index of its cell if it is approved. With `may_start`, a flow that is unknown or has
/// another translation starts anew.
#[inline(always)]
fn count<A: Family>(flow: &Tuple<A>, leaves_as: &Tuple<A>, may_start: bool) -> u32 {
    let (index, now) = (place(flow, may_start), clock::now());
    let Some(control) = A::control().get(0) else { return NO_CELL };
    let Some(cell) = table::cell::<A>(index) else { return NO_CELL };
    let is_known = table::is_key_of(cell, flow) && cell.route.leaves_as.has_ends_of(leaves_as);
    if !is_known || cell.has_lapsed(control, now) {
        if !may_start {
            return NO_CELL;
        }
        (cell.state, cell.packets, cell.seal) = (state::COUNTING, 0, skb::random());
        cell.key = *flow;
        cell.route.leaves_as = *leaves_as;
    }
    cell.used_at = ticks(now);
    if cell.state == state::APPROVED {
        return index;
    }
    let packets = cell.packets.wrapping_add(1);
    cell.packets = packets;
    if packets >= WORTH_APPROVING
        && (packets.is_power_of_two() || packets.is_multiple_of(BETWEEN_REQUESTS))
    {
        table::tell_agent(event::REQUEST, flow, index, cell.seal);
    }
    NO_CELL
}

impl<A: Family> Draft<A> {
    #[inline(always)]
    fn set_route(&mut self, skb: Skb, packet: &Packet<A>, link: [u32; 3], slot: u32) {
        let route = &mut self.route;
        route.leaves_as = packet.tuple;
        route.leaves_as.protocol = packet.tuple.in_tunnel(skb.device()).protocol;
        (route.link, route.slot) = (link, slot as u16);
        route.longest = (packet.wire_size(skb).min(u16::MAX.into()) as u16).max(SMALLEST_MTU);
    }
}

#[inline(never)]
fn activate<A: Family>(
    offload: &mut Offload<A>,
    Draft { flow, route }: &Draft<A>,
    exit: u8,
    arrival: &Arrival<A>,
    config: u64,
) {
    let Some(Control { seed, .. }) = A::control().get(0) else { return };
    // The agent keeps conntrack's entry alive meanwhile, so it must know.
    if table::tell_agent(event::ACTIVATED, flow, 0, 0) {
        let now = ticks(clock::now());
        offload.key = arrival.key;
        offload.route = *route;
        (offload.activated_at, offload.used_at, offload.packets) = (now, now, 0);
        (offload.state, offload.exit) = (state::APPROVED, exit);
        offload.seal =
            route.seal(exit, arrival.key.digest((*seed).into()), arrival.generation, config);
    }
}
