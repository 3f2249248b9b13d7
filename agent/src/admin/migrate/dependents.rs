//! Checks the objects that select wireguard-operator's VPN pod. wgnode runs no pod for a network, so
//! they will select nothing after the migration.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::core::{Selector, SelectorExt};
use wgnode_api::ObjectId;
use wgnode_core::settings::NetworkSettings;

use super::findings::Findings;
use super::network::Network;
use crate::admin::checks::is_local_node_port;
use crate::kube::client::{REQUEST_TIMEOUT, Requests, list};
use crate::kube::names;
use crate::kube::services::{selector, udp_port};

type Labels = BTreeMap<String, String>;

/// Services and budgets are those of the network's namespace. The rest are from all namespaces.
#[derive(Default)]
pub struct Facts {
    services: Vec<Service>,
    budgets: Vec<PodDisruptionBudget>,
    policies: Vec<NetworkPolicy>,
    pod_monitors: Vec<DynamicObject>,
    service_monitors: Vec<DynamicObject>,
}

pub async fn gather(requests: &Requests, namespace: &str) -> Result<Facts> {
    Ok(Facts {
        services: requests.list(namespace).await?,
        budgets: requests.list(namespace).await?,
        policies: list(Api::all(requests.0.clone()), ListParams::default()).await?,
        pod_monitors: list_monitors(requests, "PodMonitor").await?,
        service_monitors: list_monitors(requests, "ServiceMonitor").await?,
    })
}

/// A cluster without the Prometheus operator has no such kind, and so no monitors.
async fn list_monitors(requests: &Requests, kind: &str) -> Result<Vec<DynamicObject>> {
    let resource =
        ApiResource::from_gvk(&GroupVersionKind::gvk("monitoring.coreos.com", "v1", kind));
    let api = Api::<DynamicObject>::all_with(requests.0.clone(), &resource);
    let listed = tokio::time::timeout(REQUEST_TIMEOUT, api.list(&ListParams::default())).await;
    match listed.ok().context("the API server did not answer")? {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
        listed => Ok(listed.with_context(|| format!("listing {}", resource.plural))?.items),
    }
}

pub fn check(network: &Network, facts: &Facts, findings: &mut Findings) {
    let Network { id, deployment, .. } = network;
    let template = deployment.as_ref().and_then(|found| found.spec.template.metadata.clone());
    let pod = template.and_then(|metadata| metadata.labels).unwrap_or(names::labels(&id.name));
    main_service(network, findings);

    let mut services_of_pod = Vec::new();
    for service in &facts.services {
        if selector(service).is_some_and(|all| all.iter().all(|(k, v)| pod.get(k) == Some(v))) {
            other_service(id, service, findings);
            services_of_pod.push(service.metadata.labels.clone().unwrap_or_default());
        }
    }
    for budget in &facts.budgets {
        let selector = budget.spec.as_ref().and_then(|spec| spec.selector.clone());
        if selector.is_some_and(|selector| selects(selector, &pod)) {
            let budget = ObjectId::of(&budget.metadata);
            findings.warn(format!("PodDisruptionBudget {budget} selects the old pod, which goes"));
        }
    }
    for policy in &facts.policies {
        network_policy(id, policy, &pod, findings);
    }
    for (kind, monitors, targets) in [
        ("PodMonitor", &facts.pod_monitors, vec![pod]),
        ("ServiceMonitor", &facts.service_monitors, services_of_pod),
    ] {
        for monitor in monitors.iter().filter(|found| scrapes(found, &id.namespace, &targets)) {
            let monitor = ObjectId::of(&monitor.metadata);
            findings.warn(format!("{kind} {monitor} scrapes the old pod, which goes"));
        }
    }
}

fn selects(selector: LabelSelector, labels: &Labels) -> bool {
    Selector::try_from(selector).is_ok_and(|selector| selector.matches(labels))
}

