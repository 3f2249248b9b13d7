//! Does the controller's work for manifest files: resolves each network and its peers against the
//! state, and updates the state in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use wgnode_api::{
    ObjectId, PeerSpec, PolicySpec, Problem, Wireguard, WireguardPeer, WireguardSpec,
};
use wgnode_core::assemble::{Inputs, NetworkInput, peer_entry};
use wgnode_core::floating;
use wgnode_core::keys::{GatewayKeys, PRIVATE_KEY};
use wgnode_core::policy::Policies;
use wgnode_core::resolve::{self, Environment, Input, Resolution, Verdict};

use super::files::Manifests;
use super::finding::Finding;
use super::objects::{self, FromFile, Secrets};
use super::policies;
use super::ports::ListenPorts;
use super::records::{mark_removed_peers, store_peer};
use super::state::{State, StoredNetwork};
use crate::entropy;
use crate::kube::names::is_rolled_back;

pub struct Resolved {
    pub inputs: Inputs,
    pub findings: Vec<Finding>,
    /// How many peers the files hold, including those whose network is missing.
    pub peer_count: usize,
}

/// The objects of the files, with the records that a cluster keeps in each object's status.
struct Objects<'a> {
    wireguards: Vec<FromFile<'a, WireguardSpec>>,
    peers_of: BTreeMap<ObjectId, Vec<FromFile<'a, PeerSpec>>>,
    policies: Vec<FromFile<'a, PolicySpec>>,
    /// With the Services and the policies, and no network yet.
    inputs: Inputs,
}

impl<'a> Objects<'a> {
    fn of(files: &'a Manifests, state: &State, findings: &mut Vec<Finding>) -> Self {
        let mut wireguards = objects::collect(files, |manifest| &manifest.wireguards, findings);
        for FromFile { object, .. } in &mut wireguards {
            let stored = state.networks.get(&object.id());
            object.status.accepted = stored.map(|stored| stored.accepted.clone());
        }
        let mut peers_of = BTreeMap::<_, Vec<_>>::new();
        for mut peer in objects::collect(files, |manifest| &manifest.peers, findings) {
            let stored = state.peers.get(&peer.object.id());
            peer.object.status.accepted = stored.and_then(|stored| stored.accepted.clone());
            peers_of.entry(peer.object.network()).or_default().push(peer);
        }
        let services = files.values().flat_map(|manifest| manifest.services.clone());
        let mut policies = objects::collect(files, |manifest| &manifest.policies, findings);
        for FromFile { object, .. } in &mut policies {
            object.status.accepted = state.policies.get(&object.id()).cloned();
        }
        let inputs = Inputs {
            policies: policies.iter().map(|policy| policy.object.clone()).collect(),
            services: Arc::new(services.collect()),
            ..Inputs::default()
        };
        Self { wireguards, peers_of, policies, inputs }
    }
}

/// The files under the records that `state` already has, as in a cluster with no controller: whatever
/// they take away is gone, and nothing is given out.
pub fn without_resolving(files: &Manifests, state: &State) -> Inputs {
    let Objects { wireguards, peers_of, inputs, .. } = Objects::of(files, state, &mut Vec::new());
    let input = |FromFile { object, .. }| {
        let id = Wireguard::id(&object);
        let keys = state.networks.get(&id).and_then(|stored| stored.gateway_keys.clone());
        network_input(object, keys, peers_of.get(&id).map_or(&[], Vec::as_slice))
    };
    Inputs { networks: wireguards.into_iter().map(input).collect(), ..inputs }
}

fn network_input(
    wireguard: Wireguard,
    keys: Option<GatewayKeys>,
    peers: &[FromFile<'_, PeerSpec>],
) -> NetworkInput {
    let entry = |peer: &FromFile<'_, PeerSpec>| {
        Some((peer.object.name().to_owned(), peer_entry(&peer.object)?))
    };
    NetworkInput {
        is_rolled_back: is_rolled_back(&wireguard),
        wireguard,
        keys: keys.map(Arc::new),
        peers: peers.iter().filter_map(entry).collect(),
        ..NetworkInput::default()
    }
}

