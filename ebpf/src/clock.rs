//! The time, for code that runs for every packet.

use crate::maps::{CLOCK, entry};
use crate::skb;

/// [`skb::now`], but called only once in each timer tick, during which that clock stands still. The
/// kernel inlines the reading of the tick count.
#[inline(always)]
pub fn now() -> u64 {
    let Some(clock) = entry(CLOCK.get_ptr_mut(0)) else { return skb::now() };
    let tick = skb::timer_ticks();
    if clock.tick != tick {
        (clock.tick, clock.now) = (tick, skb::now());
    }
    clock.now
}
