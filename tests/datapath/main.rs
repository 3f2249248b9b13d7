//! The shipped eBPF programs in a real kernel, with real sockets at both ends of a real tunnel.

mod attach;
mod closed;
mod direct;
mod limits;
mod maps;
mod nat;
mod packets;
mod policy;
mod topologies;
mod uplinks;

use wgnode_tests::{eventually, site_with_alice};