/// The Service that clients know, and that wgnode takes over.
fn main_service(network: &Network, findings: &mut Findings) {
    let id = names::service(&network.id);
    let Some(service) = network.service.as_ref().filter(|found| udp_port(found).is_some()) else {
        return findings.refuse(format!("there is no Service {id} with a UDP port to take over"));
    };
    let kind = service.spec.as_ref().and_then(|spec| spec.type_.as_deref()).unwrap_or_default();
    if let Ok(settings) = NetworkSettings::parse(&network.wireguard.spec)
        && settings.service.kind.name() != kind
    {
        findings.warn(format!(
            "Service {id} is a {kind}, but spec.serviceType means {}; the Service stays as it is, \
             and configs follow it",
            settings.service.kind.name()
        ));
    }
    if is_local_node_port(service) {
        findings.refuse(format!(
            "Service {id} has externalTrafficPolicy Local, so the node that clients know would \
             stop answering; set it to Cluster"
        ));
    }
}

/// A Service that selects the old pod. The two that wireguard-operator made are expected to.
fn other_service(network: &ObjectId, service: &Service, findings: &mut Findings) {
    let (id, main) = (ObjectId::of(&service.metadata), names::service(network));
    if id == main || id.name == format!("{}-metrics-svc", network.name) {
        return;
    }
    match udp_port(service) {
        Some(_) => findings.refuse(format!(
            "Service {id} leads clients to the old pod, which goes; move its address or node port \
             to Service {main}, and delete it"
        )),
        None => findings.warn(format!("Service {id} selects the old pod, which goes")),
    }
}

fn network_policy(
    network: &ObjectId,
    policy: &NetworkPolicy,
    pod: &Labels,
    findings: &mut Findings,
) {
    let (id, spec) = (ObjectId::of(&policy.metadata), policy.spec.clone().unwrap_or_default());
    let is_same_namespace = id.namespace == network.namespace;
    if is_same_namespace && selects(spec.pod_selector.unwrap_or_default(), pod) {
        findings.warn(format!(
            "NetworkPolicy {id} applies to the old pod, and will not bind a gateway; say what \
             peers may reach in spec.egressNetworkPolicies"
        ));
    }
    // Namespaces are not read, so any namespaceSelector is assumed to match the pod's.
    let mut sources = spec.ingress.into_iter().flatten().filter_map(|rule| rule.from).flatten();
    if sources.any(|source| {
        (is_same_namespace || source.namespace_selector.is_some())
            && source.pod_selector.is_some_and(|found| selects(found, pod))
    }) {
        findings.warn(format!(
            "NetworkPolicy {id} admits the old pod, but peers' traffic will come from a gateway \
             node; admit the nodes' addresses"
        ));
    }
}

