//! Asks the API server whether a Service leads anywhere. kube-proxy rejects packets for one that
//! does not, after all that the gateway's own maps and routes show.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use wgnode_api::ObjectId;

use super::inspection::Inspection;
use crate::kube::client::list;
use crate::kube::slices::{SERVICE_NAME, ready_endpoints};

/// A question must be answered also while the API server is down.
const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(2);

#[derive(Clone)]
pub struct ServiceFacts {
    pub has_endpoint: bool,
    /// Each with its protocol, in upper case.
    pub ports: BTreeSet<(String, i32)>,
}

/// `None` without a cluster, or if the Service cannot be read.
pub(super) async fn read(inspection: &Inspection, id: &ObjectId) -> Option<ServiceFacts> {
    let requests = inspection.requests.as_ref()?;
    let named = ListParams::default().fields(&format!("metadata.name={}", id.name));
    let of_service = ListParams::default().labels(&format!("{SERVICE_NAME}={}", id.name));
    let both = futures::future::try_join(
        list::<Service>(requests.api(&id.namespace), named),
        list::<EndpointSlice>(requests.api(&id.namespace), of_service),
    );
    let (services, slices) = tokio::time::timeout(TIMEOUT, both).await.ok()?.ok()?;
    let ports = services.into_iter().next()?.spec?.ports.into_iter().flatten();
    Some(ServiceFacts {
        has_endpoint: slices.iter().flat_map(ready_endpoints).next().is_some(),
        ports: ports.map(|port| (port.protocol.unwrap_or("TCP".to_owned()), port.port)).collect(),
    })
}
