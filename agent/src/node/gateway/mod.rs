//! This node as a gateway. `apply` programs all of it, and `change` only some peers.

mod apply;
mod change;
mod floating;
mod log;
mod revoke_only;
mod sites;
mod snapshot;
mod state;

pub use self::change::PeerChanges;
pub use self::snapshot::{NodeSnapshot, SnapshotHandle};
pub use self::state::Gateway;
