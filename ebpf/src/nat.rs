//! The NAT's flow table: looks flows up, creates them, and tracks their state.

use aya_ebpf::bindings::BPF_NOEXIST;
use wgnode_abi::flow::{self, CLOSED_FIRST, Flow, MANY_FLOWS, NODE, Owner, PORTS, Tuple, Way};
use wgnode_abi::{Counter, SECOND};

use crate::limit;
use crate::maps::{self, entry};
use crate::packet::{ACK, FIN, Family, Packet, RST, SYN};
use crate::skb::{self, Repeat};

/// How many ports to try. With 90% of the ports towards a destination in use, one new flow in a
/// thousand finds none.
const PROBES: u64 = 64;
/// How many more to try then, which may be ports that the server still holds.
const LAST_RESORT_PROBES: u64 = 16;
const ENOMEM: i32 = -12;
const EEXIST: i32 = -17;

#[inline(always)]
pub fn is_nat_port(port: u16) -> bool {
    PORTS.contains(&u16::from_be(port))
}

#[inline(always)]
pub fn seconds(time: u64) -> u32 {
    (time / SECOND) as u32
}

#[inline(always)]
pub fn flow<A: Family>(key: &Tuple<A>) -> Option<&'static mut Flow<A>> {
    entry(A::flows().get_ptr_mut(key))
}

#[inline(always)]
pub fn owner<A: Family>(reply: &Tuple<A>) -> Option<&'static mut Owner<A>> {
    entry(A::ports().get_ptr_mut(reply))
}

/// The flow that `reply` answers, if `owner` still has that port.
#[inline(always)]
pub fn answered<A: Family>(owner: &Owner<A>, reply: &Tuple<A>) -> Option<&'static mut Flow<A>> {
    flow(&owner.flow(reply)).filter(|flow| flow.has_port_of(reply))
}

/// Allocates a port and creates the flow for `key`, replacing one that another peer or another
/// uplink left under that key.
#[inline(never)]
pub fn open<A: Family>(
    key: &Tuple<A>,
    peer: u64,
    slot: u32,
    address: &A,
    uplink: u32,
) -> Result<(), Counter> {
    if let Some(old) = flow(key) {
        if old.peer == peer && old.address.same(address) {
            return Ok(());
        }
        replace(key, old);
    }
    // The node's flows are not checked here: one that collides with a peer's port must move, even
    // over the node's quota.
    if peer != NODE {
        limit::check_flow_quota(slot)?;
    }
    let owner = Owner {
        address: key.source,
        port: key.source_port,
        padding: 0,
        uplink,
        taken_at: seconds(skb::now()),
    };
    // The node keeps its port if it can. A peer's socket gets the same port towards every
    // destination if it can, which NAT traversal needs (RFC 4787, REQ-1).
    let socket = maps::hash(peer as u32 ^ u32::from(key.source_port), key.source.words());
    let preferred =
        if peer == NODE { key.source_port } else { flow::port_in_window(peer, socket >> 8) };
    let window_of = if limit::flows_of(slot) < MANY_FLOWS { NODE } else { peer };
    let reply = key.reply_to(*address, preferred);
    let mut search = Search { reply, owner, result: EEXIST, window_of };
    skb::repeat((PROBES + LAST_RESORT_PROBES) as u32, &mut search, probe::<A>);
    match search.result {
        0 => {}
        EEXIST => return Err(Counter::NoFreePort),
        _ => return Err(Counter::TableFull),
    }
    let (reply, port) = (&search.reply, search.reply.destination_port);

    let inserted = insert(key, peer, slot, (address, port), uplink);
    if inserted != 0 {
        A::ports().remove(reply).ok();
    }
    // If another CPU created the same flow first, this packet uses that one.
    if matches!(inserted, 0 | EEXIST) { Ok(()) } else { Err(Counter::TableFull) }
}

/// Creates a flow whose packets are not masqueraded, replacing one that another peer left under
/// that key.
#[inline(never)]
pub fn open_untranslated<A: Family>(
    key: &Tuple<A>,
    peer: u64,
    slot: u32,
    opener: u32,
) -> Result<(), Counter> {
    if let Some(old) = flow(key) {
        replace(key, old);
    }
    limit::check_flow_quota(slot)?;
    match insert(key, peer, slot, (&key.source, key.source_port), opener) {
        0 | EEXIST => Ok(()),
        _ => Err(Counter::TableFull),
    }
}

