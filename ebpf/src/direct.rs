//! The direct path: rewrite and redirect, past routing and netfilter, under a lease.
//!
//! A direction earns its lease when one of its packets crosses the kernel's path, from the near hook
//! to the far one, while the agent approves of the flow. That packet shows that the firewall lets
//! the flow through, and shows the device, the MACs and a size that the route carries.

use wgnode_abi::flow::{Flow, LEASE, Nomination, Tuple};
use wgnode_abi::{Counter, MILLISECOND, Peer, SECOND, protocol};

use crate::Outcome;
use crate::family::Family;
use crate::maps::{self, entry};
use crate::nat::Way;
use crate::packet::{ETHERNET_HEADER, EthernetHeader, FIN, Kind, Packet, Piece, RST, SYN};
use crate::skb::{self, Skb};

/// A flow with this many packets in [`WINDOW`] is worth asking conntrack about.
const BUSY: u32 = 8;
const WINDOW: u64 = 2 * SECOND;
const BETWEEN_NOMINATIONS: u64 = 400 * MILLISECOND;
/// Linux takes no smaller path MTU than this.
const SMALLEST_MTU: u32 = 552;

#[inline(always)]
fn is_ordinary<A: Family>(packet: &Packet<A>) -> bool {
    packet.kind == Kind::Ports
        && packet.piece == Piece::Whole
        && !packet.has_options
        && packet.tcp_flags & (SYN | FIN | RST) == 0
}

/// At the near hook: whether the packet goes direct. If so, rewrite it and call [`send`].
#[inline(always)]
pub fn admits<A: Family>(
    skb: Skb,
    packet: &Packet<A>,
    peer: &Peer<A>,
    flow: &mut Flow<A>,
    way: Way,
    now: u64,
) -> bool {
    if packet.tcp_flags & (SYN | FIN | RST) != 0 {
        // Conntrack must see a connection start and end, and all that follows until it is asked again.
        (flow.outbound.lease_until, flow.inbound.lease_until) = (0, 0);
        flow.epoch = flow.epoch.wrapping_add(1);
    }
    let direction = way.of(flow);
    let admitted = now < direction.lease_until
        && peer.flags & Peer::<A>::DIRECT_PATH != 0
        && is_ordinary(packet)
        && direction.from == skb.device()
        && packet.hop_limit > 1
        && (packet.payload..=skb.len()).contains(&(packet.start + packet.length))
        && packet.wire_size(skb) <= direction.longest.into();
    if admitted {
        direction.last_seen = now;
        direction.packets = direction.packets.wrapping_add(1);
    } else {
        direction.arriving_on = skb.device();
    }
    admitted
}

#[inline(always)]
pub fn send<A: Family>(skb: Skb, flow: &mut Flow<A>, way: Way) -> Outcome {
    let direction = way.of(flow);
    // For a device without a link header the kernel takes off the one that the packet has.
    if direction.ethernet != 0 {
        skb.prepend(ETHERNET_HEADER)?;
        skb.store(0, &EthernetHeader::new(direction.macs, A::ETHER_TYPE), 0)?;
    }
    maps::count(Counter::Direct);
    Ok(skb.redirect(direction.to))
}

/// At the far hook, for a packet that came by the kernel's path: renews its direction's lease.
#[inline(always)]
pub fn crossed<A: Family>(
    skb: Skb,
    packet: &Packet<A>,
    key: &Tuple<A>,
    flow: &mut Flow<A>,
    way: Way,
) {
    if !is_ordinary(packet) || !flow.is_answered() {
        return;
    }
    let now = skb::now();
    let size = packet.wire_size(skb).clamp(SMALLEST_MTU, u16::MAX.into()) as u16;
    let (epoch, was_asked) = (flow.epoch, flow.quiet_until != 0);
    let direction = way.of(flow);
    direction.packets = direction.packets.wrapping_add(1);
    if now < direction.lease_until {
        if direction.to == skb.device() {
            direction.longest = direction.longest.max(size);
        }
        return;
    }
    // Short flows, which are most of them, never get as far as the lookup.
    if was_asked
        && let Some(approval) = entry(A::approvals().get_ptr_mut(key))
        && approval.epoch == epoch
        && let Some(macs) = if packet.start == 0 { Some([0; 3]) } else { skb.load(0) }
    {
        (direction.from, direction.to) = (direction.arriving_on, skb.device());
        (direction.macs, direction.ethernet) = (macs, (packet.start != 0).into());
        direction.longest = size;
        // Another CPU must not see the lease before its terms.
        core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::Release);
        direction.lease_until = approval.until.min(now + LEASE);
    }
    let is_leased = now < direction.lease_until;
    nominate(key, flow, now, is_leased && key.is(protocol::TCP));
}

/// Puts a busy flow to the agent. A TCP flow that conntrack has just seen the last of for a while is
/// put to it in any case, so that the entry is loosened after that packet and not before.
#[inline(never)]
fn nominate<A: Family>(key: &Tuple<A>, flow: &mut Flow<A>, now: u64, is_leaving_conntrack: bool) {
    let packets = flow.outbound.packets.wrapping_add(flow.inbound.packets);
    let is_slow = now >= flow.counted_since + WINDOW;
    let is_busy = !is_slow && packets >= BUSY && now >= flow.quiet_until;
    if is_busy || is_leaving_conntrack {
        let packets = if is_busy { packets } else { 0 };
        let nomination = Nomination { flow: *key, epoch: flow.epoch, packets };
        // With no agent the ring fills up, and the flow loses only speed.
        A::nominations().output::<Nomination<A>>(&nomination, 0).ok();
    }
    if is_busy {
        flow.quiet_until = now + BETWEEN_NOMINATIONS;
    }
    if is_busy || is_slow {
        (flow.outbound.packets, flow.inbound.packets, flow.counted_since) = (0, 0, now);
    }
}
