//! Where a peer may send, and where it keeps its address.

use aya_ebpf::maps::lpm_trie::Key;
use wgnode_abi::peer::{Purpose, RangeKey, flag, range};
use wgnode_abi::policy::{ACCEPT, PolicyKey, REJECT};
use wgnode_abi::{Counter, PeerEntry};

use crate::family::Family;
use crate::maps::{self, POLICY, entry};
use crate::packet::{Kind, Packet, Piece};

const REMEMBERED_BITS: u32 = 10;
pub const REMEMBERED: u32 = 1 << REMEMBERED_BITS;

/// A question that a policy has accepted. A table is named by its content, so that never goes stale.
#[repr(C)]
pub struct Remembered<A> {
    table: u64,
    protocol_and_port: u32,
    destination: A,
}

/// Fails for what no rule can open. `on_node` is the destination under its alias.
#[inline(always)]
pub fn guard<A: Family>(
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    on_node: &A,
) -> Result<(), Counter> {
    let purpose = match packet.kind {
        Kind::Ports if packet.tuple.destination_port == 53u16.to_be() => Purpose::Dns,
        Kind::EchoRequest | Kind::EchoReply | Kind::IcmpError => Purpose::Icmp,
        _ if packet.piece == Piece::Later => Purpose::LaterFragment,
        _ => Purpose::Other,
    };
    let to = &packet.tuple.destination;
    if peer.is_kept_from(*to, purpose) {
        return Err(Counter::ClosedAddress);
    }
    // An IPv4 option can be a source route, which names a destination that is not looked at here.
    if A::VERSION == 4 && packet.has_options && peer.has(flag::HAS_CLOSED_RANGES) {
        return Err(Counter::ClosedRange);
    }
    match if to.same(&peer.gateway) { range::NONE } else { range_of(0, on_node) } {
        range::NONE => Ok(()),
        range::RESERVED => Err(Counter::ClosedAddress),
        _ => Err(Counter::ClosedRange),
    }
}

#[inline(always)]
pub fn keeps_address<A: Family>(peer: &PeerEntry<A>, to: &A) -> bool {
    peer.has(flag::UNMASQUERADED)
        || peer.has(flag::HAS_EXCLUDED_RANGES) && range_of(peer.device, to) != range::NONE
}

#[inline(never)]
fn range_of<A: Family>(device: u32, address: &A) -> u32 {
    let key = Key::new(RangeKey::<A>::BITS, RangeKey { device, address: *address });
    A::ranges().get(&key).copied().unwrap_or(range::NONE)
}

/// Looks the packet up in the compiled policy that starts at `table`.
#[inline(never)]
pub fn accepts<A: Family>(packet: &Packet<A>, table: u64) -> bool {
    let (to, port) = (packet.tuple.destination, packet.tuple.destination_port);
    if packet.piece == Piece::Later {
        return lookup(PolicyKey::destination(table, to)) != REJECT;
    }
    // As above: the rules would never see where a source route leads.
    if A::VERSION == 4 && packet.has_options {
        return false;
    }
    let question = packet.tuple.protocol << 16 | u32::from(port);
    let cell = maps::hash(question ^ table as u32, to.words()) >> (32 - REMEMBERED_BITS);
    let Some(last) = entry(A::verdicts().get_ptr_mut(cell)) else { return false };
    if last.table == table && last.protocol_and_port == question && last.destination.same(&to) {
        return true;
    }
    let ports = lookup(PolicyKey::destination(table, to));
    let is_accepted = ports != REJECT
        && lookup(PolicyKey::port::<A>(ports, packet.tuple.protocol as u8, port)) == ACCEPT;
    if is_accepted {
        (last.table, last.protocol_and_port, last.destination) = (table, question, to);
    }
    is_accepted
}

#[inline(always)]
fn lookup(key: PolicyKey) -> u64 {
    POLICY.get(Key::new(PolicyKey::BITS, key)).copied().unwrap_or(REJECT)
}
