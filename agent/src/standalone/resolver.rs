//! Plays the controller for manifest files: resolves each network against the state, and updates it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use wgnode_api::manifest::Manifest;
use wgnode_api::{Object, ObjectId, PeerSpec, Problem, Spec, WireguardSpec};
use wgnode_core::desired::{Member, Network};
use wgnode_core::keys::{KeySecret, PRIVATE_KEY};
use wgnode_core::policy::Services;
use wgnode_core::resolve::{self, Config, Environment, Input, Outcome, PeerOutcome};
use wgnode_core::{config, policy};

use super::files::shown;
use super::state::{State, StoredNetwork, StoredPeer};
use crate::entropy;
use crate::node::Desired;

/// By the file that each is from.
pub type Manifests = BTreeMap<PathBuf, Manifest>;

/// Something to tell the user about one object.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Finding {
    pub is_error: bool,
    pub is_about_a_secret: bool,
    text: String,
}

impl Finding {
    fn new(is_error: bool, file: &Path, kind: &str, id: &ObjectId, problem: &Problem) -> Self {
        Self {
            is_error,
            is_about_a_secret: problem.field.starts_with("Secret "),
            text: format!("{}: {kind} {id}: {problem}", shown(file)),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub struct Resolved {
    pub desired: Desired,
    pub findings: Vec<Finding>,
    /// How many networks and how many peers the files hold.
    pub counts: (usize, usize),
}

/// An object with its file, and with the state's record as its status.
struct FromFile<'a, S: Spec> {
    file: &'a Path,
    object: Object<S>,
}

impl<S: Spec> FromFile<'_, S> {
    fn report<R>(&self, outcome: &Outcome<R>, findings: &mut Vec<Finding>) {
        let error = outcome.verdict.problem();
        let errors = error.into_iter().chain(&outcome.degraded).map(|problem| (true, problem));
        let all = errors.chain(outcome.warnings.iter().map(|problem| (false, problem)));
        let id = self.object.id();
        findings.extend(
            all.map(|(is_error, problem)| Finding::new(is_error, self.file, S::KIND, &id, problem)),
        );
    }
}

/// Store `state` before programming the result.
pub fn resolve_all(files: &Manifests, state: &mut State, around: &Environment) -> Result<Resolved> {
    let mut findings = Vec::new();
    let mut wireguards = gather(files, |manifest| &manifest.wireguards, &mut findings);
    let all_peers = gather(files, |manifest| &manifest.peers, &mut findings);
    let counts = (wireguards.len(), all_peers.len());
    let mut secrets = secrets(files, state, &mut findings);

    let mut peers_of: BTreeMap<ObjectId, Vec<FromFile<'_, PeerSpec>>> = BTreeMap::new();
    for mut peer in all_peers {
        let object = &mut peer.object;
        object.status.accepted =
            state.peers.get(&object.id()).and_then(|peer| peer.accepted.clone());
        peers_of.entry(object.network()).or_default().push(peer);
    }
    let mut ports = HashMap::new();
    for wireguard in &mut wireguards {
        let object = &mut wireguard.object;
        object.status.accepted =
            state.networks.get(&object.id()).map(|stored| stored.accepted.clone());
        if let Some(record) = &object.status.accepted {
            ports.entry(record.listen_port).or_insert(object.id());
        }
    }
    for wireguard in &wireguards {
        let object = &wireguard.object;
        ports.entry(object.spec.agent_listen_port.unwrap_or(0)).or_insert(object.id());
    }

    let mut desired = Desired::default();
    let services: Arc<Services> =
        Arc::new(files.values().flat_map(|manifest| manifest.services.clone()).collect());
    for wireguard in &wireguards {
        let id = wireguard.object.id();
        let mut peers = peers_of.remove(&id).unwrap_or_default();
        let others = ports.iter().filter(|(_, holder)| **holder != id);
        let surroundings = Environment {
            ports_taken: others.filter_map(|(port, _)| u16::try_from(*port).ok()).collect(),
            ..around.clone()
        };
        let resolution = with_keys(wireguard, &peers, &surroundings, state, &mut secrets)?;
        wireguard.report(&resolution.network, &mut findings);
        let mut members = BTreeMap::new();
        for (peer, outcome) in peers.iter_mut().zip(resolution.peers) {
            let lacks_key = outcome.config == Config::None;
            let stored = store(peer, outcome, state, &mut findings);
            let (object, keys) = (&peer.object, resolution.gateway_keys.as_ref());
            if let Some(record) = resolution.network.record.as_ref().filter(|_| lacks_key) {
                let preshared = keys.and_then(|keys| keys.preshared_keys.get(object.name()));
                let (first, second) =
                    config::without_private_key(record, object, preshared).unzip();
                (stored.config, stored.tunnel_config) = (first, second.flatten());
            }
            members.insert(object.name().to_owned(), Member::of(object));
        }
        release_addresses_of_departed(&id, &peers, state);

        let Some(accepted) = resolution.network.record else {
            desired.untouched.insert(id);
            continue;
        };
        ports.retain(|_, holder| *holder != id);
        ports.insert(accepted.listen_port, id.clone());
        if accepted.tunnel_port.is_some() {
            let port = accepted.listen_port;
            let cause = format!(
                "without a cluster, run wstunnel yourself, and let 127.0.0.1:51820 lead to port {port}"
            );
            findings.push(Finding::new(
                false,
                wireguard.file,
                WireguardSpec::KIND,
                &id,
                &Problem::new("spec.tunnel", cause),
            ));
        }
        let keys = resolution.gateway_keys.clone().map(Arc::new);
        match Network::new(id.clone(), &accepted, keys, members, Arc::clone(&services)) {
            Ok(network) => {
                report_oversized_policies(&network, &peers, &mut findings);
                desired.networks.push(network);
            }
            Err(_) => _ = desired.untouched.insert(id.clone()),
        }
        state
            .networks
            .insert(id, StoredNetwork { accepted, gateway_keys: resolution.gateway_keys });
    }
    for peer in peers_of.values_mut().flatten() {
        store(peer, resolve::orphan(&peer.object), state, &mut findings);
    }
    Ok(Resolved { desired, findings, counts })
}

/// Resolves one network, making the keys that it asks for: the server's, and then its peers'.
fn with_keys(
    wireguard: &FromFile<'_, WireguardSpec>,
    peers: &[FromFile<'_, PeerSpec>],
    surroundings: &Environment,
    state: &mut State,
    secrets: &mut HashMap<ObjectId, KeySecret>,
) -> Result<resolve::Resolution> {
    let id = wireguard.object.id();
    let candidates: Vec<_> = peers.iter().map(|peer| &peer.object).collect();
    loop {
        let resolution = resolve::resolve(&Input {
            wireguard: &wireguard.object,
            peers: &candidates,
            secrets: &|name| secrets.get(&id.sibling(name)),
            gateway_keys: state.networks.get(&id).and_then(|stored| stored.gateway_keys.as_ref()),
            surroundings: surroundings.clone(),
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

fn store<'a>(
    peer: &mut FromFile<'_, PeerSpec>,
    resolved: PeerOutcome,
    state: &'a mut State,
    findings: &mut Vec<Finding>,
) -> &'a mut StoredPeer {
    peer.report(&resolved.outcome, findings);
    let stored = state.peers.entry(peer.object.id()).or_default();
    stored.problem = resolved.outcome.verdict.problem().map(Problem::to_string);
    for (config, text) in
        [(resolved.config, &mut stored.config), (resolved.tunnel_config, &mut stored.tunnel_config)]
    {
        match config {
            Config::Text(new) => *text = Some(new),
            Config::None => *text = None,
            Config::Keep => {}
        }
    }
    stored.accepted.clone_from(&resolved.outcome.record);
    peer.object.status.accepted = resolved.outcome.record;
    peer.object.status.message = stored.problem.clone().unwrap_or_default();
    stored
}

/// The gateway would close these peers. Compiling here lets `check` say so beforehand.
fn report_oversized_policies(
    network: &Network,
    peers: &[FromFile<'_, PeerSpec>],
    findings: &mut Vec<Finding>,
) {
    let mut verdicts = HashMap::new();
    for member in network.members() {
        if let Some(rules) = network.rules_for(member)
            && let Some(error) =
                verdicts.entry(rules).or_insert_with_key(|rules| policy::compile(rules).err())
            && let Some(peer) = peers.iter().find(|peer| peer.object.name() == member.name)
        {
            let problem = Problem::new("spec.egressNetworkPolicies", error);
            findings.push(Finding::new(
                true,
                peer.file,
                PeerSpec::KIND,
                &peer.object.id(),
                &problem,
            ));
        }
    }
}

/// A peer that has left the files gets its address back when it returns, unless another has it by then.
fn release_addresses_of_departed(
    network: &ObjectId,
    peers: &[FromFile<'_, PeerSpec>],
    state: &mut State,
) {
    let present: HashSet<&str> = peers.iter().map(|peer| peer.object.name()).collect();
    let records = peers.iter().filter_map(|peer| peer.object.status.accepted.as_ref());
    let held: HashSet<&String> = records.flat_map(|record| &record.addresses).collect();
    for (id, stored) in &mut state.peers {
        if let Some(record) = &mut stored.accepted
            && (&id.namespace, &record.wireguard_ref) == (&network.namespace, &network.name)
            && !present.contains(id.name.as_str())
        {
            record.addresses.retain(|address| !held.contains(address));
            stored.problem = Some("it is no longer in the manifests".to_owned());
        }
    }
}

/// The objects of one kind. An object that is defined twice is refused, as neither can be trusted.
fn gather<'a, S: Spec + 'a>(
    files: &'a Manifests,
    of_kind: impl Fn(&'a Manifest) -> &'a Vec<Object<S>>,
    findings: &mut Vec<Finding>,
) -> Vec<FromFile<'a, S>> {
    let mut placed: Vec<FromFile<'a, S>> = Vec::new();
    let mut places = HashMap::new();
    for (file, manifest) in files {
        for object in of_kind(manifest) {
            let id = object.id();
            let place = *places.entry(id.clone()).or_insert(placed.len());
            let Some(first) = placed.get_mut(place) else {
                placed.push(FromFile { file, object: object.clone() });
                continue;
            };
            let again = format!("defined again in {}", shown(file));
            if first.object.spec == object.spec && object.fault.is_none() {
                findings.push(Finding::new(
                    false,
                    first.file,
                    S::KIND,
                    &id,
                    &Problem::new("metadata.name", again),
                ));
            } else {
                first.object.fault =
                    Some(Problem::new("metadata.name", format!("{again}, with another spec")));
            }
        }
    }
    placed
}

/// The Secrets of the files, with the keys that wgnode made wherever those have none.
fn secrets(
    files: &Manifests,
    state: &State,
    findings: &mut Vec<Finding>,
) -> HashMap<ObjectId, KeySecret> {
    let mut secrets: HashMap<ObjectId, KeySecret> = HashMap::new();
    for (file, manifest) in files {
        for secret in &manifest.secrets {
            let parsed = KeySecret::parse(&secret.entries);
            if *secrets.entry(secret.id.clone()).or_insert_with(|| parsed.clone()) != parsed {
                let problem = Problem::new("metadata.name", "defined twice; the first is used");
                findings.push(Finding::new(true, file, "Secret", &secret.id, &problem));
            }
        }
    }
    for (id, key) in &state.keys {
        let secret = secrets.entry(id.clone()).or_default();
        if secret.get(PRIVATE_KEY).is_none() {
            // Derived on the stored key, so that the next reload finds it done.
            key.public_key();
            secret.insert(PRIVATE_KEY, key.clone());
        }
    }
    secrets
}
