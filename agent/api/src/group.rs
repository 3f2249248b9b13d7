//! The API group and version of the resources.

/// The API group, which is wireguard-operator's so that its manifests apply unchanged.
pub const GROUP: &str = "vpn.wireguard-operator.io";
pub const VERSION: &str = "v1alpha1";
pub const API_VERSION: &str = "vpn.wireguard-operator.io/v1alpha1";
