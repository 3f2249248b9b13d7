//! The controller's install settings.

use ipnetwork::IpNetwork;
use wgnode_core::bounds::Bounds;

#[derive(Clone)]
pub struct Options {
    /// The namespace that wgnode is installed in.
    pub namespace: String,
    /// wgnode's own image, for the relay beside wstunnel. Without it `spec.tunnel` is refused.
    pub image: Option<String>,
    /// Whether the cluster gives pods their user, as OpenShift does, and refuses one that names its own.
    pub assigns_users: bool,
    pub bounds: Bounds,
    /// The prefixes that networks may have routed from every node.
    pub cluster_route_ranges: Vec<IpNetwork>,
}
