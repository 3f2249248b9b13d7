//! Real Kubernetes in throwaway namespaces.
//!
//! All of it shares one LAN, a bridge in the control plane's namespace, with no way out:
//!
//! ```text
//! 172.30.0.1 control plane ─┬─ 172.30.0.2 node (emulated), pods in 10.244.0.0/24
//!                           └─ 172.30.0.N attached hosts
//! ```

mod addresses;
mod api;
mod audit;
mod control_plane;
mod credentials;
mod full;
mod node;
pub mod objects;
pub mod pair;

pub use addresses::{API_ADDRESS, API_PORT, POD_RANGE, SERVICE_RANGE, lan_address};
pub use api::Api;
pub use audit::{Audit, Request};
pub use control_plane::ControlPlane;
pub use full::Cluster;
