//! Where a peer may send.

use aya_ebpf::maps::lpm_trie::Key;
use wgnode_abi::policy::{ACCEPT, PolicyKey, REJECT};
use wgnode_abi::{Peer, protocol};

use crate::family::Family;
use crate::maps::POLICY;
use crate::packet::{Kind, Packet, Piece};

/// What no peer may reach, whatever its rules say: a tenant must not gain the node.
#[inline(always)]
pub fn is_closed<A: Family>(packet: &Packet<A>, peer: &Peer<A>) -> bool {
    let to = packet.tuple.destination;
    // A later fragment is of no use without the first, which is judged by its ports.
    let is_later = packet.piece == Piece::Later;
    let is_dns = packet.kind == Kind::Ports && packet.tuple.destination_port == 53u16.to_be();
    if to.same(&peer.gateway) {
        let serves_dns = peer.flags & Peer::<A>::GATEWAY_DNS != 0;
        let is_icmp = matches!(packet.kind, Kind::EchoRequest | Kind::EchoReply | Kind::IcmpError);
        return !(is_later || is_icmp || is_dns && serves_dns);
    }
    // NodeLocal DNS and the clouds' resolvers are on such addresses.
    to.is_unroutable() || to.is_link_local_or_metadata() && !is_dns
}

/// Looks the packet up in the compiled policy that starts at `table`.
#[inline(never)]
pub fn accepts<A: Family>(packet: &Packet<A>, table: u64) -> bool {
    let ports = lookup(packet.tuple.destination.policy_key(table));
    if ports == REJECT || packet.piece == Piece::Later {
        return ports != REJECT;
    }
    // An IPv4 option can be a source route, which names a destination that the rules never saw.
    if A::VERSION == 4 && packet.has_options {
        return false;
    }
    let selector = match packet.tuple.protocol as u8 {
        icmp if icmp == A::ICMP => protocol::ICMP,
        // The other family's ICMP is some other protocol here.
        protocol::ICMP => protocol::ICMPV6,
        other => other,
    };
    lookup(PolicyKey::new(ports, selector, packet.tuple.destination_port.to_ne_bytes())) == ACCEPT
}

#[inline(always)]
fn lookup(key: PolicyKey) -> u64 {
    POLICY.get(Key::new(PolicyKey::BITS, key)).copied().unwrap_or(REJECT)
}
