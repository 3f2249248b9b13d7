//! Approves flows for the direct path. The programs request it for busy flows, and conntrack's entry
//! for each decides.
//!
//! `decide` and `grants` are pure, `round` puts their results in the order that is safe, and `worker`
//! is the thread that talks to the kernel.

mod decide;
#[cfg(test)]
mod fake;
mod grants;
mod round;
mod worker;

pub use self::worker::OffloadWorker;
