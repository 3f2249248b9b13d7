//! The `Wireguard`, `WireguardPeer`, `WireguardPolicy` and `WireguardBlock` resources, as they are
//! stored and as people write them.
//!
//! The types are permissive on purpose: they hold whatever the schema admits, so that one bad value
//! cannot break a watch. `wgnode-core` validates them into strict types.

mod block;
mod crd;
mod decode;
mod group;
pub mod manifest;
mod object;
mod peer;
mod policy;
mod problem;
mod rules;
mod schema;
mod wireguard;

pub use block::*;
pub use crd::{all_crds, crds};
pub use group::{API_VERSION, GROUP, VERSION};
pub use object::{Object, ObjectId, Spec};
pub use peer::*;
pub use policy::*;
pub use problem::Problem;
pub use wireguard::*;
