//! Reads EndpointSlices.

use k8s_openapi::api::discovery::v1::EndpointSlice;
use wgnode_api::ObjectId;

pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
pub const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
pub const KUBERNETES_MANAGERS: [&str; 2] =
    ["endpointslice-controller.k8s.io", "endpointslicemirroring-controller.k8s.io"];

pub fn label<'a>(slice: &'a EndpointSlice, key: &str) -> Option<&'a str> {
    slice.metadata.labels.as_ref()?.get(key).map(String::as_str)
}

pub fn service_of(slice: &EndpointSlice) -> Option<ObjectId> {
    Some(ObjectId::of(&slice.metadata).sibling(label(slice, SERVICE_NAME)?))
}
