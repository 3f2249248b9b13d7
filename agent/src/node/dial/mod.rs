//! Dials the peers that have an endpoint, while this node is their network's active gateway.
//!
//! The agent sends each keepalive itself. WireGuard's own timer would go on after the agent has died,
//! and keep pulling the site back from the gateway that has taken over.

mod call;
mod dialer;
mod names;

pub use self::dialer::{DialState, Dialer};
