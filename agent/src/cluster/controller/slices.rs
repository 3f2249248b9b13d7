//! The EndpointSlices that lead a network's Service to its gateway.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Endpoints, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};
use wgnode_api::ObjectId;
use wgnode_core::pool::Family;

use super::gateways::Gateway;
use super::service::udp_port;
use super::world::World;
use crate::cluster::names::{self, MANAGER};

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

fn of_service(world: &World, service: &ObjectId, is_meant: impl Fn(&str) -> bool) -> Vec<ObjectId> {
    let matches = |slice: &&EndpointSlice| {
        service_of(slice).as_ref() == Some(service)
            && label(slice, MANAGED_BY).is_some_and(&is_meant)
    };
    world
        .slices
        .in_namespace(&service.namespace)
        .filter(matches)
        .map(|slice| ObjectId::of(&slice.metadata))
        .collect()
}

/// One slice for each of the Service's families. A former gateway is removed rather than marked
/// unready, since only that makes kube-proxy flush its UDP conntrack entries.
pub async fn ensure(
    world: &mut World,
    network: &ObjectId,
    service: &Service,
    gateway: Option<&Gateway>,
    port: i32,
) -> Result<()> {
    let service_id = ObjectId::of(&service.metadata);
    let families =
        service.spec.as_ref().and_then(|spec| spec.ip_families.clone()).unwrap_or_default();
    let mut kept = Vec::new();
    for family in Family::ALL.into_iter().filter(|family| families.contains(&family.to_string())) {
        let id = service_id.sibling(format!(
            "{}-{}",
            service_id.name,
            family.to_string().to_lowercase()
        ));
        let endpoint = gateway.and_then(|gateway| {
            let address = gateway.report.addresses.iter().find(|address| Family::of(**address) == family)?;
            // MetalLB announces a Service only from nodes that its endpoints name.
            Some(json!({"addresses": [address], "nodeName": gateway.node, "conditions": {"ready": true}}))
        });
        let name = udp_port(service).and_then(|port| port.name.clone()).unwrap_or_default();
        let mut labels = names::labels(&network.name);
        labels.extend(
            [(SERVICE_NAME, service_id.name.as_str()), (MANAGED_BY, MANAGER)]
                .map(|(k, v)| (k.to_owned(), v.to_owned())),
        );
        let owner = json!({"apiVersion": "v1", "kind": "Service", "name": service_id.name, "uid": service.metadata.uid, "controller": true});
        let wanted = json!({
            "metadata": {"namespace": id.namespace, "name": id.name, "labels": labels, "ownerReferences": [owner]},
            "addressType": family.to_string(),
            "endpoints": endpoint.as_slice(),
            "ports": [{"name": name, "protocol": "UDP", "port": port}],
        });
        write(world, &id, wanted).await?;
        kept.push(id);
    }
    let ours = of_service(world, &service_id, |manager| manager == MANAGER);
    delete(world, ours.into_iter().filter(|id| !kept.contains(id)).collect()).await?;

    // Kubernetes leaves its own behind when a selector goes, and would mirror the Endpoints anew.
    let leftovers =
        of_service(world, &service_id, |manager| KUBERNETES_MANAGERS.contains(&manager));
    if !leftovers.is_empty() && service.spec.as_ref().is_some_and(|spec| spec.selector.is_none()) {
        world.requests.delete::<Endpoints>(&service_id).await?;
        delete(world, leftovers).await?;
    }
    Ok(())
}

async fn write(world: &mut World, id: &ObjectId, wanted: Value) -> Result<()> {
    let slice: EndpointSlice = serde_json::from_value(wanted.clone())?;
    let existing = match world.slices.get(id) {
        Some(existing) => Some(existing.clone()),
        None => world.requests.get(id).await?,
    };
    let is_right = |found: &EndpointSlice| {
        let labels = slice.metadata.labels.iter().flatten();
        json!(found.endpoints).as_array().cloned().unwrap_or_default()
            == wanted["endpoints"].as_array().cloned().unwrap_or_default()
            && (&found.ports, &found.metadata.owner_references)
                == (&slice.ports, &slice.metadata.owner_references)
            && labels.into_iter().all(|(key, value)| label(found, key) == Some(value))
    };
    let written = match existing {
        Some(found) if is_right(&found) => return Ok(()),
        Some(found) => world.requests.patch(&found, wanted).await?,
        None => world.requests.create(&slice).await?,
    };
    world.slices.remember(written, |slice| slice);
    Ok(())
}

/// Leaves the Service to wireguard-operator's pod.
pub async fn remove(world: &mut World, network: &ObjectId) -> Result<()> {
    delete(world, of_service(world, &names::service(network), |manager| manager == MANAGER)).await
}

async fn delete(world: &mut World, slices: Vec<ObjectId>) -> Result<()> {
    for id in slices {
        world.requests.delete::<EndpointSlice>(&id).await?;
        world.slices.remove(id);
    }
    Ok(())
}
