//! Decides when to sweep. A sweep reads every flow, so it is frequent only while room is short.

use wgnode_abi::SECOND;

use super::usage::is_crowded;

const INTERVAL: u64 = 20 * SECOND;
/// The interval after a start, and while peers are being removed.
const SHORT_INTERVAL: u64 = 5 * SECOND;
const FULL_INTERVAL: u64 = 300 * SECOND;
/// Sweeps go on for this long after room was last short, until the flows of that time can be reclaimed.
const AFTER_PRESSURE: u64 = 12 * SECOND;

/// Counts that cost little to read, and only grow.
#[derive(Clone, Copy, Default)]
pub struct Signals {
    pub opened: u64,
    /// How often a new flow has found its quota half used, or the table full.
    pub pressure: u64,
    /// How many addresses and routes peers have given up.
    pub releases: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Sweep {
    /// Whether a flow may have lost its peer.
    pub checks_peers: bool,
    /// Whether to look for what a killed agent left behind, and for removed peers' drop records.
    pub is_full: bool,
}

pub struct Schedule {
    last: Signals,
    at_sweep: Signals,
    swept_at: u64,
    full_at: u64,
    pressed_until: u64,
}

impl Schedule {
    pub fn new(signals: Signals, now: u64) -> Self {
        let full_at = now + SHORT_INTERVAL;
        Self { last: signals, at_sweep: signals, swept_at: now, full_at, pressed_until: 0 }
    }

    /// Call this each second. `kept` is what the last sweep left in the fuller table.
    pub fn due(&mut self, signals: Signals, kept: u64, capacity: u64, now: u64) -> Option<Sweep> {
        let last = std::mem::replace(&mut self.last, signals);
        let flows = kept + signals.opened.saturating_sub(self.at_sweep.opened);
        if signals.pressure != last.pressure
            || signals.opened != last.opened && is_crowded(flows, capacity)
        {
            self.pressed_until = now + AFTER_PRESSURE;
        }
        let has_releases = signals.releases != self.at_sweep.releases;
        let interval = if has_releases { SHORT_INTERVAL } else { INTERVAL };
        let is_full = now >= self.full_at;
        if !is_full && now >= self.pressed_until && now < self.swept_at + interval {
            return None;
        }
        (self.at_sweep, self.swept_at) = (signals, now);
        if is_full {
            self.full_at = now + FULL_INTERVAL;
        }
        Some(Sweep { checks_peers: is_full || has_releases, is_full })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sweeps of the first minute, for a table of 100 flows that has `kept`.
    fn sweeps(kept: u64, signals: impl Fn(u64) -> Signals) -> Vec<(u64, Sweep)> {
        let mut schedule = Schedule::new(signals(0), 0);
        let due = |time| Some((time, schedule.due(signals(time), kept, 100, time * SECOND)?));
        (1..=60).filter_map(due).collect()
    }

    fn times(kept: u64, signals: impl Fn(u64) -> Signals) -> Vec<u64> {
        sweeps(kept, signals).into_iter().map(|(time, _)| time).collect()
    }

    #[test]
    fn a_table_is_swept_rarely_while_it_has_room_or_gets_no_new_flow() {
        assert_eq!(times(99, |_| Signals::default()), [5, 25, 45]);
        assert_eq!(times(10, |time| Signals { opened: time, ..Signals::default() }), [5, 25, 45]);
    }

    #[test]
    fn it_is_swept_each_second_from_when_a_new_flow_finds_room_short() {
        let expected: Vec<u64> = [5, 25].into_iter().chain(30..42).collect();
        let step = |time, size| if time < 30 { 0 } else { size };
        assert_eq!(
            times(10, |time| Signals { opened: step(time, 40), ..<_>::default() }),
            expected
        );
        assert_eq!(
            times(0, |time| Signals { pressure: step(time, 1), ..<_>::default() }),
            expected
        );
    }

    #[test]
    fn peers_are_looked_up_only_in_a_full_sweep_and_soon_after_one_has_gone() {
        let found = sweeps(0, |time| Signals { releases: (time > 6).into(), ..Signals::default() });
        let sweep = |time, checks_peers, is_full| (time, Sweep { checks_peers, is_full });
        assert_eq!(
            found[..3],
            [sweep(5, true, true), sweep(10, true, false), sweep(30, false, false)]
        );
    }
}
