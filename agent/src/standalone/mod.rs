//! wgnode without a cluster: manifest files and a state folder take the place of the API server.
//!
//! `files` reads the manifests, `resolver` does the controller's work on them, `source` stores the
//! result in `state`, and `up` programs the node.

mod files;
mod finding;
#[cfg(test)]
pub mod fixtures;
mod objects;
mod origins;
mod policies;
mod ports;
mod records;
mod resolver;
mod source;
mod state;
mod up;

pub use self::files::{Files, Manifests};
pub use self::finding::{Finding, admission_findings};
pub use self::resolver::{Resolved, resolve_all};
pub use self::state::{State, StoredNetwork, StoredPeer};
pub use self::up::up;
