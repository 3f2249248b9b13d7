//! Runs both of the controller's loops against an in-memory store, on a simulated clock.
//!
//! The caches, the plans and the scheduler are the real ones. Only the I/O is replaced.

mod agent;
mod cluster;
mod convergence;
mod process;
mod server;
mod store;

pub use self::cluster::{Cluster, NETWORK, PEER, POLICY};
pub use self::server::Fault;
