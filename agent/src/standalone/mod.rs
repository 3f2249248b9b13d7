//! The same core without a cluster: manifest files in, and a state folder in place of the API server.

mod files;
mod resolver;
mod state;
mod up;

pub use self::files::Files;
pub use self::resolver::{Manifests, Resolved, resolve_all};
pub use self::state::{State, StoredNetwork, StoredPeer};
pub use self::up::up;
