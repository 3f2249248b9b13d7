//! The shipped eBPF programs in a real kernel, with real sockets at both ends of a real tunnel.

mod addresses;
mod attach;
mod closed;
mod cni;
mod direct;
mod limits;
mod nat;
mod packets;
mod policy;
mod ports;
mod teams;
mod topologies;
mod transit;
mod uplinks;

use wgnode_tests::{eventually, maps, site_with_alice};
