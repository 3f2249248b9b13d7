//! The time, as an input of pure decisions.

use jiff::Timestamp;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For measuring how long something took. It never jumps.
    pub instant: Instant,
    /// For times that objects hold: an expiry, or a condition's last transition.
    pub time: Timestamp,
}

impl Now {
    pub fn read() -> Self {
        Self { instant: Instant::now(), time: Timestamp::now() }
    }

    #[cfg(test)]
    pub fn after(self, wait: std::time::Duration) -> Self {
        Self { instant: self.instant + wait, time: self.time + wait }
    }
}
