//! From the old pod to a gateway. The pod serves until a gateway has every peer that it has.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;
use wgnode_api::{ObjectId, Spec, WireguardSpec};

use super::findings::Findings;
use super::saved::Saved;
use super::subject::Subject;
use super::{clients, neighbours, operator, say, wait};
use crate::kube::client::{Namespaced, is_conflict};
use crate::kube::conditions::{READY, holds};
use crate::kube::names::{self, CUTTING_OVER, MANAGER, PREPARING};
use crate::kube::services::is_taken;
use crate::kube::slices::KUBERNETES_MANAGERS;

pub async fn run(subject: &Subject, is_dry: bool, timeout: Duration) -> Result<()> {
    let Subject { requests, id, .. } = subject;
    let (service, deployment) = (names::service(id), names::old_deployment(id));
    let (stage, saved) = (names::migration(&subject.wireguard), Saved::of(subject));
    if stage.is_none() && saved.is_none() {
        say(format_args!(
            "Wireguard {id} has no Deployment of wireguard-operator's: nothing to do"
        ));
        return Ok(());
    }

    let mut findings = Findings::default();
    operator::check(requests, &mut findings).await?;
    let needed = clients::check(subject, &mut findings).await?;
    neighbours::check(subject, &mut findings).await?;
    findings.conclude()?;
    if is_dry {
        say(format_args!(
            "Wireguard {id} can be migrated. That would program a gateway, lead Service {service} \
             to it, and delete Deployment {deployment}. Nothing was changed."
        ));
        return Ok(());
    }

    let is_cut_over = subject.service.as_ref().is_some_and(is_taken);
    if let Some(saved) = saved
        && !(is_cut_over && Saved::load(subject).await?.is_some())
    {
        saved.store(subject).await?;
        say(format_args!("saved Deployment {deployment} in ConfigMap {}", Saved::id(id)));
    }
    let unfinished =
        |state: &str| format!("{state}; run `{}` to go on, or add --rollback", subject.command());
    if !is_cut_over {
        subject.set_stage(Some(PREPARING)).await?;
        say("waiting for a gateway to have the network and its peers");
        let programmed = wait(timeout, async || unprogrammed(subject, &needed).await).await;
        programmed.with_context(|| unfinished("the old pod still serves the clients"))?;
    }

    for peer in subject.peers().await? {
        disown(subject, peer).await?;
    }
    if let Some(secret) = requests.get::<Secret>(id).await? {
        disown(subject, secret).await?;
    }
    say("the peers and the server key are no longer owned by the Wireguard");

    subject.set_stage(Some(CUTTING_OVER)).await?;
    let led = wait(timeout, async || not_led_to_gateway(subject).await).await;
    led.with_context(|| unfinished("the old pod has not been deleted"))?;
    say(format_args!("Service {service} leads to a gateway"));

    requests.delete::<Deployment>(&deployment).await?;
    subject.set_stage(None).await?;
    say(format_args!("deleted Deployment {deployment}"));
    say(format_args!(
        "wgnode serves Wireguard {id}. To undo that: {} --rollback",
        subject.command()
    ));
    Ok(())
}

async fn unprogrammed(subject: &Subject, needed: &BTreeSet<String>) -> Result<Option<String>> {
    let wireguard = subject.again().await?.wireguard;
    let status = &wireguard.status;
    // The old operator's `ready` has no observedGeneration.
    if status.observed_generation != wireguard.metadata.generation {
        return Ok(Some("wgnode's controller has not answered: is wgnode installed?".to_owned()));
    }
    if status.accepted.is_none() || !holds(&status.conditions, READY) {
        return Ok(Some(format!("Wireguard {} is not ready: {}", subject.id, status.message)));
    }
    let peers = subject.peers().await?;
    let late = peers.iter().filter(|peer| needed.contains(peer.name())).find(|peer| {
        peer.status.observed_generation != peer.metadata.generation
            || matches!(peer.status.status.as_str(), "pending" | "error")
    });
    Ok(late
        .map(|peer| format!("WireguardPeer {} is not ready: {}", peer.id(), peer.status.message)))
}

async fn not_led_to_gateway(subject: &Subject) -> Result<Option<String>> {
    let has_endpoint = (subject.slices(&[MANAGER]).await?.iter())
        .any(|slice| json!(slice.endpoints).get(0).is_some());
    let now = subject.again().await?;
    let is_done = has_endpoint
        && now.service.as_ref().is_some_and(is_taken)
        && subject.slices(&KUBERNETES_MANAGERS).await?.is_empty();
    let (service, message) = (names::service(&subject.id), now.wireguard.status.message);
    Ok((!is_done).then(|| format!("Service {service} does not lead to a gateway alone: {message}")))
}

/// Otherwise deleting the `Wireguard` would delete the keys, and Argo CD would never prune a peer.
async fn disown<K: Namespaced>(subject: &Subject, mut object: K) -> Result<()> {
    loop {
        let before = object.meta().owner_references.clone().unwrap_or_default();
        let others: Vec<_> = (before.iter())
            .filter(|owner| owner.kind != WireguardSpec::KIND || owner.name != subject.id.name)
            .collect();
        if others.len() == before.len() {
            return Ok(());
        }
        let change = json!({"metadata": {"ownerReferences": others}});
        match subject.requests.patch(&object, change).await {
            Err(error) if is_conflict(&error) => {}
            written => return written.map(drop),
        }
        match subject.requests.get(&ObjectId::of(object.meta())).await? {
            Some(newer) => object = newer,
            None => return Ok(()),
        }
    }
}
