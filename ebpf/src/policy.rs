//! Decides where a peer may send, and towards which destinations it is not masqueraded.

use aya_ebpf::maps::lpm_trie::Key;
use wgnode_abi::failover::GATEWAYS;
use wgnode_abi::peer::{Purpose, RangeKey, flag, range};
use wgnode_abi::policy::{ACCEPT, ACCEPTS_SOMETHING, PolicyKey, REJECT, REPLY_ONLY};
use wgnode_abi::{Counter, PeerEntry, protocol};

use crate::maps::{self, FAILOVER, POLICY, SETTINGS, VERDICT_CACHE_BITS, entry};
use crate::packet::{Family, Fragment, Kind, Packet};

/// Fails for a destination that is closed whatever the peer's policy says. `on_node` is the
/// destination after aliasing.
#[inline(always)]
pub fn guard<A: Family>(
    packet: &Packet<A>,
    peer: &PeerEntry<A>,
    on_node: &A,
) -> Result<(), Counter> {
    let purpose = match packet.kind {
        Kind::Ports if packet.tuple.destination_port == 53u16.to_be() => Purpose::Dns,
        Kind::EchoRequest | Kind::EchoReply | Kind::IcmpError => Purpose::Icmp,
        _ if packet.fragment == Fragment::Later => Purpose::LaterFragment,
        _ => Purpose::Other,
    };
    let to = &packet.tuple.destination;
    if peer.is_kept_from(*to, purpose) {
        return Err(Counter::ClosedAddress);
    }
    if packet.kind == Kind::Ports
        && FAILOVER.get(0).is_some_and(|settings| settings.port == packet.tuple.destination_port)
        && (range_of(GATEWAYS, to) != range::NONE || A::VERSION == 4 && packet.has_options)
    {
        return Err(Counter::ClosedAddress);
    }
    // A node takes these packets on any of its addresses, which are not all known here.
    if packet.tuple.is(protocol::UDP)
        && packet.tuple.destination_port != 0
        && SETTINGS.get(0).is_some_and(|all| all.transit_port == packet.tuple.destination_port)
    {
        return Err(Counter::ClosedAddress);
    }
    // An IPv4 option can be a source route, whose final destination would escape this check.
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

/// The verdict of the compiled policy with the root `table`.
#[inline(always)]
pub fn verdict<A: Family>(packet: &Packet<A>, table: u64) -> u64 {
    let tuple = &packet.tuple;
    match packet.fragment {
        Fragment::Later => best_of_any_port(&tuple.destination, table),
        // An IPv4 option can be a source route, whose final destination the rules would not see.
        _ if A::VERSION == 4 && packet.has_options => REJECT,
        _ => verdict_at(&tuple.destination, tuple.protocol, tuple.destination_port, table),
    }
}

/// The verdict on the peer's answer to the packet, which comes from `sender`. Without this check, a
/// flow that a new rule rejects would go on towards the peer.
#[inline(always)]
pub fn verdict_on_answer<A: Family>(packet: &Packet<A>, sender: &A, table: u64) -> u64 {
    // An ICMP error may come from any router, and a later fragment is useless without the first.
    match packet.kind == Kind::IcmpError || packet.fragment == Fragment::Later {
        true => ACCEPT,
        false => verdict_at(sender, packet.tuple.protocol, packet.tuple.source_port, table),
    }
}

#[inline(never)]
fn best_of_any_port<A: Family>(to: &A, table: u64) -> u64 {
    match lookup(PolicyKey::destination(table, *to)) {
        REJECT => REJECT,
        ports if ports & ACCEPTS_SOMETHING != 0 => ACCEPT,
        _ => REPLY_ONLY,
    }
}

#[inline(never)]
fn verdict_at<A: Family>(to: &A, protocol: u32, port: u16, table: u64) -> u64 {
    let (to, protocol_and_port) = (*to, protocol << 16 | u32::from(port));
    let cell =
        maps::hash(protocol_and_port ^ table as u32, to.words()) >> (32 - VERDICT_CACHE_BITS);
    let Some(last) = entry(A::verdicts().get_ptr_mut(cell)) else { return REJECT };
    if last.table == table
        && last.protocol_and_port == protocol_and_port
        && last.destination.same(&to)
    {
        return ACCEPT;
    }
    let verdict = match lookup(PolicyKey::destination(table, to)) {
        REJECT => REJECT,
        ports => lookup(PolicyKey::port::<A>(ports, protocol as u8, port)),
    };
    if verdict == ACCEPT {
        (last.table, last.protocol_and_port, last.destination) = (table, protocol_and_port, to);
    }
    verdict
}

#[inline(always)]
fn lookup(key: PolicyKey) -> u64 {
    POLICY.get(Key::new(PolicyKey::BITS, key)).copied().unwrap_or(REJECT)
}
