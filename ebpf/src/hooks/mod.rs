//! The four tc hooks. A request passes `from_peer` and `to_uplink`, and its reply `from_uplink` and
//! `to_peer`.
//!
//! Each hook sets `slot` once it knows the packet's peer, so that a drop is counted for that peer.

mod connections;
mod errors;
mod fragments;
mod inbound;
mod outbound;

pub use self::inbound::{from_uplink, to_peer};
pub use self::outbound::{from_peer, to_uplink};
