//! Accepts packets for the addresses that a name in one of the peer's rules has led to.

use aya_ebpf::maps::lpm_trie::Key;
use wgnode_abi::hosts::{HostEntry, HostKey, LATER_FRAGMENT, owner};
use wgnode_abi::{PeerEntry, protocol};

use crate::maps::HOSTS;
use crate::packet::{Family, Fragment, Kind, Packet, SYN};
use crate::skb;

/// What the entry for a packet's destination says.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Closed,
    Open,
    /// The name's time is over. The packet may pass if it belongs to a flow that is open.
    Expired,
}

#[inline(always)]
pub fn access<A: Family>(packet: &Packet<A>, peer: &PeerEntry<A>) -> Access {
    let tuple = &packet.tuple;
    let protocol = match packet.kind {
        // An IPv4 option can be a source route, as for any other rule.
        _ if A::VERSION == 4 && packet.has_options => return Access::Closed,
        _ if packet.fragment == Fragment::Later => LATER_FRAGMENT,
        Kind::Other | Kind::Malformed => return Access::Closed,
        _ => tuple.protocol as u8,
    };
    match look_up(peer, &tuple.destination, protocol.into(), tuple.destination_port.into()) {
        // Without its first packet, neither a connection nor a datagram comes about.
        Access::Expired
            if protocol == LATER_FRAGMENT
                || packet.kind == Kind::IcmpError
                || protocol == protocol::TCP && packet.tcp_flags & SYN == 0 =>
        {
            Access::Open
        }
        access => access,
    }
}

/// `port` is in network order.
#[inline(never)]
pub fn look_up<A: Family>(peer: &PeerEntry<A>, to: &A, protocol: u32, port: u32) -> Access {
    let key = HostKey::new(owner(peer), to.widened(), protocol as u8, port as u16);
    let Some(entry) = HOSTS.get(Key::new(HostKey::BITS, key)) else { return Access::Closed };
    let (entry, now): (*const HostEntry, _) = (entry, skb::now());
    // SAFETY: the kernel keeps a map value while the program runs, and lets programs write it.
    unsafe {
        let used_at = (&raw const (*entry).used_at).cast_mut();
        let is_open = now < (*entry).expires_at;
        // An address that was never used while it was open has no connection to keep.
        if is_open || used_at.read_volatile() != 0 {
            used_at.write_volatile(now);
        }
        if is_open { Access::Open } else { Access::Expired }
    }
}
