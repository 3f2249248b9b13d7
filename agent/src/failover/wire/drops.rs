//! Counts the messages that are dropped.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Malformed,
    /// No Lease has its sender's key. That is so for a moment after any agent's start.
    UnknownSender,
    Forged,
    Replayed,
}

const NAMES: [&str; 4] = ["malformed", "unknown_sender", "forged", "replayed"];

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a message was dropped: {}", NAMES[*self as usize])
    }
}

impl std::error::Error for Refusal {}

#[derive(Default)]
pub struct Drops([AtomicU64; NAMES.len()]);

impl Drops {
    pub fn count(&self, refusal: Refusal) {
        self.0[refusal as usize].fetch_add(1, Relaxed);
    }

    /// Counts the error if it is a [`Refusal`].
    pub fn note(&self, error: &anyhow::Error) {
        error.downcast_ref().into_iter().for_each(|refusal| self.count(*refusal));
    }

    pub fn by_reason(&self) -> BTreeMap<String, u64> {
        NAMES
            .iter()
            .zip(&self.0)
            .map(|(name, count)| ((*name).to_owned(), count.load(Relaxed)))
            .collect()
    }
}