#[inline(always)]
fn insert<A: Family>(
    key: &Tuple<A>,
    peer: u64,
    slot: u32,
    (address, port): (&A, u16),
    uplink_or_opener: u32,
) -> i32 {
    let Some(scratch) = entry(A::scratch().get_ptr_mut(0)) else { return ENOMEM };
    // The scratch value's other fields are never written, and stay zero.
    (scratch.peer, scratch.slot, scratch.address, scratch.port) = (peer, slot, *address, port);
    (scratch.sent_at, scratch.padding) =
        (skb::now(), scratch.padding.combine(*address, |_, _| uplink_or_opener));
    let result = errno(A::flows().insert(key, scratch, BPF_NOEXIST.into()));
    if result == 0 {
        limit::count_flow(slot);
    }
    result
}

/// Flattens a result to a number. A `Result` has undefined bits, in which LLVM could leave part of
/// a pointer that the verifier then rejects.
#[inline(always)]
fn errno(result: Result<(), i32>) -> i32 {
    result.err().unwrap_or(0)
}

/// The state of a search for a free port. `reply` holds the port to try next, and in the end the
/// one that was allocated.
struct Search<A> {
    reply: Tuple<A>,
    owner: Owner<A>,
    result: i32,
    /// The peer to whose window the search is limited, or [`NODE`] for all ports.
    window_of: u64,
}

#[expect(clippy::needless_borrows_for_generic_args, reason = "copies would take scarce stack")]
extern "C" fn probe<A: Family>(round: u64, search: &mut Search<A>) -> Repeat {
    search.result = errno(A::ports().insert(&search.reply, &search.owner, BPF_NOEXIST.into()));
    if search.result != EEXIST {
        return Repeat::Stop;
    }
    if !reclaim(&search.reply, round >= PROBES) {
        search.reply.destination_port = match search.window_of {
            NODE => flow::any_port(skb::random()),
            peer => flow::port_in_window(peer, skb::random()),
        };
    }
    Repeat::Again
}

/// Removes the flow `old`. Not inlined, since [`open`] has no stack to spare.
#[inline(never)]
fn replace<A: Family>(key: &Tuple<A>, old: &Flow<A>) {
    close(key, &key.reply_to(old.address, old.port));
}

#[inline(always)]
fn close<A: Family>(key: &Tuple<A>, reply: &Tuple<A>) {
    // Only the CPU that removes the flow removes its port. A second removal could hit the port
    // after a new flow has taken it.
    if A::flows().remove(key).is_ok() {
        A::ports().remove(reply).ok();
    }
}

/// Frees the port if its flow is finished. Returns whether the port is worth trying again.
#[inline(always)]
fn reclaim<A: Family>(reply: &Tuple<A>, is_last_resort: bool) -> bool {
    let Some(owner) = owner(reply) else { return true };
    let key = owner.flow(reply);
    let is_finished = flow(&key).is_some_and(|flow| {
        let now = skb::now();
        flow.has_port_of(reply)
            && flow.is_reclaimable(reply.protocol, reply.source_port, now)
            && (is_last_resort || !flow.may_be_held(reply.protocol, reply.source_port, now))
    });
    if is_finished {
        close(&key, reply);
    }
    is_finished
}

/// Updates the flow's times and TCP state for a packet on the kernel's path.
#[inline(always)]
pub fn note<A: Family>(flow: &mut Flow<A>, way: Way, packet: &Packet<A>, now: u64) {
    if packet.tcp_flags & (SYN | ACK) == SYN {
        (flow.outbound_ended, flow.inbound_ended, flow.answered_at) = (0, 0, 0);
    }
    // In a connection that is opened towards a peer, the peer's SYN-ACK is the first answer.
    let is_answer = match packet.tcp_flags & SYN {
        0 => way == Way::Inbound,
        _ => packet.tcp_flags & ACK != 0,
    };
    *(if is_answer { &mut flow.answered_at } else { &mut flow.sent_at }) = now;
    // Sequence numbers are not checked, so a reset may be forged: it counts only until the next
    // packet from the same side.
    const { assert!(FIN == flow::FIN && RST == flow::RESET) };
    let is_first_fin = packet.tcp_flags & !(flow.outbound_ended | flow.inbound_ended) & FIN != 0;
    let ended = way.pick(&mut flow.outbound_ended, &mut flow.inbound_ended);
    *ended = *ended & (FIN | CLOSED_FIRST)
        | packet.tcp_flags & (FIN | RST)
        | if is_first_fin { CLOSED_FIRST } else { 0 };
}
