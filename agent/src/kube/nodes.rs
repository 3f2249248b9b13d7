//! A Node's addresses.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Node;

#[derive(Clone, Default, PartialEq)]
pub struct NodeAddresses {
    pub external: Vec<IpAddr>,
    pub internal: Vec<IpAddr>,
}

impl NodeAddresses {
    pub fn of(node: Node) -> Self {
        let all = node.status.and_then(|status| status.addresses).unwrap_or_default();
        let of_type = |kind: &str| {
            let found = all.iter().filter(|address| address.type_ == kind);
            found.filter_map(|address| address.address.parse().ok()).collect()
        };
        Self { external: of_type("ExternalIP"), internal: of_type("InternalIP") }
    }

    pub fn internal_first(&self) -> impl Iterator<Item = IpAddr> {
        self.internal.iter().chain(&self.external).copied()
    }
}
