//! Failover between gateways, without the controller. docs/availability.md describes it.
//!
//! `coordinator` is the loop. `members` knows the other gateways from their heartbeats, and `election`
//! decides for each network who holds it. `replication` copies the holder's state to the standbys, and
//! `wake` starts the handshakes after a takeover. `wire` has all that travels between gateways.

mod coordinator;
mod election;
mod handle;
mod liveness;
mod local;
mod members;
mod network;
mod options;
mod replication;
mod requests;
pub mod status;
mod transport;
mod wake;
mod wire;

pub use self::handle::Failover;
pub use self::local::{Local, LocalNetwork, Outcome, Standing};
pub use self::options::Options;
