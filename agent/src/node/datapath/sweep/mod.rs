//! Removes NAT flows that have expired or whose peer is gone, which frees their ports and their share
//! of the peer's quota.
//!
//! `expiry`, `schedule` and `usage` are pure, and `worker` is the thread that reads and writes the maps.

mod expiry;
mod schedule;
mod usage;
mod worker;

pub use self::worker::SweepWorker;
