//! Cluster routes on this node: a VXLAN device, its programs, and the routes into it. Gateways and the
//! other nodes share this.

mod device;
mod state;

pub use self::state::{Transit, TransitReport, remove};
