//! This node as a gateway. `apply` programs all of it, and `change` only some peers.

mod apply;
mod change;
mod closed_ranges;
mod log;
mod snapshot;
mod state;

pub use self::change::PeerChanges;
pub use self::snapshot::{NodeSnapshot, SnapshotHandle};
pub use self::state::Gateway;
