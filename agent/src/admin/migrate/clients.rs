//! Checks what a migration would change for each client, by resolving the network as the controller
//! will and comparing the result with the configs that wireguard-operator stored.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use kube::Api;
use kube::api::ListParams;
use wgnode_api::{NetworkRecord, ObjectId, Wireguard, WireguardPeer};
use wgnode_core::resolve::{
    self, Config, Environment, Input, Outcome, PeerOutcome, Verdict, secrets_of,
};

use super::findings::{Findings, some_of};
use super::network::Network;
use crate::kube::client::{Requests, list};
use crate::kube::endpoint;
use crate::kube::names;
use crate::kube::nodes::NodeAddresses;
use crate::kube::secrets::StoredSecret;

/// If one of these settings changes, the config that a client already has stops working.
const MUST_MATCH: [&str; 4] = ["PrivateKey", "Address", "PublicKey", "PresharedKey"];

pub struct Facts {
    peers: Vec<WireguardPeer>,
    /// By name: the server key, the peers' keys and the stored configs.
    secrets: HashMap<String, StoredSecret>,
    environment: Environment,
}

pub async fn gather(requests: &Requests, network: &Network) -> Result<Facts> {
    let (peers, name) = (network.peers(requests).await?, &network.id.name);
    let wanted = peers.iter().flat_map(secrets_of).chain([name.clone(), names::configs(name, 1)]);
    let secrets = network.secrets(requests, wanted.collect()).await?;
    let nodes = list(Api::all(requests.0.clone()), ListParams::default()).await?;
    let nodes: Vec<_> = nodes.into_iter().map(NodeAddresses::of).collect();
    let dns = requests.get::<Service>(&ObjectId::new("kube-system", "kube-dns")).await?;
    let environment = endpoint::environment(
        &network.wireguard,
        network.service.as_ref(),
        &nodes.iter().collect::<Vec<_>>(),
        dns.and_then(|service| service.spec?.cluster_ip?.parse().ok()),
    );
    Ok(Facts { peers, secrets, environment })
}

/// Returns the names of the peers that a gateway must have before clients are sent to it.
pub fn check(network: &Network, facts: &Facts, findings: &mut Findings) -> BTreeSet<String> {
    let (Network { id, wireguard, .. }, Facts { peers, secrets, environment }) = (network, facts);
    let configs = names::configs(&id.name, 1);
    let resolution = resolve::resolve(&Input {
        wireguard,
        peers: &peers.iter().collect::<Vec<_>>(),
        secrets: &|name| secrets.get(name).map(|stored| &stored.keys),
        gateway_keys: None,
        surroundings: environment.clone(),
    });
    if let Some(cause) = network_obstacle(wireguard, &resolution.network) {
        findings.refuse(format!("Wireguard {id}: {cause}"));
        return BTreeSet::new();
    }

    let (mut needed, mut changes) = (BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
    for (peer, resolved) in peers.iter().zip(&resolution.peers) {
        let old = secrets.get(&configs).and_then(|stored| stored.texts.get(peer.name()));
        let differing = match (old, &resolved.config) {
            (Some(old), Config::Text(new)) => differing(&String::from_utf8_lossy(old), new),
            _ => Vec::new(),
        };
        let spec = &peer.spec;
        // Only a peer that the old pod serves has a tunnel to lose.
        let is_served = !(spec.disabled || spec.public_key.is_empty() || spec.address.is_empty());
        let name = format!("WireguardPeer {}", peer.id());
        match (peer_obstacle(peer, resolved, &differing), &resolved.outcome.degraded) {
            (Some(cause), _) if is_served => findings.refuse(format!("{name}: {cause}")),
            (Some(cause), _) => findings.warn(format!("{name}: {cause}")),
            (None, Some(problem)) => findings.warn(format!("{name}: {problem}")),
            (None, None) => {}
        }
        // wireguard-operator ignores a presharedKey and wgnode uses it. Without a stored config there is
        // no telling whether the client has the key.
        if old.is_none() && resolved.outcome.record.as_ref().is_some_and(|new| new.preshared) {
            findings.warn(format!("{name}: its client will need the presharedKey in its Secret"));
        }
        needed.extend(is_served.then(|| peer.name().to_owned()));
        if !differing.is_empty() {
            changes.entry(differing.join(", ")).or_default().push(peer.name());
        }
    }
    for (settings, peers) in changes {
        findings
            .warn(format!("the stored config will differ in {settings} for {}", some_of(&peers)));
    }
    needed
}

fn network_obstacle(wireguard: &Wireguard, outcome: &Outcome<NetworkRecord>) -> Option<String> {
    if let Some(problem) = outcome.verdict.problem().or(outcome.degraded.as_ref()) {
        return Some(problem.to_string());
    }
    let known = wireguard.status.unique_identifier.trim();
    match &outcome.record {
        Some(record) if known.is_empty() || known == record.public_key => None,
        _ => Some(format!("Secret {} lacks the key that clients know", wireguard.name())),
    }
}

fn peer_obstacle(
    peer: &WireguardPeer,
    resolved: &PeerOutcome,
    differing: &[&str],
) -> Option<String> {
    let outcome = &resolved.outcome;
    if let Verdict::Refused(problem) | Verdict::Waiting(problem) = &outcome.verdict {
        return Some(format!("it would not be served: {problem}"));
    }
    let in_use = peer.spec.public_key.trim();
    if !in_use.is_empty() && outcome.record.as_ref().is_some_and(|new| new.public_key != in_use) {
        let fix = "put the old key back, or clear spec.publicKey and hand out the new config";
        return Some(format!("its Secret no longer holds the key of spec.publicKey; {fix}"));
    }
    let setting = differing.iter().find(|setting| MUST_MATCH.contains(setting))?;
    Some(format!("the config that it has would stop working, since its {setting} would change"))
}

/// The names of the settings in which two configs differ. No value and no unknown line is returned,
/// since either may be a key.
fn differing(old: &str, new: &str) -> Vec<&'static str> {
    let others = ["DNS", "MTU", "AllowedIPs", "Endpoint", "PreUp", "PersistentKeepalive"];
    let value = |text: &str, name: &str| {
        text.lines()
            .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(" = ")?.trim().to_owned()))
    };
    let names = MUST_MATCH.into_iter().chain(others);
    let found: Vec<_> = names.filter(|name| value(old, name) != value(new, name)).collect();
    if found.is_empty() && old != new { vec!["its layout"] } else { found }
}

#[cfg(test)]
mod tests;
