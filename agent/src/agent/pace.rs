//! Limits how often the Lease is written ahead of its renewal.

use std::time::Duration;

use tokio::time::Instant;

/// The least time between two writes, however fast peers change.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// The time between two writes while changes keep coming. One write reports any number of peers.
const SUSTAINED_PAUSE: Duration = Duration::from_millis(500);
/// After a quiet time, this many writes may come sooner than that.
const BURST: u32 = 8;

/// A token bucket, kept as the time at which it will be full again.
pub struct Pace {
    full_at: Instant,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { full_at: now }
    }

    /// Notes a write that has ended at `now`, and returns how long to wait before the next.
    pub fn pause_after_write(&mut self, now: Instant) -> Duration {
        self.full_at = self.full_at.max(now) + SUSTAINED_PAUSE;
        (self.full_at - now).saturating_sub(BURST * SUSTAINED_PAUSE).max(SHORTEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_changes_are_reported_at_once_and_a_stream_of_them_twice_a_second() {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        for _ in 0..2 {
            let pauses = [(); 30].map(|()| {
                let pause = pace.pause_after_write(now);
                now += pause;
                pause
            });
            assert_eq!(pauses[..8], [SHORTEST_PAUSE; 8]);
            assert_eq!(pauses[12..], [SUSTAINED_PAUSE; 18]);
            now += BURST * SUSTAINED_PAUSE;
        }
    }
}
