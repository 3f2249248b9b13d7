//! The `Wireguard` and `WireguardPeer` resources, as they are stored and as people write them.
//!
//! The types are loose on purpose: they hold whatever the schema admits, so that one bad value
//! cannot break a watch. `wgnode-core` turns them into types that cannot be wrong.

mod crd;
pub mod manifest;
mod object;
mod peer;
mod problem;
mod rules;
mod wireguard;

pub use crd::crds;
pub use object::{Object, ObjectId, Spec};
pub use peer::*;
pub use problem::Problem;
pub use wireguard::*;

/// The API group, which is wireguard-operator's so that its manifests apply unchanged.
pub const GROUP: &str = "vpn.wireguard-operator.io";
pub const VERSION: &str = "v1alpha1";
pub const API_VERSION: &str = "vpn.wireguard-operator.io/v1alpha1";

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
