//! Real Kubernetes in throwaway namespaces.
//!
//! All of it shares one LAN, a bridge in the control plane's namespace, with no way out:
//!
//! ```text
//! 172.30.0.1 control plane ─┬─ 172.30.0.2 node (emulated), pods in 10.244.0.0/24
//!                           └─ 172.30.0.N attached hosts
//! ```

mod api;
mod audit;
mod control_plane;
mod credentials;
mod full;
mod node;
pub mod objects;

use std::net::Ipv4Addr;

pub use api::Api;
pub use audit::{Audit, Request};
pub use control_plane::ControlPlane;
pub use full::Cluster;

/// The address that the API server advertises, and that its certificate and the kubeconfigs name.
pub const API_ADDRESS: Ipv4Addr = lan_address(1);
/// The API server's port.
pub const API_PORT: u16 = 6443;
/// The range of ClusterIPs.
pub const SERVICE_RANGE: &str = "10.31.0.0/16";
/// The range from which nodes get their pods' addresses.
pub const POD_RANGE: &str = "10.244.0.0/16";

const API_SERVICE_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 31, 0, 1);
const LAN_PREFIX: u8 = 24;

/// An address on the LAN.
pub const fn lan_address(last_octet: u8) -> Ipv4Addr {
    Ipv4Addr::new(172, 30, 0, last_octet)
}
