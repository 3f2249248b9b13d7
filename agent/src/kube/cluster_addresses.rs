//! The cluster's own addresses, besides its nodes', which no pool or route may overlap.

use std::net::IpAddr;
use std::time::Duration;

use ipnetwork::IpNetwork;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::Api;
use tokio::time::timeout;

use super::client::Requests;

/// An agent's full pass waits for the list of Service ranges, so the wait is short.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);

/// The cluster's Service ranges, or `None` if the API server does not answer. The list is empty
/// before Kubernetes 1.33, which has no ServiceCIDR resource.
pub async fn service_ranges(requests: &Requests) -> Option<Vec<IpNetwork>> {
    let api = Api::<ServiceCIDR>::all(requests.0.clone());
    let listed = match timeout(LIST_TIMEOUT, api.list(&Default::default())).await.ok()? {
        Ok(listed) => listed.items,
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        Err(_) => return None,
    };
    let ranges = listed.into_iter().filter_map(|range| range.spec?.cidrs).flatten();
    Some(ranges.filter_map(|range| range.parse().ok()).collect())
}

/// The API servers' addresses, from the slice `default/kubernetes`.
pub fn api_servers(slice: EndpointSlice) -> Vec<IpAddr> {
    let all = slice.endpoints.into_iter().flatten().flat_map(|endpoint| endpoint.addresses);
    all.filter_map(|address| address.parse().ok()).collect()
}

/// None for a headless Service.
pub fn cluster_ips(service: Service) -> Vec<IpAddr> {
    let all = service.spec.and_then(|spec| spec.cluster_ips).unwrap_or_default();
    all.iter().filter_map(|address| address.parse().ok()).collect()
}