/// Whether the monitor selects an object in `namespace` that has one of these sets of labels.
fn scrapes(monitor: &DynamicObject, namespace: &str, targets: &[Labels]) -> bool {
    let spec = &monitor.data["spec"];
    let covers_namespace = match spec["namespaceSelector"]["matchNames"].as_array() {
        _ if spec["namespaceSelector"]["any"] == true => true,
        Some(names) => names.iter().any(|name| name == namespace),
        None => ObjectId::of(&monitor.metadata).namespace == namespace,
    };
    let selector: LabelSelector =
        serde_json::from_value(spec["selector"].clone()).unwrap_or_default();
    covers_namespace && targets.iter().any(|labels| selects(selector.clone(), labels))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::admin::fixtures::object;

    fn findings(change: impl FnOnce(&mut Network, &mut Facts)) -> Findings {
        let (mut network, mut facts) = (Network::example(), Facts::default());
        change(&mut network, &mut facts);
        let mut findings = Findings::default();
        check(&network, &facts, &mut findings);
        findings
    }

    fn app(name: &str) -> Value {
        json!({"matchLabels": {"app": name}})
    }

    fn service(name: &str, app: &str, protocol: &str) -> Service {
        let spec = json!({"selector": {"app": app}, "ports": [{"protocol": protocol, "port": 1}]});
        let metadata = json!({"labels": {"app": name}});
        object(&format!("default/{name}"), json!({"metadata": metadata, "spec": spec}))
    }

    #[test]
    fn the_main_service_must_exist_and_answer_on_every_node() {
        findings(|network, _| network.service = None).assert(&["obstacle: there is no Service"]);
        findings(|network, _| network.service = Some(service("office-svc", "wireguard", "TCP")))
            .assert(&["obstacle: there is no Service default/office-svc with a UDP port"]);
        findings(|network, _| {
            let spec = network.service.as_mut().unwrap().spec.as_mut().unwrap();
            spec.type_ = Some("NodePort".to_owned());
            spec.external_traffic_policy = Some("Local".to_owned());
        })
        .assert(&[
            "warning: Service default/office-svc is a NodePort, but spec.serviceType means LoadB",
            "obstacle: Service default/office-svc has externalTrafficPolicy Local",
        ]);
    }

    #[test]
    fn a_users_service_of_the_old_pod_is_an_obstacle_only_if_it_has_a_udp_port() {
        findings(|_, facts| {
            facts.services = vec![
                service("office-svc", "wireguard", "UDP"),
                service("office-metrics-svc", "wireguard", "TCP"),
                service("side-door", "wireguard", "UDP"),
                service("stats", "wireguard", "TCP"),
                service("unrelated", "web", "UDP"),
            ]
        })
        .assert(&["warning: Service default/stats selects", "obstacle: Service default/side-door"]);
    }

    #[test]
    fn budgets_are_matched_against_the_labels_of_the_old_deployments_pod() {
        findings(|network, facts| {
            let template = json!({"metadata": {"labels": {"app": "custom"}}});
            let spec = json!({"selector": {}, "template": template});
            network.deployment = Some(object("default/office-dep", json!({"spec": spec})));
            facts.budgets = ["custom", "wireguard"]
                .map(|name| {
                    object(&format!("default/{name}"), json!({"spec": {"selector": app(name)}}))
                })
                .into();
        })
        .assert(&["warning: PodDisruptionBudget default/custom selects"]);
    }

    #[test]
    fn a_network_policy_in_another_namespace_counts_only_with_a_namespace_selector() {
        let (pod, web) = (app("wireguard"), app("web"));
        let admits = |from: Value| json!({"podSelector": web, "ingress": [{"from": [from]}]});
        let policies = [
            ("default/fence", json!({"podSelector": pod})),
            ("other/fence", json!({"podSelector": pod})),
            ("default/door", admits(json!({"podSelector": pod}))),
            ("default/unrelated", admits(json!({"podSelector": web}))),
            ("other/local", admits(json!({"podSelector": pod}))),
            ("other/wide", admits(json!({"podSelector": pod, "namespaceSelector": {}}))),
        ];
        findings(|_, facts| {
            facts.policies = policies.map(|(id, spec)| object(id, json!({"spec": spec}))).into()
        })
        .assert(&[
            "warning: NetworkPolicy default/fence applies",
            "warning: NetworkPolicy default/door admits",
            "warning: NetworkPolicy other/wide admits",
        ]);
    }

    #[test]
    fn a_monitor_counts_if_it_covers_the_namespace_and_selects_the_pod_or_its_service() {
        let monitor = |id, name, namespaces: Value| {
            object(id, json!({"spec": {"selector": app(name), "namespaceSelector": namespaces}}))
        };
        findings(|_, facts| {
            facts.services = vec![service("office-metrics-svc", "wireguard", "TCP")];
            facts.pod_monitors = vec![
                monitor("default/here", "wireguard", json!({})),
                monitor("default/unrelated", "web", json!({})),
                monitor("default/elsewhere", "wireguard", json!({"matchNames": ["other"]})),
                monitor("other/local", "wireguard", json!({})),
                monitor("other/any", "wireguard", json!({"any": true})),
            ];
            facts.service_monitors = vec![
                monitor("other/named", "office-metrics-svc", json!({"matchNames": ["default"]})),
                monitor("default/by-pod-labels", "wireguard", json!({})),
            ];
        })
        .assert(&[
            "warning: PodMonitor default/here",
            "warning: PodMonitor other/any",
            "warning: ServiceMonitor other/named",
        ]);
    }
}
