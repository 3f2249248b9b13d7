//! Addresses for the maps that hold both families.

use std::net::IpAddr;

use wgnode_abi::{Address, V4, V6};

/// An IPv4 address is mapped into IPv6.
pub fn widened(address: IpAddr) -> V6 {
    match address {
        IpAddr::V4(v4) => V4::new(v4).widened(),
        IpAddr::V6(v6) => V6::new(v6),
    }
}
