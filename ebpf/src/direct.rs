//! The direct path: rewrites the packets of an offloaded flow and redirects them past routing and
//! netfilter.
//!
//! One direction of a flow is offloaded when one of its packets takes the kernel's path, from our
//! ingress hook to our egress hook, while the agent's approval lasts. That packet proves that
//! policy and the firewall accept the flow, and supplies the output device, the MACs and a size
//! that the route carries.

use wgnode_abi::flow::{Tuple, Way};
use wgnode_abi::offload::{OFFLOAD_LIFETIME, Offload, OffloadRequest};
use wgnode_abi::{Counter, MILLISECOND, PeerEntry, SECOND};

use crate::action::{Action, Outcome};
use crate::limit;
use crate::maps::{self, ACTIVITY, ACTIVITY_BITS, LIMITS, entry};
use crate::packet::{
    ETHERNET_HEADER, EthernetHeader, FIN, Family, Fragment, Kind, Packet, RST, SYN,
};
use crate::skb::{self, Skb};

/// A flow with this many packets within [`WINDOW`] is worth offloading.
const BUSY: u32 = 8;
const WINDOW: u64 = 2 * SECOND;
const BETWEEN_REQUESTS: u64 = 400 * MILLISECOND;
/// Linux accepts no smaller path MTU (`min_pmtu`), so a packet of this size fits any route.
const SMALLEST_MTU: u32 = 552;

/// Whether the direct path can carry the packet: unfragmented TCP or UDP without IP options, that
/// neither opens nor closes a connection.
#[inline(always)]
fn is_offloadable<A: Family>(packet: &Packet<A>) -> bool {
    packet.kind == Kind::Ports
        && packet.fragment == Fragment::Whole
        && !packet.has_options
        && packet.tcp_flags & (SYN | FIN | RST) == 0
}

/// At an ingress hook: forwards the packet if its flow has an active offload, and otherwise passes
/// it to the kernel.
#[inline(always)]
pub fn try_forward<A: Family>(skb: Skb, packet: &Packet<A>, way: Way, slot: &mut u32) -> Outcome {
    if packet.kind != Kind::Ports {
        return Ok(Action::Pass);
    }
    let device = skb.device();
    let key = packet.tuple.in_tunnel(way.pick(device, 0));
    let Some(offload) = entry(A::offloads().get_ptr_mut(key)) else { return Ok(Action::Pass) };
    if packet.tcp_flags & (SYN | FIN | RST) != 0 {
        // Conntrack must see a connection open and close, and every later packet until the agent
        // approves the flow again.
        A::offloads().remove(offload.opposite(way)).ok();
        A::offloads().remove(key).ok();
        return Ok(Action::Pass);
    }
    let now = skb::now();
    if now < offload.until
        && is_offloadable(packet)
        && offload.from == device
        && packet.hop_limit > 1
        && (packet.payload..=skb.len()).contains(&(packet.start + packet.length))
        && packet.wire_size(skb) <= offload.longest
        && let Some(limits) = LIMITS.get(offload.slot)
        && limits.config_hash == offload.config_hash
    {
        *slot = offload.slot;
        limit::charge(limits, offload.slot, way, packet.length, now)?;
        return send(skb, packet, offload, way);
    }
    offload.arriving_on = device;
    Ok(Action::Pass)
}

#[inline(always)]
fn send<A: Family>(skb: Skb, packet: &Packet<A>, offload: &mut Offload<A>, way: Way) -> Outcome {
    offload.packets = offload.packets.wrapping_add(1);
    packet.forward_as(skb, &offload.leaves_as, way)?;
    // If the output device has no link header, the kernel strips the packet's own.
    if offload.ethernet != 0 {
        if packet.start == 0 {
            skb.prepend(ETHERNET_HEADER)?;
        }
        let header = EthernetHeader::new(offload.macs, A::ETHER_TYPE);
        match way {
            Way::Outbound => skb.overwrite(0, &header)?,
            Way::Inbound => skb.store(0, &header, 0)?,
        }
    }
    maps::count(Counter::Direct);
    Ok(skb.redirect(offload.to))
}

