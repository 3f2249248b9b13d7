//! The agent's part of the direct path. The programs make and use offloads, and the agent:
//!
//! - approves a flow if its conntrack entry allows, and keeps that entry alive (`round`, `worker`);
//! - ends all offloads when the node's routing or firewall changes (`validity`, `watch`);
//! - grows the table as it fills (`growth`).

mod growth;
mod refresh;
mod round;
mod validity;
mod watch;
mod worker;

pub use self::watch::OffloadWatch;
pub use self::worker::OffloadWorker;
