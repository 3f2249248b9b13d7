//! Moves a network's clients from wireguard-operator's pod to a gateway. The pod keeps serving until
//! the gateway has every peer that the pod has.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::json;
use wgnode_api::{ObjectId, Spec, Wireguard, WireguardPeer, WireguardSpec};

use super::backup::Backup;
use super::findings::Findings;
use super::network::Network;
use super::progress::{print_line, wait};
use super::{clients, dependents, operator};
use crate::kube::client::{Namespaced, Requests, is_conflict};
use crate::kube::conditions::{READY, holds};
use crate::kube::names::{self, CUTTING_OVER, MANAGER, PREPARING};
use crate::kube::services::is_taken;
use crate::kube::slices::KUBERNETES_MANAGERS;

pub async fn run(
    requests: &Requests,
    network: &Network,
    is_dry_run: bool,
    timeout: Duration,
) -> Result<()> {
    let id = &network.id;
    let (service, deployment) = (names::service(id), names::old_deployment(id));
    let (stage, backup) = (names::migration(&network.wireguard), Backup::of(network));
    if stage.is_none() && backup.is_none() {
        print_line(format_args!(
            "Wireguard {id} has no Deployment of wireguard-operator's: nothing to do"
        ));
        return Ok(());
    }

    let mut findings = Findings::default();
    operator::check(&operator::gather(requests).await?, &mut findings);
    let needed = clients::check(network, &clients::gather(requests, network).await?, &mut findings);
    dependents::check(network, &dependents::gather(requests, &id.namespace).await?, &mut findings);
    findings.conclude()?;
    if is_dry_run {
        print_line(format_args!(
            "Wireguard {id} can be migrated. That would program a gateway, lead Service {service} \
             to it, and delete Deployment {deployment}. Nothing was changed."
        ));
        return Ok(());
    }

    let is_cut_over = network.service.as_ref().is_some_and(is_taken);
    // After the cut-over the Service has no selector, so an existing backup is the better one.
    if let Some(backup) = backup
        && !(is_cut_over && Backup::load(requests, network).await?.is_some())
    {
        backup.store(requests, network).await?;
        print_line(format_args!("saved Deployment {deployment} in ConfigMap {}", Backup::id(id)));
    }
    let unfinished =
        |state: &str| format!("{state}; run `{}` to go on, or add --rollback", network.command());
    if !is_cut_over {
        network.set_stage(requests, Some(PREPARING)).await?;
        print_line("waiting for a gateway to have the network and its peers");
        let programmed =
            wait(timeout, async || gateway_pending(requests, network, &needed).await).await;
        programmed.with_context(|| unfinished("the old pod still serves the clients"))?;
    }

    for peer in network.peers(requests).await? {
        remove_owner(requests, network, peer).await?;
    }
    if let Some(secret) = requests.get::<Secret>(id).await? {
        remove_owner(requests, network, secret).await?;
    }
    print_line("the peers and the server key are no longer owned by the Wireguard");

    network.set_stage(requests, Some(CUTTING_OVER)).await?;
    let led = wait(timeout, async || service_pending(requests, network).await).await;
    led.with_context(|| unfinished("the old pod has not been deleted"))?;
    print_line(format_args!("Service {service} leads to a gateway"));

    requests.delete::<Deployment>(&deployment).await?;
    network.set_stage(requests, None).await?;
    print_line(format_args!("deleted Deployment {deployment}"));
    print_line(format_args!(
        "wgnode serves Wireguard {id}. To undo that: {} --rollback",
        network.command()
    ));
    Ok(())
}

/// Why the gateway cannot take the clients yet, or `None` once it can.
async fn gateway_pending(
    requests: &Requests,
    network: &Network,
    needed: &BTreeSet<String>,
) -> Result<Option<String>> {
    match network_pending(&network.reload(requests).await?.wireguard) {
        None => Ok(peers_pending(&network.peers(requests).await?, needed)),
        reason => Ok(reason),
    }
}

fn network_pending(wireguard: &Wireguard) -> Option<String> {
    let status = &wireguard.status;
    // wireguard-operator also writes `ready`, but never an observedGeneration.
    if status.observed_generation != wireguard.metadata.generation {
        return Some("wgnode's controller has not answered: is wgnode installed?".to_owned());
    }
    let is_ready = status.accepted.is_some() && holds(&status.conditions, READY);
    (!is_ready).then(|| format!("Wireguard {} is not ready: {}", wireguard.id(), status.message))
}