/// `state` may gain new keys, so write it to disk before programming the result.
pub fn resolve_all(
    files: &Manifests,
    state: &mut State,
    environment: &Environment,
) -> Result<Resolved> {
    let mut findings = Vec::new();
    let Objects { wireguards, mut peers_of, policies, mut inputs } =
        Objects::of(files, state, &mut findings);
    let mut secrets = objects::secrets(files, state, &mut findings);
    let peer_count = peers_of.values().map(Vec::len).sum();
    let mut ports = ListenPorts::new(wireguards.iter().map(|wireguard| &wireguard.object));
    let mut all: Vec<Wireguard> = wireguards.iter().map(|one| one.object.clone()).collect();
    for (number, wireguard) in wireguards.into_iter().enumerate() {
        let id = wireguard.object.id();
        let mut peers = peers_of.remove(&id).unwrap_or_default();
        let environment = Environment {
            ports_taken: ports.taken_by_others(&id),
            addresses_taken: floating::taken_by_others(&wireguard.object, &all),
            policies: Arc::new(Policies::of(&id, &inputs.policies)),
            services: Arc::clone(&inputs.services),
            ..environment.clone()
        };
        let resolution = resolve_with_keys(&wireguard, &peers, &environment, state, &mut secrets)?;
        if let Some(record) = &resolution.network.record {
            ports.assign(&id, record.listen_port);
            all[number].status.accepted = Some(record.clone());
        }
        let input = store_network(wireguard, &mut peers, resolution, state, &mut findings);
        if let Some(network) = inputs.network(&input) {
            findings.extend(policies::oversized(&network, &peers));
            findings.extend(policies::reviews(&network, &peers, &policies));
        }
        inputs.networks.push(input);
    }
    for peer in peers_of.values_mut().flatten() {
        let resolved = resolve::orphan(&peer.object);
        findings.extend(peer.findings(&resolved.outcome));
        store_peer(state, &mut peer.object, resolved, None, None);
    }
    findings.extend(policies::store(&policies, &all, state));
    Ok(Resolved { inputs, findings, peer_count })
}

