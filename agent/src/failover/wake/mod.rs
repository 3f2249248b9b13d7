//! Starts the handshakes after a takeover. A client would wait 15 s before it started one itself.
//!
//! `schedule` decides whom to wake when, `dead_data` hears clients that still use a dead session, and
//! `run` is the loop around them.

mod dead_data;
mod run;
mod schedule;

pub use self::run::wake;
