//! The direct path: rewrite and redirect, past routing and netfilter, under a lease.
//!
//! A direction earns its lease when one of its packets crosses the kernel's path, from the near hook
//! to the far one, while the agent approves of the flow. That packet shows that policy and the
//! firewall let the flow through, and shows the device, the MACs and a size that the route carries.

use wgnode_abi::flow::{Tuple, Way};
use wgnode_abi::lease::{LEASE, Lease, Nomination};
use wgnode_abi::{Counter, MILLISECOND, PeerEntry, SECOND};

use crate::family::Family;
use crate::maps::{self, ACTIVITY, TERMS, entry};
use crate::packet::{ETHERNET_HEADER, EthernetHeader, FIN, Kind, Packet, Piece, RST, SYN};
use crate::skb::{self, Skb};
use crate::{Action, Outcome, limit};

/// A flow with this many packets in [`WINDOW`] is worth asking conntrack about.
const BUSY: u32 = 8;
const WINDOW: u64 = 2 * SECOND;
const BETWEEN_NOMINATIONS: u64 = 400 * MILLISECOND;
/// Linux takes no smaller path MTU than this.
const SMALLEST_MTU: u32 = 552;

const ACTIVITY_BITS: u32 = 14;
pub const ACTIVITY_CELLS: u32 = 1 << ACTIVITY_BITS;

/// Counts the packets, on the kernel's path, of the flows that hash to it. The flow of the packet
/// that makes it busy is nominated, which is most likely the busiest.
#[repr(C)]
pub struct Activity {
    since: u64,
    quiet_until: u64,
    packets: u32,
    padding: u32,
}

#[inline(always)]
fn is_ordinary<A: Family>(packet: &Packet<A>) -> bool {
    packet.kind == Kind::Ports
        && packet.piece == Piece::Whole
        && !packet.has_options
        && packet.tcp_flags & (SYN | FIN | RST) == 0
}

/// At the near hook: sends the packet on if it has a lease, and else passes it.
#[inline(always)]
pub fn attempt<A: Family>(skb: Skb, packet: &Packet<A>, way: Way, slot: &mut u32) -> Outcome {
    if packet.kind != Kind::Ports {
        return Ok(Action::Pass);
    }
    let device = skb.device();
    let key = packet.tuple.in_tunnel(way.pick(device, 0));
    let Some(lease) = entry(A::leases().get_ptr_mut(key)) else { return Ok(Action::Pass) };
    if packet.tcp_flags & (SYN | FIN | RST) != 0 {
        // Conntrack must see a connection start and end, and all that follows until it is asked again.
        A::leases().remove(lease.opposite(way)).ok();
        A::leases().remove(key).ok();
        return Ok(Action::Pass);
    }
    let now = skb::now();
    if now < lease.until
        && is_ordinary(packet)
        && lease.from == device
        && packet.hop_limit > 1
        && (packet.payload..=skb.len()).contains(&(packet.start + packet.length))
        && packet.wire_size(skb) <= lease.longest
        && let Some(terms) = TERMS.get(lease.slot)
        && terms.stamp == lease.stamp
    {
        *slot = lease.slot;
        limit::charge(terms, lease.slot, way, packet.length, now)?;
        return send(skb, packet, lease, way);
    }
    lease.arriving_on = device;
    Ok(Action::Pass)
}

#[inline(always)]
fn send<A: Family>(skb: Skb, packet: &Packet<A>, lease: &mut Lease<A>, way: Way) -> Outcome {
    lease.packets = lease.packets.wrapping_add(1);
    packet.forward_as(skb, &lease.leaves_as, way)?;
    // For a device without a link header the kernel takes off the one that the packet has.
    if lease.ethernet != 0 {
        if packet.start == 0 {
            skb.prepend(ETHERNET_HEADER)?;
        }
        let header = EthernetHeader::new(lease.macs, A::ETHER_TYPE);
        match way {
            Way::Outbound => skb.overwrite(0, &header)?,
            Way::Inbound => skb.store(0, &header, 0)?,
        }
    }
    maps::count(Counter::Direct);
    Ok(skb.redirect(lease.to))
}

/// At the WireGuard hooks, for a packet on the kernel's path that the peer may send or get. It is
/// as the peer knows it.
#[inline(never)]
pub fn allowed<A: Family>(skb: Skb, packet: &Packet<A>, peer: &PeerEntry<A>, way: Way) {
    if !is_ordinary(packet) {
        return;
    }
    let flow = way.pick(packet.tuple, packet.tuple.reversed()).in_tunnel(peer.device);
    if let Some(outbound) = entry(A::leases().get_ptr_mut(flow))
        && let Some(lease) = match way {
            Way::Outbound => Some(outbound),
            Way::Inbound => entry(A::leases().get_ptr_mut(outbound.opposite(Way::Outbound))),
        }
        && lease.stamp != peer.stamp
    {
        (lease.until, lease.slot) = (0, peer.slot);
        fence();
        lease.stamp = peer.stamp;
    }

    let hash = maps::hash(maps::hash(flow.ports(), flow.source.words()), flow.destination.words());
    let Some(cell) = entry(ACTIVITY.get_ptr_mut(hash >> (32 - ACTIVITY_BITS))) else { return };
    let now = skb::now();
    if now >= cell.since + WINDOW {
        (cell.packets, cell.since) = (0, now);
    }
    cell.packets = cell.packets.wrapping_add(1);
    if cell.packets >= BUSY && now >= cell.quiet_until {
        nominate(flow, skb.device(), cell.packets);
        (cell.packets, cell.since, cell.quiet_until) = (0, now, now + BETWEEN_NOMINATIONS);
    }
}

/// At the far hook, for a packet that came by the kernel's path and is now as it will leave: gives
/// its direction a lease.
#[inline(never)]
pub fn crossed<A: Family>(skb: Skb, packet: &Packet<A>, way: Way) {
    let device = skb.device();
    if !is_ordinary(packet) {
        return;
    }
    let key = packet.tuple.in_tunnel(way.pick(0, device));
    let Some(approval) = entry(A::approvals().get_ptr_mut(key)) else { return };
    let Some(lease) = entry(A::leases().get_ptr_mut(approval.lease)) else { return };
    let (now, size) = (skb::now(), packet.wire_size(skb).max(SMALLEST_MTU));
    if now < lease.until {
        if lease.to == device {
            lease.longest = lease.longest.max(size);
        }
        return;
    }
    // Without a stamp or a device, this packet passed the near hook before the lease was entered.
    if now >= approval.until || lease.stamp == 0 || lease.arriving_on == 0 {
        return;
    }
    let Some(macs) = (if packet.start == 0 { Some([0; 3]) } else { skb.load(0) }) else { return };
    (lease.from, lease.to, lease.longest) = (lease.arriving_on, device, size);
    (lease.macs, lease.ethernet) = (macs, (packet.start != 0).into());
    fence();
    lease.until = approval.until.min(now + LEASE);

    // Conntrack has now seen the last of this direction for a while, which is the time to loosen it.
    let packets = core::mem::take(&mut lease.packets);
    match way {
        Way::Outbound => nominate(approval.lease, lease.from, packets),
        Way::Inbound => nominate(lease.opposite(way), device, packets),
    }
}

/// With no agent the ring fills up, and the flow loses only speed.
#[inline(always)]
fn nominate<A: Family>(flow: Tuple<A>, device: u32, packets: u32) {
    A::nominations().output::<Nomination<A>>(&Nomination { flow, device, packets }, 0).ok();
}

/// Another CPU must not see a lease before its terms.
#[inline(always)]
fn fence() {
    core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::Release);
}
