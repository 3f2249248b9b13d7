//! Reads EndpointSlices.

use std::net::IpAddr;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use wgnode_api::ObjectId;

pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
pub const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
pub const KUBERNETES_MANAGERS: [&str; 2] =
    ["endpointslice-controller.k8s.io", "endpointslicemirroring-controller.k8s.io"];

pub fn label<'a>(slice: &'a EndpointSlice, key: &str) -> Option<&'a str> {
    slice.metadata.labels.as_ref()?.get(key).map(String::as_str)
}

/// The address and the node of each ready endpoint.
pub fn ready_endpoints(slice: &EndpointSlice) -> impl Iterator<Item = (IpAddr, Option<String>)> {
    (slice.endpoints.iter().flatten())
        .filter(|endpoint| endpoint.conditions.as_ref().is_none_or(|is| is.ready != Some(false)))
        .filter_map(|endpoint| {
            Some((endpoint.addresses.first()?.parse().ok()?, endpoint.node_name.clone()))
        })
}

pub fn service_of(slice: &EndpointSlice) -> Option<ObjectId> {
    Some(ObjectId::of(&slice.metadata).sibling(label(slice, SERVICE_NAME)?))
}
