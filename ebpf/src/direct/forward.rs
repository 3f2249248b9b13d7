//! Sends a packet on the direct path.

use wgnode_abi::Counter;
use wgnode_abi::flow::Way;
use wgnode_abi::offload::{Route, config_of_both, exit, ticks};

use super::table;
use crate::action::{Action, Outcome};
use crate::maps::{self, LIMITS};
use crate::packet::{ETHERNET_HEADER, EthernetHeader, Family, Packet};
use crate::skb::Skb;
use crate::{clock, flow_log, limit};

/// At an ingress hook: forwards the packet if its flow has an active offload, and otherwise passes
/// it to the kernel.
#[inline(always)]
pub fn try_forward<A: Family>(skb: Skb, packet: &Packet<A>, way: Way, slot: &mut u32) -> Outcome {
    let action = match way {
        _ if A::VERSION == 4 => forward(skb, packet, way, slot),
        Way::Outbound => in_own_frame::<A, true>(skb, packet, slot),
        Way::Inbound => in_own_frame::<A, false>(skb, packet, slot),
    }?;
    if let Action::Redirect = action
        && let Some(limits) = LIMITS.get(*slot).filter(|limits| flow_log::is_on(limits.config_hash))
    {
        match way {
            Way::Outbound => flow_log::count_sent(packet, skb.device(), limits.id),
            Way::Inbound => log_reply(packet, limits.id),
        }
    }
    Ok(action)
}

/// Finds the offload again, since [`forward`] has no stack left for logging.
#[inline(never)]
fn log_reply<A: Family>(packet: &Packet<A>, peer: u64) {
    let Some(control) = A::control().get(0) else { return };
    let set = control.set_of(packet.tuple.digest(control.seed.into()));
    if let Some((_, offload)) = table::find(set, &packet.tuple) {
        let arrives_as = &offload.route.leaves_as;
        flow_log::count_received(packet, arrives_as, arrives_as.device(), peer);
    }
}

/// With IPv6's addresses, the hooks have no stack to spare.
#[inline(never)]
fn in_own_frame<A: Family, const IS_OUTBOUND: bool>(
    skb: Skb,
    packet: &Packet<A>,
    slot: &mut u32,
) -> Outcome {
    forward(skb, packet, if IS_OUTBOUND { Way::Outbound } else { Way::Inbound }, slot)
}

#[inline(always)]
fn forward<A: Family>(skb: Skb, packet: &Packet<A>, way: Way, slot: &mut u32) -> Outcome {
    let Some(control) = A::control().get(0).filter(|_| packet.is_offloadable()) else {
        return Ok(Action::Pass);
    };
    let key = packet.tuple.in_tunnel(way.pick(skb.device(), 0));
    let digest = key.digest(control.seed.into());
    let Some((_, offload)) = table::find(control.set_of(digest), &key) else {
        return Ok(Action::Pass);
    };
    let now = clock::now();
    if !offload.is_current(control, now) {
        return Ok(Action::Pass);
    }
    // SAFETY: references are valid. The reads are volatile so that the copies which pass the seal's
    // check are those that are used.
    let (route, exit): (Route<A>, u8) = unsafe {
        ((&raw const offload.route).read_volatile(), (&raw const offload.exit).read_volatile())
    };
    let is_between_peers = way == Way::Outbound && exit == exit::OTHER_PEER;
    let receiver = if is_between_peers { LIMITS.get(route.link[0]) } else { None };
    let Some(limits) = LIMITS.get(route.slot.into()) else { return Ok(Action::Pass) };
    let config =
        config_of_both(limits.config_hash, receiver.map_or(0, |limits| limits.config_hash));
    if route.seal(exit, digest, control.generation, config) != offload.seal
        || way == Way::Inbound && route.link[0] != skb.device()
        || !(packet.payload..=skb.len()).contains(&(packet.start + packet.length))
        || packet.wire_size(skb) > route.longest.into()
    {
        return Ok(Action::Pass);
    }

    *slot = route.slot.into();
    limit::charge(limits, *slot, way, packet.length, now)?;
    if let Some(limits) = receiver {
        limit::charge(limits, route.link[0], Way::Inbound, packet.length, now)
            .inspect_err(|_| *slot = route.link[0])?;
    }
    (offload.packets, offload.used_at) = (offload.packets.saturating_add(1), ticks(now));
    packet.forward_as(skb, &route.leaves_as, way)?;
    // If the output device has no link header, the kernel strips the packet's own.
    if way == Way::Outbound && exit == exit::ETHERNET {
        skb.prepend(ETHERNET_HEADER)?;
        skb.overwrite(0, &EthernetHeader::new(route.link, A::ETHER_TYPE))?;
    }
    maps::count(Counter::Direct);
    Ok(skb.redirect(route.leaves_as.device()))
}
