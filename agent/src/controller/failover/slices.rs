//! Plans the EndpointSlices that lead a network's Services to its gateways and its tunnel's pods.

use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};
use wgnode_api::{NetworkRecord, ObjectId, Wireguard};
use wgnode_core::pool::Family;

use crate::controller::cache::labelled::Found;
use crate::controller::cache::networks::{Endpoint, NetworkCache};
use crate::controller::request::{Kind, Request, Target};
use crate::controller::write::{PlanBuilder, Write};
use crate::kube::client::version;
use crate::kube::gateways::GatewayHealth;
use crate::kube::names::{self, MANAGER, TUNNEL_POD_PORT};
use crate::kube::services::{applied, foreign, tunnel_port, udp_port};
use crate::kube::slices::{KUBERNETES_MANAGERS, MANAGED_BY, SERVICE_NAME, label, ready_endpoints};

/// Where one port of a Service leads.
struct Backends<'a> {
    /// `None` if the Service has no such port.
    from: Option<&'a ServicePort>,
    port: i32,
    /// Each has its node, since MetalLB announces a Service only from nodes that its endpoints name.
    endpoints: &'a [Endpoint],
}

/// Plans the slices of the network's Service, if `owns_service`, and of its tunnel's Service.
/// Returns the slices that lead to the gateways.
pub fn plan(
    plan: &mut PlanBuilder<'_>,
    cache: &NetworkCache,
    network: &ObjectId,
    record: &NetworkRecord,
    gateways: &[&GatewayHealth],
    owns_service: bool,
) -> Vec<Target> {
    let gateways: Vec<Endpoint> = (gateways.iter())
        .flat_map(|g| g.report.addresses.iter().map(|address| (*address, Some(g.node.clone()))))
        .collect();
    let to_gateways = |service| Backends {
        from: udp_port(service),
        port: record.listen_port,
        endpoints: &gateways,
    };
    let mut slices = Vec::new();
    if let Some(service) = tunnel_service(cache, network, record) {
        slices.extend(plan_service(plan, cache, network, service, &[to_gateways(service)]));
    }
    if let Some(service) = network_service(cache, network).filter(|_| owns_service) {
        let pods = tunnel_pods(cache, network, record);
        let from = tunnel_port(service).filter(|_| record.tunnel_port.is_some());
        let ports =
            [to_gateways(service), Backends { from, port: TUNNEL_POD_PORT, endpoints: &pods }];
        slices.extend(plan_service(plan, cache, network, service, &ports));
    }
    slices
}

/// Leaves the network's Service to wireguard-operator's pod.
pub fn remove(plan: &mut PlanBuilder<'_>, cache: &NetworkCache, network: &ObjectId) {
    for slice in cache.slices_of(&names::service(network), &[MANAGER]) {
        plan.add(Request::delete(target_of(slice)));
    }
}

/// What the Service's slices still lack. A status says `Ready` only once they lack nothing.
#[derive(Clone, Copy, Default)]
pub struct SliceProgress {
    /// No slice leads the Service's UDP port to the network's listen port.
    pub lacks_port: bool,
    /// The network has a tunnel, and clients cannot reach a ready pod of it.
    pub lacks_tunnel: bool,
}

pub fn progress(
    cache: &NetworkCache,
    wireguard: &Wireguard,
    record: Option<&NetworkRecord>,
    owns_service: bool,
) -> SliceProgress {
    let Some(record) = record else { return SliceProgress::default() };
    let (network, id) = (wireguard.id(), names::service(&wireguard.id()));
    let service = network_service(cache, &network).filter(|_| owns_service);
    let leading_to = |protocol: &'static str, number: i32| {
        cache.slices_of(&id, &[MANAGER]).filter(move |slice| {
            let mut ports = slice.ports.iter().flatten();
            ports
                .any(|port| (port.protocol.as_deref(), port.port) == (Some(protocol), Some(number)))
        })
    };
    let has_pod = match service.and_then(tunnel_port) {
        Some(_) => leading_to("TCP", TUNNEL_POD_PORT).flat_map(ready_endpoints).next().is_some(),
        None => !tunnel_pods(cache, &network, record).is_empty(),
    };
    SliceProgress {
        lacks_port: service.and_then(udp_port).is_some()
            && leading_to("UDP", record.listen_port).next().is_none(),
        lacks_tunnel: record.tunnel_port.is_some() && !has_pod,
    }
}

fn network_service<'a>(cache: &'a NetworkCache, network: &ObjectId) -> Option<&'a Service> {
    let service = cache.services.watched.get(&names::service(network))?;
    foreign(service, &network.name).is_none().then_some(service)
}

fn tunnel_service<'a>(
    cache: &'a NetworkCache,
    network: &ObjectId,
    record: &NetworkRecord,
) -> Option<&'a Service> {
    let service = cache.services.watched.get(&names::tunnel(network))?;
    (record.tunnel_port.is_some() && applied(&service.metadata).is_some()).then_some(service)
}

