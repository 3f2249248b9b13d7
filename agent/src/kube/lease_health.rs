//! How often a gateway renews its Lease, and what the controller may conclude from the renewals.

use std::time::Duration;

use tokio::time::Instant;

/// The time from the start of one renewal to the start of the next.
pub const RENEW_EVERY: Duration = Duration::from_secs(2);
pub const RETRY_AFTER: Duration = Duration::from_millis(500);
pub const VALID: Duration = Duration::from_secs(7);
/// The longest gap between steady renewals. An API server outage that is long enough to expire one
/// live gateway's Lease leaves a longer gap than this in every other gateway's renewals.
const LONGEST_GAP: Duration = Duration::from_secs(4);
/// After such a gap, how long a gateway must renew before it may take over. The active gateway has
/// that long to renew too.
const PROBATION: Duration = Duration::from_millis(3500);

#[derive(Clone, Copy)]
pub struct LeaseHealth {
    valid_for: Duration,
    /// When the last renewal was seen.
    seen_at: Option<Instant>,
    /// Since when renewals have come without a gap.
    steady_since: Instant,
}

impl LeaseHealth {
    pub fn after(
        before: Option<Self>,
        valid_for: Duration,
        seen_at: Option<Instant>,
        now: Instant,
    ) -> Self {
        let unbroken = before.filter(|before| before.is_within(LONGEST_GAP, now));
        Self { valid_for, seen_at, steady_since: unbroken.map_or(now, |run| run.steady_since) }
    }

    pub fn is_alive(self, now: Instant) -> bool {
        self.is_within(self.valid_for, now)
    }

    /// Whether the renewals show that the API server has been working. If so, a gateway that has
    /// been silent meanwhile has really failed.
    pub fn is_steady(self, now: Instant) -> bool {
        self.is_within(LONGEST_GAP, now)
            && self.seen_at.is_some_and(|seen| seen >= self.steady_since + PROBATION)
    }

    fn is_within(self, age: Duration, now: Instant) -> bool {
        self.seen_at.is_some_and(|seen| now.duration_since(seen) < age)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    const STEP: usize = 100;

    /// When the controller first finds the first gateway dead and the second steady. All in ms. Each
    /// begins at its `phase` and cannot renew while it is `cut_off`; the watch is back `lag` later.
    fn failover(phases: [u64; 2], cut_off: [Range<u64>; 2], lag: u64) -> Option<u64> {
        let (start, mut due) = (Instant::now(), phases);
        let (mut health, mut is_unseen) = ([None::<LeaseHealth>; 2], [false; 2]);
        let is_blind = |time| {
            !cut_off[1].is_empty() && (cut_off[1].start..cut_off[1].end + lag).contains(&time)
        };
        (0..40_000).step_by(STEP).find(|time| {
            let now = start + Duration::from_millis(*time);
            for gateway in 0..2 {
                if *time >= due[gateway] {
                    let works = !cut_off[gateway].contains(time);
                    due[gateway] += if works { RENEW_EVERY } else { RETRY_AFTER }.as_millis() as u64;
                    is_unseen[gateway] |= works;
                }
                if !is_blind(*time) && std::mem::take(&mut is_unseen[gateway]) {
                    health[gateway] = Some(LeaseHealth::after(health[gateway], VALID, Some(now), now));
                }
            }
            matches!(health, [Some(active), Some(standby)] if !active.is_alive(now) && standby.is_steady(now))
        })
    }

    fn all_phases() -> impl Iterator<Item = [u64; 2]> {
        let phases = || (0..2000).step_by(STEP);
        phases().flat_map(move |one| phases().map(move |other| [one, other]))
    }

    #[test]
    fn no_outage_of_the_api_server_causes_a_failover() {
        for length in (3000..10_000).step_by(3 * STEP) {
            for (phases, lag) in all_phases().zip([0, 500, 1000].into_iter().cycle()) {
                let outage = 10_000..10_000 + length;
                let found = failover(phases, [outage.clone(), outage], lag);
                assert_eq!(found, None, "{length} ms, {phases:?}, {lag}");
            }
        }
    }

    #[test]
    fn a_dead_gateway_is_replaced_within_a_lease_or_soon_after_an_outage() {
        for phases in all_phases() {
            let found = failover(phases, [10_000..u64::MAX, 0..0], 0).unwrap();
            assert!((15_000..=17_000).contains(&found), "{found}, {phases:?}");
            let found = failover(phases, [10_000..u64::MAX, 10_000..20_000], 0).unwrap();
            assert!((23_500..=25_000).contains(&found), "{found}, {phases:?}");
        }
    }
}
