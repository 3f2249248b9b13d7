//! Does the controller's work for the policies in manifest files, and finds their mistakes.

use std::collections::HashMap;

use wgnode_api::{PeerSpec, PolicySpec, Problem, Wireguard};
use wgnode_core::desired::Network;
use wgnode_core::policy::{Labels, PeerFacts, Policy, review};

use super::finding::Finding;
use super::objects::FromFile;
use super::state::State;

/// Stores each policy's last good form, and returns the errors.
pub fn store(
    policies: &[FromFile<'_, PolicySpec>],
    networks: &[Wireguard],
    state: &mut State,
) -> Vec<Finding> {
    state.policies.clear();
    let store = |file: &FromFile<'_, PolicySpec>| {
        let policy = Policy::of(&file.object);
        state.policies.extend(policy.record(&file.object).map(|record| (file.object.id(), record)));
        let orphan = networks.iter().all(|network| network.id() != policy.network).then(|| {
            let name = Problem::quote(&policy.network.name);
            format!("spec.wireguardRef: there is no Wireguard {name} in this namespace")
        });
        Some(file.error(policy.refusal().or(orphan)?))
    };
    policies.iter().filter_map(store).collect()
}

/// What valid policies do not do in this network.
pub fn reviews(
    network: &Network,
    peers: &[FromFile<'_, PeerSpec>],
    files: &[FromFile<'_, PolicySpec>],
) -> Vec<Finding> {
    let settings = &network.settings;
    if settings.policies.all().is_empty() {
        return Vec::new();
    }
    let facts = |FromFile { object, .. }: &FromFile<'_, PeerSpec>| PeerFacts {
        labels: Labels::new(object.metadata.labels.as_ref()),
        has_list: settings.rules.is_some() || !object.spec.egress_network_policies.is_empty(),
    };
    let peers: Vec<_> = peers.iter().map(facts).collect();
    let reviews = review(
        &settings.policies,
        &peers,
        &network.services,
        settings.rejects_by_default,
        settings.peer_isolation,
        settings.peer_domain.is_some(),
    );
    let files: HashMap<_, _> = files.iter().map(|file| (file.object.id(), file)).collect();
    let mut findings = Vec::new();
    for (policy, review) in settings.policies.all().iter().zip(reviews) {
        let Some(file) = files.get(&network.id.sibling(&policy.name)) else { continue };
        findings.extend(review.refusal.iter().map(|cause| file.error(cause)));
        findings.extend(review.warnings().map(|warning| file.warning(warning)));
    }
    findings
}

/// A gateway blocks a peer whose rules do not fit the policy map. Compiling the rules here lets
/// `check` and `plan` report that beforehand.
pub fn oversized(network: &Network, peers: &[FromFile<'_, PeerSpec>]) -> Vec<Finding> {
    let (evaluator, mut errors) = (network.evaluator(), HashMap::new());
    let oversized = |peer: &FromFile<'_, PeerSpec>| {
        let member = network.peers.get(peer.object.name())?.as_ref().ok()?;
        let profile = evaluator.profile(member.subject());
        let error = errors.entry(profile).or_insert_with_key(|profile| {
            let rules = evaluator.rules(profile);
            Some(Problem::new(rules.origin(), rules.compile().err()?))
        });
        Some(peer.error(error.as_ref()?))
    };
    peers.iter().filter_map(oversized).collect()
}
