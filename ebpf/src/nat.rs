//! The flow table: finds flows, makes them, and follows their state.

use aya_ebpf::bindings::BPF_NOEXIST;
use wgnode_abi::flow::{self, Flow, NODE, Owner, PORTS, Tuple, Way};
use wgnode_abi::{Counter, SECOND};

use crate::family::Family;
use crate::limit;
use crate::maps::{self, entry};
use crate::packet::{ACK, FIN, Packet, RST, SYN};
use crate::skb::{self, Repeat};

/// With nine ports in ten towards a destination in use, one new flow in a thousand finds none.
const PROBES: u32 = 64;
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

/// Makes the flow for `key`, in place of any that another peer or another uplink left there.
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
    // Over its quota the node still gets away from a port that a peer has.
    if peer != NODE {
        limit::room_for_a_flow(slot)?;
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
    let preferred = if peer == NODE { key.source_port } else { port_from(socket >> 8) };
    let mut search = Search { reply: key.reply_to(*address, preferred), owner, result: EEXIST };
    skb::repeat(PROBES, &mut search, probe::<A>);
    match search.result {
        0 => {}
        EEXIST => return Err(Counter::NoFreePort),
        _ => return Err(Counter::TableFull),
    }
    let (reply, port) = (&search.reply, search.reply.destination_port);

    let inserted = insert(key, peer, slot, address, port);
    if inserted != 0 {
        A::ports().remove(reply).ok();
    }
    // If another CPU made the same flow first, its port serves both.
    if matches!(inserted, 0 | EEXIST) { Ok(()) } else { Err(Counter::TableFull) }
}

/// Makes a flow whose replies leave as they are, in place of any that another peer left there.
#[inline(never)]
pub fn open_untranslated<A: Family>(key: &Tuple<A>, peer: u64, slot: u32) -> Result<(), Counter> {
    if let Some(old) = flow(key) {
        replace(key, old);
    }
    limit::room_for_a_flow(slot)?;
    match insert(key, peer, slot, &key.source, key.source_port) {
        0 | EEXIST => Ok(()),
        _ => Err(Counter::TableFull),
    }
}

#[inline(always)]
fn insert<A: Family>(key: &Tuple<A>, peer: u64, slot: u32, address: &A, port: u16) -> i32 {
    let Some(draft) = entry(A::draft().get_ptr_mut(0)) else { return ENOMEM };
    // Its other fields are never written, and stay zero.
    (draft.peer, draft.slot, draft.address, draft.port) = (peer, slot, *address, port);
    draft.sent_at = skb::now();
    let result = errno(A::flows().insert(key, draft, BPF_NOEXIST.into()));
    if result == 0 {
        limit::count_a_flow(slot);
    }
    result
}

/// A plain number has no undefined bits, in which LLVM could leave a pointer for the verifier to find.
#[inline(always)]
fn errno(result: Result<(), i32>) -> i32 {
    result.err().unwrap_or(0)
}

/// The search for a port. `reply` names the one to try next, or the one that was taken.
struct Search<A> {
    reply: Tuple<A>,
    owner: Owner<A>,
    result: i32,
}

#[expect(clippy::needless_borrows_for_generic_args, reason = "copies would take scarce stack")]
extern "C" fn probe<A: Family>(_round: u64, search: &mut Search<A>) -> Repeat {
    search.result = errno(A::ports().insert(&search.reply, &search.owner, BPF_NOEXIST.into()));
    if search.result != EEXIST {
        return Repeat::Stop;
    }
    if !reclaim(&search.reply) {
        search.reply.destination_port = port_from(skb::random());
    }
    Repeat::Again
}

/// A frame of its own, since [`open`] has no stack to spare.
#[inline(never)]
fn replace<A: Family>(key: &Tuple<A>, old: &Flow<A>) {
    close(key, &key.reply_to(old.address, old.port));
}

#[inline(always)]
fn close<A: Family>(key: &Tuple<A>, reply: &Tuple<A>) {
    // Whoever removes the flow removes its port, so no one removes a port that has a new owner.
    if A::flows().remove(key).is_ok() {
        A::ports().remove(reply).ok();
    }
}

/// Frees a port whose flow is spent.
#[inline(always)]
fn reclaim<A: Family>(reply: &Tuple<A>) -> bool {
    let Some(owner) = owner(reply) else { return true };
    let key = owner.flow(reply);
    let is_over = flow(&key).is_some_and(|flow| {
        flow.has_port_of(reply) && flow.is_spent(reply.protocol, reply.source_port, skb::now())
    });
    if is_over {
        close(&key, reply);
    }
    is_over
}

#[inline(always)]
fn port_from(number: u32) -> u16 {
    (PORTS.start + (number % u32::from(PORTS.end - PORTS.start)) as u16).to_be()
}

/// Notes a packet that is translated on the kernel's path.
#[inline(always)]
pub fn note<A: Family>(flow: &mut Flow<A>, way: Way, packet: &Packet<A>, now: u64) {
    if packet.tcp_flags & (SYN | ACK) == SYN {
        (flow.outbound_ended, flow.inbound_ended, flow.answered_at) = (0, 0, 0);
    }
    *way.pick(&mut flow.sent_at, &mut flow.answered_at) = now;
    // Sequence numbers are not checked here, so a reset counts only until its sender speaks again.
    const { assert!(FIN == flow::FIN && RST == flow::RESET) };
    let ended = way.pick(&mut flow.outbound_ended, &mut flow.inbound_ended);
    *ended = *ended & FIN | packet.tcp_flags & (FIN | RST);
}
