//! Moves a network's clients from a gateway back to wireguard-operator's pod. Neither operator has to
//! run for it, since a failure of wgnode's controller may be the reason for the rollback.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};
use wgnode_api::{ObjectId, WireguardPeer};
use wgnode_core::keys::{PRIVATE_KEY, SecretKey};

use super::backup::Backup;
use super::findings::{Findings, some_of};
use super::network::Network;
use super::progress::{print_line, wait};
use crate::kube::client::Requests;
use crate::kube::names::{self, MANAGER, ROLLED_BACK, owner};
use crate::kube::secrets::StoredSecret;
use crate::kube::services::{APPLIED, is_taken, selector};

/// How long a running controller may take to finish the reconcile that it has begun.
const LAST_RECONCILE: Duration = Duration::from_secs(5);

pub async fn run(
    requests: &Requests,
    network: &Network,
    is_dry_run: bool,
    timeout: Duration,
) -> Result<()> {
    let Network { id, wireguard, .. } = network;
    let (service, deployment) = (names::service(id), names::old_deployment(id));
    let is_cut_over = network.service.as_ref().is_some_and(is_taken);
    if network.deployment.is_some() && !is_cut_over && names::migration(wireguard).is_none() {
        print_line(format_args!("Wireguard {id} has not been migrated: nothing to do"));
        return Ok(());
    }
    let mut backup = Backup::load(requests, network)
        .await?
        .or_else(|| Backup::of(network))
        .with_context(|| {
            format!(
                "Wireguard {id} has no old pod to go back to: there is no ConfigMap {}",
                Backup::id(id)
            )
        })?;
    let mut findings = Findings::default();
    let secret = network.secrets(requests, vec![id.name.clone()]).await?.remove(&id.name);
    check_old_state(&id.name, secret.as_ref(), &network.peers(requests).await?, &mut findings);
    findings.conclude()?;
    if is_dry_run {
        print_line(format_args!(
            "A rollback would restore Deployment {deployment}, and lead Service {service} to its \
             pod. Nothing was changed."
        ));
        return Ok(());
    }

    if network.deployment.is_none() {
        backup.deployment.metadata.owner_references = Some(vec![owner(wireguard)]);
        requests.create(&backup.deployment).await?;
        print_line(format_args!("restored Deployment {deployment}"));
    }
    if is_cut_over {
        print_line("waiting for its pod");
        let is_unready = async || {
            let found = network.reload(requests).await?.deployment;
            let ready = found.and_then(|found| found.status?.ready_replicas).unwrap_or(0);
            Ok((ready == 0).then(|| format!("Deployment {deployment} has no ready pod")))
        };
        let unfinished = "the Service still leads to the gateway; run this again to go on";
        wait(timeout, is_unready).await.context(unfinished)?;
    }

    network.set_stage(requests, Some(ROLLED_BACK)).await?;
    restore_selector(requests, network, &backup).await?;
    // A reconcile that began before the stage was set may take the Service over again, so the selector
    // is restored twice. The controller clears `status.accepted` once it has seen the stage. If the
    // wait times out, no controller is running, and nothing was undone.
    let has_record = async || {
        Ok(network.reload(requests).await?.wireguard.status.accepted.map(|_| String::new()))
    };
    wait(LAST_RECONCILE, has_record).await.ok();
    restore_selector(requests, network, &backup).await?;
    print_line(format_args!(
        "Service {service} leads to the old pod, and wgnode leaves Wireguard {id} alone"
    ));
    print_line("changes to its peers take effect once wireguard-operator runs again");
    Ok(())
}

/// Points the Service at the old pod, and deletes wgnode's EndpointSlices.
async fn restore_selector(requests: &Requests, network: &Network, backup: &Backup) -> Result<()> {
    if let Some(service) =
        network.reload(requests).await?.service.filter(|found| selector(found).is_none())
    {
        let change = json!({
            "metadata": {"annotations": {APPLIED: null}},
            "spec": {"selector": backup.selector},
        });
        requests.patch(&service, change).await?;
    }
    for slice in network.slices(requests, &[MANAGER]).await? {
        requests.delete::<EndpointSlice>(&ObjectId::of(&slice.metadata)).await?;
    }
    Ok(())
}

/// The old pod serves the `state.json` in the network's Secret. Only wireguard-operator updates that,
/// so it lacks every change since the migration. `name` is the network's, and so the Secret's.
fn check_old_state(
    name: &str,
    secret: Option<&StoredSecret>,
    peers: &[WireguardPeer],
    findings: &mut Findings,
) {
    let state = secret
        .and_then(|secret| serde_json::from_slice::<Value>(secret.texts.get("state.json")?).ok());
    let (Some(secret), Some(state)) = (secret, state) else {
        findings.warn(format!(
            "Secret {name} has no state.json: the old pod needs its operator to start"
        ));
        return;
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
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use k8s_openapi::api::core::v1::Secret;

    use super::*;
    use crate::admin::fixtures::object;

    /// A peer's name, its public key, and `ready`, `disabled` or `expired`.
    type Peer<'a> = (&'a str, &'a str, &'a str);

    fn findings(server_keys: [u8; 2], then: &[Peer], now: &[Peer]) -> Findings {
        let peer = |(name, key, status): &Peer| {
            let spec = json!({"publicKey": key, "disabled": *status == "disabled"});
            json!({"metadata": {"name": name}, "spec": spec, "status": {"status": status}})
        };
        let [old_key, key] = server_keys.map(|n| SecretKey::from_entropy([n; 32]).expose_base64());
        let state =
            json!({"ServerPrivateKey": old_key, "Peers": Value::from_iter(then.iter().map(peer))});
        let data = [("state.json", state.to_string()), (PRIVATE_KEY, key)]
            .map(|(name, text)| (name.to_owned(), ByteString(text.into())));
        let secret = StoredSecret::of(Secret { data: Some(data.into()), ..Secret::default() });
        let now: Vec<_> =
            now.iter().map(|p| object(&format!("default/{}", p.0), peer(p))).collect();
        let mut findings = Findings::default();
        check_old_state("office", Some(&secret), &now, &mut findings);
        findings
    }

    #[test]
    fn a_network_that_has_not_changed_rolls_back_without_a_warning() {
        let peers = [("ann", "a", "ready"), ("bob", "b", "disabled")];
        findings([1, 1], &peers, &peers).assert(&[]);
    }

    #[test]
    fn peers_that_were_revoked_or_added_since_the_migration_are_named() {
        let then = ["deleted", "disabled", "expired", "rotated"].map(|name| (name, "a", "ready"));
        let now = [
            ("disabled", "a", "disabled"),
            ("expired", "a", "expired"),
            ("new", "a", "ready"),
            ("rotated", "b", "ready"),
        ];
        findings([1, 1], &then, &now).assert(&[
            "warning: *admits the revoked keys of deleted, disabled, expired, rotated",
            "warning: *does not know new, rotated",
        ]);
    }

    #[test]
    fn a_rotated_server_key_and_a_missing_state_are_warnings() {
        findings([1, 2], &[], &[]).assert(&["warning: *the server key from before the migration"]);
        let mut findings = Findings::default();
        check_old_state("office", None, &[], &mut findings);
        findings.assert(&["warning: Secret office has no state.json"]);
    }
}
