//! The EndpointSlices that lead a network's Services to its gateways and its tunnel.

use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Endpoints, Service, ServicePort};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};
use wgnode_api::ObjectId;
use wgnode_core::pool::Family;

use super::cache::ControllerCache;
use super::gateways::GatewayHealth;
use crate::kube::names::{self, MANAGER};
use crate::kube::slices::{KUBERNETES_MANAGERS, MANAGED_BY, SERVICE_NAME, label, service_of};

fn of_service(
    world: &ControllerCache,
    service: &ObjectId,
    is_meant: impl Fn(&str) -> bool,
) -> Vec<ObjectId> {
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

/// Where one port of a Service leads.
pub struct Backends<'a> {
    /// `None` if the Service has no such port.
    pub from: Option<&'a ServicePort>,
    pub port: i32,
    /// Each with its node: MetalLB announces a Service only from nodes that its endpoints name.
    pub endpoints: Vec<(IpAddr, Option<String>)>,
}

impl<'a> Backends<'a> {
    pub fn gateways(from: Option<&'a ServicePort>, port: i32, gateways: &[GatewayHealth]) -> Self {
        let addresses = gateways.iter().flat_map(|gateway| {
            gateway.report.addresses.iter().map(|a| (*a, Some(gateway.node.clone())))
        });
        Self { from, port, endpoints: addresses.collect() }
    }
}

/// The ready endpoints in the Service's slices of these managers.
pub fn endpoints(
    world: &ControllerCache,
    service: &ObjectId,
    managers: &[&str],
) -> Vec<(IpAddr, Option<String>)> {
    let slices = of_service(world, service, |manager| managers.contains(&manager));
    let all = slices
        .iter()
        .filter_map(|id| world.slices.get(id))
        .flat_map(|slice| slice.endpoints.iter().flatten());
    let ready = all
        .filter(|endpoint| endpoint.conditions.as_ref().is_none_or(|is| is.ready != Some(false)));
    let mut found: Vec<_> = ready
        .filter_map(|endpoint| {
            Some((endpoint.addresses.first()?.parse().ok()?, endpoint.node_name.clone()))
        })
        .collect();
    found.sort();
    found.dedup();
    found
}

/// One slice for each port and each of the Service's families. A former gateway is removed rather
/// than marked unready, since only that makes kube-proxy flush its UDP conntrack entries.
pub async fn ensure(
    world: &mut ControllerCache,
    network: &ObjectId,
    service: &Service,
    ports: &[Backends<'_>],
) -> Result<()> {
    let service_id = ObjectId::of(&service.metadata);
    let families =
        service.spec.as_ref().and_then(|spec| spec.ip_families.clone()).unwrap_or_default();
    let mut labels = names::labels(&network.name);
    labels.extend(
        [(SERVICE_NAME, service_id.name.as_str()), (MANAGED_BY, MANAGER)]
            .map(|(k, v)| (k.to_owned(), v.to_owned())),
    );
    let owner = json!({"apiVersion": "v1", "kind": "Service", "name": service_id.name, "uid": service.metadata.uid, "controller": true});
    let mut kept = Vec::new();
    for family in Family::ALL.into_iter().filter(|family| families.contains(&family.to_string())) {
        for Backends { from, port, endpoints } in ports {
            let Some(ServicePort { name, protocol, .. }) = from else { continue };
            let kind = if protocol.as_deref() == Some("UDP") { "" } else { "tcp-" };
            let id = service_id.sibling(format!(
                "{}-{kind}{}",
                service_id.name,
                family.to_string().to_lowercase()
            ));
            let endpoints = endpoints.iter().filter(|(address, _)| Family::of(*address) == family);
            let endpoint = |(address, node): &(IpAddr, Option<String>)| json!({"addresses": [address], "nodeName": node, "conditions": {"ready": true}});
            let wanted = json!({
                "metadata": {"namespace": id.namespace, "name": id.name, "labels": labels, "ownerReferences": [owner]},
                "addressType": family.to_string(),
                "endpoints": endpoints.map(endpoint).collect::<Vec<_>>(),
                "ports": [{"name": name.clone().unwrap_or_default(), "protocol": protocol, "port": port}],
            });
            write(world, &id, wanted).await?;
            kept.push(id);
        }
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

async fn write(world: &mut ControllerCache, id: &ObjectId, wanted: Value) -> Result<()> {
    let slice: EndpointSlice = serde_json::from_value(wanted.clone())?;
    let existing = match world.slices.get(id) {
        Some(existing) => Some(existing.clone()),
        None => world.requests.get(id).await?,
    };
    let is_right = |found: &EndpointSlice| {
        let labels = slice.metadata.labels.iter().flatten();
        found.endpoints.iter().flatten().eq(slice.endpoints.iter().flatten())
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
pub async fn remove(world: &mut ControllerCache, network: &ObjectId) -> Result<()> {
    delete(world, of_service(world, &names::service(network), |manager| manager == MANAGER)).await
}

async fn delete(world: &mut ControllerCache, slices: Vec<ObjectId>) -> Result<()> {
    for id in slices {
        world.requests.delete::<EndpointSlice>(&id).await?;
        world.slices.remove(id);
    }
    Ok(())
}