fn tunnel_pods(cache: &NetworkCache, network: &ObjectId, record: &NetworkRecord) -> Vec<Endpoint> {
    let pods = |_| cache.endpoints(&names::tunnel(network), &KUBERNETES_MANAGERS);
    tunnel_service(cache, network, record).map(pods).unwrap_or_default()
}

/// One slice for each port and each of the Service's families. A former gateway is removed rather
/// than marked unready, since only that makes kube-proxy flush its UDP conntrack entries.
/// Returns the slices of the UDP port.
fn plan_service(
    plan: &mut PlanBuilder<'_>,
    cache: &NetworkCache,
    network: &ObjectId,
    service: &Service,
    ports: &[Backends<'_>],
) -> Vec<Target> {
    let service_id = ObjectId::of(&service.metadata);
    let families = service.spec.iter().flat_map(|spec| spec.ip_families.iter().flatten());
    let families: Vec<_> = families.collect();
    let (mut wanted, mut udp) = (Vec::new(), Vec::new());
    for family in Family::ALL.into_iter().filter(|family| families.contains(&&family.to_string())) {
        for (backends, from) in ports.iter().filter_map(|backends| Some((backends, backends.from?)))
        {
            let is_udp = from.protocol.as_deref() == Some("UDP");
            let (kind, suffix) =
                (if is_udp { "" } else { "tcp-" }, family.to_string().to_lowercase());
            let id = service_id.sibling(format!("{}-{kind}{suffix}", service_id.name));
            let target = Kind::EndpointSlice.named(id);
            put(plan, cache, &target, slice(network, service, family, from, backends));
            udp.extend(is_udp.then(|| target.clone()));
            wanted.push(target);
        }
    }
    let ours = cache.slices_of(&service_id, &[MANAGER]).map(target_of);
    for unwanted in ours.filter(|slice| !wanted.contains(slice)) {
        plan.add(Write { after: wanted.clone(), ..Request::delete(unwanted).into() });
    }

    // When a Service loses its selector, Kubernetes leaves its own slices behind, and they still
    // lead to the old pod. It would mirror new ones from the Endpoints, so that is deleted first.
    let leftovers: Vec<_> = cache.slices_of(&service_id, &KUBERNETES_MANAGERS).collect();
    if !leftovers.is_empty() && service.spec.as_ref().is_some_and(|spec| spec.selector.is_none()) {
        let endpoints = Kind::Endpoints.named(service_id.clone());
        plan.add(Write { after: wanted, ..Request::delete(endpoints.clone()).into() });
        for slice in leftovers {
            let after = vec![endpoints.clone()];
            plan.add(Write { after, ..Request::delete(target_of(slice)).into() });
        }
    }
    udp
}

fn slice(
    network: &ObjectId,
    service: &Service,
    family: Family,
    from: &ServicePort,
    Backends { port, endpoints, .. }: &Backends<'_>,
) -> Value {
    let (name, uid) = (&service.metadata.name, &service.metadata.uid);
    let mut labels = json!(names::labels(&network.name));
    (labels[SERVICE_NAME], labels[MANAGED_BY]) = (json!(name), json!(MANAGER));
    let owner = json!({"apiVersion": "v1", "kind": "Service", "name": name, "uid": uid, "controller": true});
    let endpoints = endpoints.iter().filter(|(address, _)| Family::of(*address) == family);
    // Some load balancers, such as kube-vip, take a missing condition for false.
    let conditions = json!({"ready": true, "serving": true, "terminating": false});
    let endpoint = |(address, node): &Endpoint| json!({"addresses": [address], "nodeName": node, "conditions": conditions});
    json!({
        "metadata": {"labels": labels, "ownerReferences": [owner]},
        "addressType": family.to_string(),
        "endpoints": endpoints.map(endpoint).collect::<Vec<_>>(),
        "ports": [{"name": from.name.clone().unwrap_or_default(), "protocol": from.protocol, "port": port}],
    })
}

fn put(plan: &mut PlanBuilder<'_>, cache: &NetworkCache, target: &Target, wanted: Value) {
    let request = match plan.find(&cache.slices, target) {
        Found::Unknown => return,
        Found::Present(found) if is_up_to_date(found, &wanted) => return,
        Found::Present(found) => Request::patch(target.clone(), version(found), wanted),
        Found::Absent => Request::create(target.clone(), wanted),
    };
    plan.add(request);
}

fn is_up_to_date(found: &EndpointSlice, wanted: &Value) -> bool {
    serde_json::from_value(wanted.clone()).is_ok_and(|wanted: EndpointSlice| {
        let mut labels = wanted.metadata.labels.iter().flatten();
        found.endpoints.iter().flatten().eq(wanted.endpoints.iter().flatten())
            && found.ports == wanted.ports
            && found.metadata.owner_references == wanted.metadata.owner_references
            && labels.all(|(key, value)| label(found, key) == Some(value))
    })
}

fn target_of(slice: &EndpointSlice) -> Target {
    Kind::EndpointSlice.named(ObjectId::of(&slice.metadata))
}