fn peers_pending(peers: &[WireguardPeer], needed: &BTreeSet<String>) -> Option<String> {
    let late = peers.iter().filter(|peer| needed.contains(peer.name())).find(|peer| {
        peer.status.observed_generation != peer.metadata.generation
            || matches!(peer.status.status.as_str(), "pending" | "error")
    })?;
    Some(format!("WireguardPeer {} is not ready: {}", late.id(), late.status.message))
}

/// Why the old pod may still get clients' packets, or `None` once only a gateway does.
async fn service_pending(requests: &Requests, network: &Network) -> Result<Option<String>> {
    let ours = network.slices(requests, &[MANAGER]).await?;
    let now = network.reload(requests).await?;
    let old = network.slices(requests, &KUBERNETES_MANAGERS).await?;
    let (service, message) = (names::service(&network.id), &now.wireguard.status.message);
    let reason = format!("Service {service} does not lead to a gateway alone: {message}");
    Ok((!leads_only_to_gateway(now.service.as_ref(), &ours, &old)).then_some(reason))
}

/// `ours` are wgnode's slices, and `old` those that Kubernetes made from the Service's selector.
fn leads_only_to_gateway(
    service: Option<&Service>,
    ours: &[EndpointSlice],
    old: &[EndpointSlice],
) -> bool {
    let has_endpoint = ours.iter().any(|slice| slice.endpoints.iter().flatten().next().is_some());
    has_endpoint && service.is_some_and(is_taken) && old.is_empty()
}

/// Removes the `Wireguard` from the object's owners. Otherwise deleting the `Wireguard` would delete
/// the keys, and Argo CD would never prune a peer.
async fn remove_owner<K: Namespaced>(
    requests: &Requests,
    network: &Network,
    mut object: K,
) -> Result<()> {
    loop {
        let before = object.meta().owner_references.clone().unwrap_or_default();
        let others: Vec<_> = (before.iter())
            .filter(|owner| owner.kind != WireguardSpec::KIND || owner.name != network.id.name)
            .collect();
        if others.len() == before.len() {
            return Ok(());
        }
        let change = json!({"metadata": {"ownerReferences": others}});
        match requests.patch(&object, change).await {
            Err(error) if is_conflict(&error) => {}
            written => return written.map(drop),
        }
        match requests.get(&ObjectId::of(object.meta())).await? {
            Some(newer) => object = newer,
            None => return Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::fixtures::{condition, object};
    use crate::kube::services::APPLIED;

    #[test]
    fn the_old_operators_ready_status_does_not_count() {
        let pending = |seen: Option<i64>, accepted: bool, is_ready| {
            let status = json!({
                "observedGeneration": seen, "accepted": accepted.then(|| json!({})),
                "message": "why", "conditions": [condition(READY, is_ready)],
            });
            network_pending(&object(
                "a/b",
                json!({"metadata": {"generation": 2}, "status": status}),
            ))
        };
        assert_eq!(pending(Some(2), true, true), None);
        assert!(pending(None, false, true).unwrap().contains("is wgnode installed?"));
        for unready in [pending(Some(2), false, true), pending(Some(2), true, false)] {
            assert_eq!(unready.unwrap(), "Wireguard a/b is not ready: why");
        }
    }

    #[test]
    fn the_cut_over_waits_only_for_the_peers_that_the_old_pod_serves() {
        let is_pending = |id, seen, status| {
            let status = json!({"observedGeneration": seen, "status": status});
            let peer = object(id, json!({"metadata": {"generation": 2}, "status": status}));
            peers_pending(&[peer], &["ann".to_owned()].into()).is_some()
        };
        assert!(is_pending("a/ann", 1, "ready"));
        assert!(is_pending("a/ann", 2, "pending") && is_pending("a/ann", 2, "error"));
        assert!(!is_pending("a/ann", 2, "ready") && !is_pending("a/ann", 2, "expired"));
        assert!(!is_pending("a/unserved", 2, "error"));
    }

    #[test]
    fn the_old_pod_stays_until_the_service_has_only_a_gateways_endpoint() {
        let slices = |endpoints| -> [EndpointSlice; 1] {
            [object("a/b", json!({"addressType": "IPv4", "endpoints": endpoints}))]
        };
        let (full, empty) = (slices(json!([{"addresses": ["192.0.2.1"]}])), slices(json!([])));
        let taken = object("a/b", json!({"metadata": {"annotations": {APPLIED: "{}"}}}));
        assert!(leads_only_to_gateway(Some(&taken), &full, &[]));
        assert!(!leads_only_to_gateway(Some(&taken), &empty, &[]));
        assert!(!leads_only_to_gateway(Some(&taken), &full, &full));
        assert!(!leads_only_to_gateway(Some(&Service::default()), &full, &[]));
    }
}