/// At the WireGuard hooks, for an accepted packet on the kernel's path: records the peer's config
/// hash in the flow's offload, and requests approval if the flow is busy. `packet` must have the
/// addresses that the peer sees, not their alias.
#[inline(never)]
pub fn note_accepted<A: Family>(skb: Skb, packet: &Packet<A>, peer: &PeerEntry<A>, way: Way) {
    if !is_offloadable(packet) {
        return;
    }
    let flow = way.pick(packet.tuple, packet.tuple.reversed()).in_tunnel(peer.device);
    if let Some(outbound) = entry(A::offloads().get_ptr_mut(flow))
        && let Some(offload) = match way {
            Way::Outbound => Some(outbound),
            Way::Inbound => entry(A::offloads().get_ptr_mut(outbound.opposite(Way::Outbound))),
        }
        && offload.config_hash != peer.config_hash
    {
        (offload.until, offload.slot) = (0, peer.slot);
        fence();
        offload.config_hash = peer.config_hash;
    }

    let hash = maps::hash(maps::hash(flow.ports(), flow.source.words()), flow.destination.words());
    let Some(cell) = entry(ACTIVITY.get_ptr_mut(hash >> (32 - ACTIVITY_BITS))) else { return };
    let now = skb::now();
    if now >= cell.since + WINDOW {
        (cell.packets, cell.since) = (0, now);
    }
    cell.packets = cell.packets.wrapping_add(1);
    if cell.packets >= BUSY && now >= cell.quiet_until {
        request_approval(flow, skb.device(), cell.packets);
        (cell.packets, cell.since, cell.quiet_until) = (0, now, now + BETWEEN_REQUESTS);
    }
}

/// At an egress hook, for a packet that took the kernel's path and has its final addresses:
/// activates the offload of its direction, if the agent has approved it.
#[inline(never)]
pub fn activate<A: Family>(skb: Skb, packet: &Packet<A>, way: Way) {
    let device = skb.device();
    if !is_offloadable(packet) {
        return;
    }
    let key = packet.tuple.in_tunnel(way.pick(0, device));
    let Some(approval) = entry(A::approvals().get_ptr_mut(key)) else { return };
    let Some(offload) = entry(A::offloads().get_ptr_mut(approval.offload)) else { return };
    let (now, size) = (skb::now(), packet.wire_size(skb).max(SMALLEST_MTU));
    if now < offload.until {
        if offload.to == device {
            offload.longest = offload.longest.max(size);
        }
        return;
    }
    // Without a config hash or an input device, this packet passed the ingress hook before the
    // agent inserted the offload, and so proves nothing.
    if now >= approval.until || offload.config_hash == 0 || offload.arriving_on == 0 {
        return;
    }
    let Some(macs) = (if packet.start == 0 { Some([0; 3]) } else { skb.load(0) }) else { return };
    (offload.from, offload.to, offload.longest) = (offload.arriving_on, device, size);
    (offload.macs, offload.ethernet) = (macs, (packet.start != 0).into());
    fence();
    offload.until = approval.until.min(now + OFFLOAD_LIFETIME);

    // Conntrack will see no more of this direction for a while, so ask the agent now to renew the
    // approval and to relax conntrack's TCP checks again.
    let packets = core::mem::take(&mut offload.packets);
    match way {
        Way::Outbound => request_approval(approval.offload, offload.from, packets),
        Way::Inbound => request_approval(offload.opposite(way), device, packets),
    }
}

/// If no agent is running, the ring fills up and the flow stays on the kernel's path.
#[inline(always)]
fn request_approval<A: Family>(flow: Tuple<A>, device: u32, packets: u32) {
    A::requests().output::<OffloadRequest<A>>(&OffloadRequest { flow, device, packets }, 0).ok();
}

/// Keeps the compiler from reordering stores: another CPU must not see an offload as valid before
/// its other fields are written. An arm64 processor may still reorder them. Then one packet of this
/// accepted flow uses the flow's previous route, or is lost, and none gets past a policy.
#[inline(always)]
fn fence() {
    core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::Release);
}
