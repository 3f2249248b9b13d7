//! What a peer may use: speed, flows and answers to rejected packets.

use wgnode_abi::flow::Way;
use wgnode_abi::peer::{PeerLimits, flag};
use wgnode_abi::{Address, Counter, MILLISECOND, PeerEntry, SECOND};

use crate::maps::{self, ENDED, METERS, TERMS, entry};
use crate::skb;

/// A peer gets 100 answers a second, and as many in a burst.
const BETWEEN_REJECTIONS: u64 = 10 * MILLISECOND;

/// On the kernel's path, where only a peer with a limit pays for looking it up.
#[inline(always)]
pub fn police<A: Address>(peer: &PeerEntry<A>, way: Way, bytes: u32) -> Result<(), Counter> {
    match peer.has(flag::LIMITED).then(|| TERMS.get(peer.slot)).flatten() {
        Some(terms) => charge(terms, peer.slot, way, bytes, skb::now()),
        None => Ok(()),
    }
}

#[inline(always)]
pub fn charge(
    terms: &PeerLimits,
    slot: u32,
    way: Way,
    bytes: u32,
    now: u64,
) -> Result<(), Counter> {
    let rate = way.pick(&terms.upload, &terms.download);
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
pub fn may_be_told(slot: u32) -> bool {
    entry(METERS.get_ptr_mut(slot)).is_some_and(|meter| {
        spend(&mut meter.rejections_until, BETWEEN_REJECTIONS, SECOND, skb::now())
    })
}

/// Any allowance that is left admits a packet, and the rest is owed: a large packet has the same
/// chance as a small one.
#[inline(always)]
fn spend(until: &mut u64, time: u64, burst: u64, now: u64) -> bool {
    // A debt beyond that dates from a lower limit.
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

/// Fails if the peer in `slot`, or in slot 0 the node, has all the flows that it may have.
#[inline(always)]
pub fn room_for_a_flow(slot: u32) -> Result<(), Counter> {
    match (TERMS.get(slot), METERS.get(slot), ENDED.get(slot)) {
        (Some(terms), Some(meter), Some(ended))
            if meter.opened.saturating_sub(*ended) >= terms.flows =>
        {
            Err(Counter::OverQuota)
        }
        _ => Ok(()),
    }
}

#[inline(always)]
pub fn count_a_flow(slot: u32) {
    if let Some(meter) = entry(METERS.get_ptr_mut(slot)) {
        maps::add(&mut meter.opened, 1);
    }
    if slot != 0 {
        maps::count(Counter::Opened);
    }
}
