//! From a gateway back to the old pod. It needs neither wgnode's controller nor the old operator,
//! since a failure of the first may be the reason for it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};
use wgnode_api::ObjectId;
use wgnode_core::keys::{PRIVATE_KEY, SecretKey};

use super::findings::{Findings, some_of};
use super::saved::Saved;
use super::subject::Subject;
use super::{say, wait};
use crate::kube::names::owner;
use crate::kube::names::{self, MANAGER, ROLLED_BACK};
use crate::kube::services::{APPLIED, is_taken, selector};

/// How long a running controller may take to end the pass that it is in.
const LAST_PASS: Duration = Duration::from_secs(5);

pub async fn run(subject: &Subject, is_dry: bool, timeout: Duration) -> Result<()> {
    let Subject { requests, id, wireguard, .. } = subject;
    let (service, deployment) = (names::service(id), names::old_deployment(id));
    let is_cut_over = subject.service.as_ref().is_some_and(is_taken);
    if subject.deployment.is_some() && !is_cut_over && names::migration(wireguard).is_none() {
        say(format_args!("Wireguard {id} has not been migrated: nothing to do"));
        return Ok(());
    }
    let mut saved =
        Saved::load(subject).await?.or_else(|| Saved::of(subject)).with_context(|| {
            format!(
                "Wireguard {id} has no old pod to go back to: there is no ConfigMap {}",
                Saved::id(id)
            )
        })?;
    let mut findings = Findings::default();
    check_old_state(subject, &mut findings).await?;
    findings.conclude()?;
    if is_dry {
        say(format_args!(
            "A rollback would restore Deployment {deployment}, and lead Service {service} to its \
             pod. Nothing was changed."
        ));
        return Ok(());
    }

    if subject.deployment.is_none() {
        saved.deployment.metadata.owner_references = Some(vec![owner(wireguard)]);
        requests.create(&saved.deployment).await?;
        say(format_args!("restored Deployment {deployment}"));
    }
    if is_cut_over {
        say("waiting for its pod");
        let is_unready = async || {
            let found = subject.again().await?.deployment;
            let ready = found.and_then(|found| found.status?.ready_replicas).unwrap_or(0);
            Ok((ready == 0).then(|| format!("Deployment {deployment} has no ready pod")))
        };
        let unfinished = "the Service still leads to the gateway; run this again to go on";
        wait(timeout, is_unready).await.context(unfinished)?;
    }

    subject.set_stage(Some(ROLLED_BACK)).await?;
    lead_to_pod(subject, &saved).await?;
    // A pass that began before the stage was set may undo that. The controller drops the record
    // when it has seen the stage, and one that is not running undoes nothing.
    let has_record =
        async || Ok(subject.again().await?.wireguard.status.accepted.map(|_| String::new()));
    wait(LAST_PASS, has_record).await.ok();
    lead_to_pod(subject, &saved).await?;
    say(format_args!(
        "Service {service} leads to the old pod, and wgnode leaves Wireguard {id} alone"
    ));
    say("changes to its peers take effect once wireguard-operator runs again");
    Ok(())
}

async fn lead_to_pod(subject: &Subject, saved: &Saved) -> Result<()> {
    let requests = &subject.requests;
    if let Some(service) = subject.again().await?.service.filter(|found| selector(found).is_none())
    {
        let change = json!({
            "metadata": {"annotations": {APPLIED: null}},
            "spec": {"selector": saved.selector},
        });
        requests.patch(&service, change).await?;
    }
    for slice in subject.slices(&[MANAGER]).await? {
        requests.delete::<EndpointSlice>(&ObjectId::of(&slice.metadata)).await?;
    }
    Ok(())
}

/// The old pod serves what `state.json` says, which only the old operator writes.
async fn check_old_state(subject: &Subject, findings: &mut Findings) -> Result<()> {
    let name = &subject.id.name;
    let secret = subject.secrets(vec![name.clone()]).await?.remove(name);
    let state = secret
        .as_ref()
        .and_then(|secret| serde_json::from_slice::<Value>(secret.texts.get("state.json")?).ok());
    let (Some(secret), Some(state)) = (secret, state) else {
        findings.warn(format!(
            "Secret {name} has no state.json: the old pod needs its operator to start"
        ));
        return Ok(());
    };
    let old_key = state["ServerPrivateKey"].as_str().map(|text| SecretKey::parse(text.as_bytes()));
    if old_key != secret.keys.get(PRIVATE_KEY).map(|key| key.cloned()) {
        findings.warn(
            "until its operator runs, the old pod has the server key from before the migration",
        );
    }

    let old_peers = state["Peers"].as_array().into_iter().flatten();
    let then: BTreeSet<(&str, &str)> = (old_peers.filter(|peer| peer["spec"]["disabled"] != true))
        .filter_map(|peer| {
            peer["metadata"]["name"].as_str().zip(peer["spec"]["publicKey"].as_str())
        })
        .collect();
    let peers = subject.peers().await?;
    let now: BTreeSet<(&str, &str)> = (peers.iter())
        .filter(|peer| !peer.spec.disabled && peer.status.status != "expired")
        .map(|peer| (peer.name(), peer.spec.public_key.as_str()))
        .collect();
    for (these, effect) in
        [(&then - &now, "admits the revoked keys of"), (&now - &then, "does not know")]
    {
        let names: Vec<&str> = these.iter().map(|(name, _)| *name).collect();
        if !names.is_empty() {
            findings
                .warn(format!("until its operator runs, the old pod {effect} {}", some_of(&names)));
        }
    }
    Ok(())
}
