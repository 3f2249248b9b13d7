//! The fixed addresses and ranges of a lab cluster.

use std::net::Ipv4Addr;

/// The address that the API server advertises, and that its certificate and the kubeconfigs name.
pub const API_ADDRESS: Ipv4Addr = lan_address(1);
/// The API server's port.
pub const API_PORT: u16 = 6443;
/// The range of ClusterIPs.
pub const SERVICE_RANGE: &str = "10.31.0.0/16";
/// The range from which nodes get their pods' addresses.
pub const POD_RANGE: &str = "10.244.0.0/16";

/// The ClusterIP of the `kubernetes` Service.
pub(super) const API_SERVICE_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 31, 0, 1);
pub(super) const LAN_PREFIX: u8 = 24;
pub(super) const NODE_NAME: &str = "node-1";
pub(super) const NODE_ADDRESS: Ipv4Addr = lan_address(2);

/// An address on the LAN.
pub const fn lan_address(last_octet: u8) -> Ipv4Addr {
    Ipv4Addr::new(172, 30, 0, last_octet)
}