/// Resolves one network, and generates the keys that it lacks: the server's, and then the peers'.
fn resolve_with_keys(
    wireguard: &FromFile<'_, WireguardSpec>,
    peers: &[FromFile<'_, PeerSpec>],
    environment: &Environment,
    state: &mut State,
    secrets: &mut Secrets,
) -> Result<Resolution> {
    let (id, peers) = (wireguard.object.id(), objects_of(peers));
    loop {
        let resolution = resolve::resolve(&Input {
            wireguard: &wireguard.object,
            peers: &peers,
            secrets: &|name| secrets.get(&id.sibling(name)),
            gateway_keys: state.networks.get(&id).and_then(|stored| stored.gateway_keys.as_ref()),
            surroundings: environment.clone(),
        });
        let wanted: BTreeSet<ObjectId> =
            resolution.keys_wanted().map(|(name, _)| id.sibling(name)).collect();
        if wanted.is_empty() {
            return Ok(resolution);
        }
        for secret in wanted {
            let key = entropy::private_key()?;
            secrets.entry(secret.clone()).or_default().insert(PRIVATE_KEY, key.clone());
            state.keys.insert(secret, key);
        }
    }
}

/// Puts a resolved network and its peers into the state, and returns them as the core's input.
fn store_network(
    wireguard: FromFile<'_, WireguardSpec>,
    peers: &mut [FromFile<'_, PeerSpec>],
    resolution: Resolution,
    state: &mut State,
    findings: &mut Vec<Finding>,
) -> NetworkInput {
    findings.extend(wireguard.findings(&resolution.network));
    let is_accepted = resolution.network.verdict == Verdict::Accepted;
    let (id, record, keys) =
        (wireguard.object.id(), resolution.network.record, resolution.gateway_keys);
    for (peer, resolved) in peers.iter_mut().zip(resolution.peers) {
        findings.extend(peer.findings(&resolved.outcome));
        store_peer(state, &mut peer.object, resolved, record.as_ref(), keys.as_ref());
    }
    mark_removed_peers(state, &id, &objects_of(peers));
    if let Some(accepted) = record.clone() {
        if accepted.tunnel_port.is_some() {
            let port = accepted.listen_port;
            let cause = format!(
                "without a cluster, run wstunnel yourself, and forward its 127.0.0.1:51820 to port {port}"
            );
            findings.push(wireguard.warning(Problem::new("spec.tunnel", cause)));
        }
        state.networks.insert(id, StoredNetwork { accepted, gateway_keys: keys.clone() });
    }

    let mut wireguard = wireguard.object;
    wireguard.status.accepted = record;
    NetworkInput { is_accepted, ..network_input(wireguard, keys, peers) }
}

fn objects_of<'a>(peers: &'a [FromFile<'_, PeerSpec>]) -> Vec<&'a WireguardPeer> {
    peers.iter().map(|peer| &peer.object).collect()
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::*;
    use wgnode_core::desired::Network;

    use super::*;

    /// The last network of the file, as a gateway is asked to serve it.
    fn served(resolved: &Resolved) -> Network {
        resolved.inputs.desired().networks.pop().unwrap()
    }

    fn members(resolved: &Resolved) -> Vec<String> {
        served(resolved).members().map(|member| member.name.clone()).collect()
    }

    #[test]
    fn a_bad_peer_is_refused_alone_with_the_cause() {
        let text = network("vpn", "peerCIDR: 10.8.0.0/29")
            + &peer("alice", "address: 10.8.0.2")
            + &peer("garbled", "publicKey: not-a-key")
            + &peer("twin", "address: 10.8.0.2")
            + &peer("typo", "AllowedIPs: 10.0.0.0/8")
            + &["b", "c", "d", "e", "late"].map(|name| peer(name, "")).concat();
        let resolved = resolve(&text, &mut State::default());
        assert_eq!(members(&resolved), ["alice", "b", "c", "d", "e"]);
        let expected = [
            ("garbled", "spec.publicKey: not a WireGuard key"),
            ("twin", "10.8.0.2 belongs to WireguardPeer alice"),
            ("typo", "did you mean allowedIPs?"),
            ("late", "the pool 10.8.0.0/29 is full"),
        ];
        assert_eq!(resolved.findings.len(), expected.len());
        for (line, (name, cause)) in lines(&resolved.findings).iter().zip(expected) {
            let subject = format!("error: 0.yaml: WireguardPeer default/{name}: ");
            assert!(line.starts_with(&subject) && line.contains(cause), "{line}");
        }
    }

    #[test]
    fn resolving_the_same_files_again_leaves_the_state_as_it_is() {
        let (text, mut state) = (network("vpn", "") + &peer("alice", ""), State::default());
        resolve(&text, &mut state);
        let before = state.clone();
        resolve(&text, &mut state);
        assert!(state == before && state.keys.len() == 2);
    }

    #[test]
    fn a_refused_edit_leaves_the_last_good_settings_and_rules_and_peers_can_still_join() {
        let (other, mut state) = (network("other", "agentListenPort: 51900"), State::default());
        let strict = network("vpn", "egressNetworkPolicies: [{action: Reject}]");
        let good = served(&resolve(&(other.clone() + &strict), &mut state)).settings;
        for edit in ["mtu: wide", "agentListenPort: 51900"] {
            let text = other.clone() + &network("vpn", edit) + &peer("bob", "");
            let resolved = resolve(&text, &mut state);
            assert_eq!(resolved.findings.len(), 1);
            assert_eq!(served(&resolved).settings, good);
            assert_eq!(members(&resolved), ["bob"]);
        }
    }

    #[test]
    fn a_network_that_was_never_valid_is_not_served_and_its_peers_wait() {
        let text = network("vpn", "mtu: wide") + &peer("alice", "");
        let resolved = resolve(&text, &mut State::default());
        assert!(resolved.inputs.desired().networks.is_empty());
        assert!(lines(&resolved.findings)[1].ends_with("Wireguard \"vpn\" is not set up"));
    }

    #[test]
    fn a_secret_that_leaves_the_manifests_is_reported_and_not_replaced() {
        let (text, mut state) = (network("vpn", "") + &peer("alice", ""), State::default());
        let secrets = secret("vpn", 1) + &secret("alice-peer", 2);
        let before = served(&resolve(&(text.clone() + &secrets), &mut state));
        let config = state.peers[&id("alice")].config.clone().unwrap();
        assert!(config.contains(&key(2).expose_base64()));

        let resolved = resolve(&text, &mut state);
        assert!(lines(&resolved.findings)[0].contains("Secret vpn, entry privateKey: missing"));
        assert!(resolved.findings.iter().all(|finding| finding.is_about_a_secret));
        assert_eq!(served(&resolved), before);
        assert_eq!(state.peers[&id("alice")].config, Some(config));
        assert!(state.keys.is_empty());
    }

    #[test]
    fn a_key_that_a_secret_has_replaced_does_not_return_when_the_secret_is_removed() {
        let (text, mut state) = (network("vpn", "") + &peer("alice", ""), State::default());
        resolve(&text, &mut state);
        let made = state.keys.clone();
        let secrets = secret("vpn", 1) + &secret("alice-peer", 2);
        let rotated = served(&resolve(&(text.clone() + &secrets), &mut state));
        assert_eq!(served(&resolve(&text, &mut state)), rotated);
        assert!(state.keys == made, "a user can still copy them into a Secret");
    }

    #[test]
    fn a_tunnel_is_a_warning_because_nothing_runs_wstunnel() {
        let resolved = resolve(&network("vpn", "tunnel: {enabled: true}"), &mut State::default());
        let [line] = lines(&resolved.findings).try_into().unwrap();
        assert!(
            line.starts_with("warning: 0.yaml: Wireguard default/vpn: spec.tunnel: "),
            "{line}"
        );
    }
}
