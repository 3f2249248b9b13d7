//! The objects that count on the old pod. wgnode has no pod for a network, so they lose their aim.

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
use super::subject::Subject;
use crate::kube::client::list;
use crate::kube::names;
use crate::kube::services::{selector, udp_port};

type Labels = BTreeMap<String, String>;

pub async fn check(subject: &Subject, findings: &mut Findings) -> Result<()> {
    let Subject { requests, id, deployment, .. } = subject;
    let template = deployment.as_ref().and_then(|found| found.spec.template.metadata.clone());
    let pod = template.and_then(|metadata| metadata.labels).unwrap_or(names::labels(&id.name));
    main_service(subject, findings);

    let mut leading_there = Vec::new();
    for service in requests.list::<Service>(&id.namespace).await? {
        let found = ObjectId::of(&service.metadata);
        if !selector(&service).is_some_and(|all| all.iter().all(|(k, v)| pod.get(k) == Some(v))) {
            continue;
        }
        if found != names::service(id) && found.name != format!("{}-metrics-svc", id.name) {
            other_service(subject, &service, findings);
        }
        leading_there.push(service.metadata.labels.unwrap_or_default());
    }
    for budget in requests.list::<PodDisruptionBudget>(&id.namespace).await? {
        if budget.spec.and_then(|spec| spec.selector).is_some_and(|found| selects(found, &pod)) {
            let budget = ObjectId::of(&budget.metadata);
            findings.warn(format!("PodDisruptionBudget {budget} selects the old pod, which goes"));
        }
    }
    for policy in list(Api::all(requests.0.clone()), ListParams::default()).await? {
        network_policy(id, policy, &pod, findings);
    }
    monitors(subject, "PodMonitor", &[pod], findings).await?;
    monitors(subject, "ServiceMonitor", &leading_there, findings).await
}

fn selects(selector: LabelSelector, labels: &Labels) -> bool {
    Selector::try_from(selector).is_ok_and(|selector| selector.matches(labels))
}

fn main_service(subject: &Subject, findings: &mut Findings) {
    let id = names::service(&subject.id);
    let Some(service) = subject.service.as_ref().filter(|found| udp_port(found).is_some()) else {
        return findings.refuse(format!("there is no Service {id} with a UDP port to take over"));
    };
    let spec = service.spec.clone().unwrap_or_default();
    let kind = spec.type_.unwrap_or_default();
    if let Ok(settings) = NetworkSettings::parse(&subject.wireguard.spec)
        && settings.service.kind.name() != kind
    {
        findings.warn(format!(
            "Service {id} is a {kind}, but spec.serviceType means {}; the Service stays as it is, \
             and configs follow it",
            settings.service.kind.name()
        ));
    }
    if kind == "NodePort" && spec.external_traffic_policy.as_deref() == Some("Local") {
        findings.refuse(format!(
            "Service {id} has externalTrafficPolicy Local, so the node that clients know would \
             stop answering; set it to Cluster"
        ));
    }
}

fn other_service(subject: &Subject, service: &Service, findings: &mut Findings) {
    let (id, main) = (ObjectId::of(&service.metadata), names::service(&subject.id));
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
    policy: NetworkPolicy,
    pod: &Labels,
    findings: &mut Findings,
) {
    let (id, spec) = (ObjectId::of(&policy.metadata), policy.spec.unwrap_or_default());
    let is_near = id.namespace == network.namespace;
    if is_near && selects(spec.pod_selector.unwrap_or_default(), pod) {
        findings.warn(format!(
            "NetworkPolicy {id} applies to the old pod, and will not bind a gateway; say what \
             peers may reach in spec.egressNetworkPolicies"
        ));
    }
    let mut sources = spec.ingress.into_iter().flatten().filter_map(|rule| rule.from).flatten();
    if sources.any(|source| {
        (is_near || source.namespace_selector.is_some())
            && source.pod_selector.is_some_and(|found| selects(found, pod))
    }) {
        findings.warn(format!(
            "NetworkPolicy {id} admits the old pod, but peers' traffic will come from a gateway \
             node; admit the nodes' addresses"
        ));
    }
}

/// The Prometheus operator's monitors of one kind that select any of `targets`.
async fn monitors(
    subject: &Subject,
    kind: &str,
    targets: &[Labels],
    findings: &mut Findings,
) -> Result<()> {
    let resource =
        ApiResource::from_gvk(&GroupVersionKind::gvk("monitoring.coreos.com", "v1", kind));
    let api = Api::<DynamicObject>::all_with(subject.requests.0.clone(), &resource);
    let all = match api.list(&ListParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(()),
        listed => listed.with_context(|| format!("listing {}", resource.plural))?,
    };
    let namespace = &subject.id.namespace;
    for monitor in all {
        let (id, spec) = (ObjectId::of(&monitor.metadata), &monitor.data["spec"]);
        let looks_here = match spec["namespaceSelector"]["matchNames"].as_array() {
            _ if spec["namespaceSelector"]["any"] == true => true,
            Some(names) => names.iter().any(|name| name == namespace),
            None => id.namespace == *namespace,
        };
        let selector: LabelSelector =
            serde_json::from_value(spec["selector"].clone()).unwrap_or_default();
        if looks_here && targets.iter().any(|labels| selects(selector.clone(), labels)) {
            findings.warn(format!("{kind} {id} scrapes the old pod, which goes"));
        }
    }
    Ok(())
}
