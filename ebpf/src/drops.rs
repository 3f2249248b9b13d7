//! Counts dropped packets by reason and peer, and records the tuple of the last one of each.

use aya_ebpf::bindings::BPF_NOEXIST;
use wgnode_abi::flow::Tuple;
use wgnode_abi::{Counter, DropKey, Drops};

use crate::maps::{self, DROPS, LIMITS, entry};
use crate::packet::{Family, Packet};
use crate::skb::{self, Skb};

#[inline(never)]
pub fn note<A: Family>(skb: Skb, link_header: u32, reason: Counter, slot: u32) {
    maps::count(reason);
    let key =
        DropKey { peer: LIMITS.get(slot).map_or(0, |limits| limits.id), reason: reason as u64 };
    if DROPS.get_ptr(key).is_none() {
        DROPS.insert(key, Drops::default(), BPF_NOEXIST.into()).ok();
    }
    let Some(drops) = entry(DROPS.get_ptr_mut(key)) else { return };
    maps::add(&mut drops.count, 1);
    drops.last_at = skb::now();
    // For a truncated packet, this records the fields that could be read.
    let mut packet = Packet::<A>::at(link_header);
    packet.read(skb);
    let Tuple { source, destination, source_port, destination_port, protocol } = packet.tuple;
    let (source, destination) = (source.widened(), destination.widened());
    drops.last = Tuple { source, destination, source_port, destination_port, protocol };
}
