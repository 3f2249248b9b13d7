//! Enforces each peer's limits: speed, number of flows, and ICMP errors for rejected packets.

use wgnode_abi::flow::Way;
use wgnode_abi::peer::{PeerLimits, flag};
use wgnode_abi::{Address, Counter, MILLISECOND, PeerEntry, SECOND};

use crate::maps::{self, ENDED, LIMITS, METERS, QUOTA_PRESSURE, entry};
use crate::skb;

/// A peer gets at most 100 ICMP errors and records of rejections a second, with a burst of 100.
const BETWEEN_REJECTIONS: u64 = 10 * MILLISECOND;

/// Applies the speed limit on the kernel's path. A peer without a limit skips the map lookup.
#[inline(always)]
pub fn police<A: Address>(
    peer: &PeerEntry<A>,
    way: Way,
    bytes: u32,
    now: u64,
) -> Result<(), Counter> {
    match peer.has(flag::LIMITED).then(|| LIMITS.get(peer.slot)).flatten() {
        Some(limits) => charge(limits, peer.slot, way, bytes, now),
        None => Ok(()),
    }
}

#[inline(always)]
pub fn charge(
    limits: &PeerLimits,
    slot: u32,
    way: Way,
    bytes: u32,
    now: u64,
) -> Result<(), Counter> {
    let rate = way.pick(&limits.upload, &limits.download);
    if rate.cost != 0
        && let Some(meter) = entry(METERS.get_ptr_mut(slot))
    {
        let until = way.pick(&mut meter.upload_until, &mut meter.download_until);
        if !spend(until, rate.time_for(bytes), rate.burst, now) {
            return Err(way.pick(Counter::UploadLimit, Counter::DownloadLimit));
        }
    }
    Ok(())
}

#[inline(always)]
pub fn may_report_rejection(slot: u32) -> bool {
    entry(METERS.get_ptr_mut(slot)).is_some_and(|meter| {
        spend(&mut meter.rejections_until, BETWEEN_REJECTIONS, SECOND, skb::now())
    })
}

/// Takes `time` from a rate limiter's allowance, and returns whether the packet may pass. Any
/// remaining allowance admits a packet and the excess becomes debt, so that a large packet has the
/// same chance as a small one.
#[inline(always)]
pub fn spend(until: &mut u64, time: u64, burst: u64, now: u64) -> bool {
    // A debt of over twice the burst was run up under an earlier, lower limit, and is forgiven.
    if *until > now && *until <= now + 2 * burst {
        return false;
    }
    let earliest = now.saturating_sub(burst);
    if !(earliest..=now).contains(until) {
        *until = earliest + time;
    } else {
        maps::add(until, time);
    }
    true
}

/// How many flows count against the quota of the peer in `slot`, or of the node for slot 0.
#[inline(always)]
pub fn flows_of(slot: u32) -> u64 {
    match (METERS.get(slot), ENDED.get(slot)) {
        (Some(meter), Some(ended)) => meter.opened.saturating_sub(*ended),
        _ => 0,
    }
}

/// Fails if the slot has used up its flow quota.
#[inline(always)]
pub fn check_flow_quota(slot: u32) -> Result<(), Counter> {
    if has_room(slot, 1) { Ok(()) } else { Err(Counter::OverQuota) }
}

#[inline(always)]
pub fn has_half_of_quota(slot: u32) -> bool {
    has_room(slot, 2)
}

/// Whether the slot has used less than its quota divided by `divisor`.
#[inline(always)]
fn has_room(slot: u32, divisor: u64) -> bool {
    let (flows, Some(limits)) = (flows_of(slot), LIMITS.get(slot)) else { return false };
    if 2 * flows >= limits.flows
        && let Some(pressure) = entry(QUOTA_PRESSURE.get_ptr_mut(0))
    {
        *pressure = pressure.wrapping_add(1);
    }
    divisor * flows < limits.flows
}

#[inline(always)]
pub fn count_flow(slot: u32) {
    if let Some(meter) = entry(METERS.get_ptr_mut(slot)) {
        maps::add(&mut meter.opened, 1);
    }
    if slot != 0 {
        maps::count(Counter::Opened);
    }
}
