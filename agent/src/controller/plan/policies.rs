//! Plans the status of a network's policies. Gateways enforce a policy from its spec, and wait for none
//! of this.

use std::time::Duration;

use serde_json::json;
use wgnode_api::{NetworkRecord, ObjectId, PolicyStatus, Problem, Wireguard, WireguardPolicy};
use wgnode_core::policy::{Labels, PeerFacts, Policies, Policy, Review, review};

use super::draft::Draft;
use super::member::{Member, PEERS_IN_A_PLAN};
use super::peer_status::Gateway;
use crate::controller::events;
use crate::controller::request::{Kind, Request};
use crate::controller::write::Write;
use crate::kube::client::{merge_patch, version};
use crate::kube::conditions::{Conditions, INVALID, Phase, Summary};

/// While peers are being added, the count of those selected is written this often at most.
const COUNT_DELAY: Duration = Duration::from_secs(1);
/// How many warnings a message has at most. `unmatchedRules` is complete.
const MOST_WARNINGS: usize = 5;

pub struct Network<'a> {
    pub wireguard: &'a Wireguard,
    pub record: Option<&'a NetworkRecord>,
    pub in_force: &'a Policies,
    /// The gateways in use, if all of them have the network's record.
    pub confirmed: &'a [Gateway<'a>],
}

pub fn plan(draft: &mut Draft<'_>, network: &Network<'_>, members: &[Member<'_>]) {
    let (cache, id) = (draft.cache, network.wireguard.id());
    let is_auto = |member: &Member<'_>| {
        member.resolved.outcome.record.as_ref().is_some_and(|record| !record.allowed_ips.is_empty())
    };
    draft.needs.names_services = !network.in_force.all().is_empty() || members.iter().any(is_auto);
    if network.in_force.all().is_empty() || cache.policies.error.is_some() {
        return;
    }
    let record = network.record.cloned().unwrap_or_default();
    let facts = |Member { peer, .. }: &Member<'_>| PeerFacts {
        labels: Labels::new(peer.metadata.labels.as_ref()),
        has_list: peer.spec.egress_network_policies.len() + record.egress_network_policies.len()
            > 0,
    };
    let peers: Vec<_> = members.iter().map(facts).collect();
    let reviews = review(
        network.in_force,
        &peers,
        &cache.services,
        record.rejects_by_default,
        record.peer_isolation,
        !record.peer_domain.is_empty(),
    );
    let digest = Some(cache.policies.digest(&id));
    let lagging = network.confirmed.iter().find(|gateway| gateway.served.policies != digest);
    let is_busy = members.iter().any(|member| {
        member.peer.status.accepted.is_none() && member.resolved.outcome.verdict.problem().is_none()
    });

    let limit = draft.plan.count() + PEERS_IN_A_PLAN;
    for (policy, review) in network.in_force.all().iter().zip(reviews) {
        let Some(object) = cache.policies.objects.get(&id.sibling(&policy.name)) else { continue };
        // Another policy's edit, or a failover, does not make this one pending again.
        let was_ready = object.status.status == Phase::Ready.name()
            && object.status.observed_generation == object.metadata.generation;
        let pending = |message| Summary::new(Phase::Pending, "WaitingForGateway", message);
        let summary = match (network.confirmed, lagging) {
            ([], _) if !was_ready => {
                pending("waiting for a gateway to serve its Wireguard".to_owned())
            }
            (_, Some(gateway)) if !was_ready => {
                pending(format!("waiting for {} to enforce it", gateway.node))
            }
            _ => Summary::new(Phase::Ready, "Enforced", "the gateways enforce it"),
        };
        let status = status(draft, object, policy, summary, Some(review));
        let selected_peers = status.selected_peers;
        if is_busy && status == (PolicyStatus { selected_peers, ..object.status.clone() }) {
            draft.plan.again_after(COUNT_DELAY);
        } else if draft.plan.count() < limit {
            write(draft, object, &status);
        }
    }
}

/// The policies of a network that wgnode does not serve.
pub fn plan_orphans(draft: &mut Draft<'_>, network: &ObjectId) {
    let policies = &draft.cache.policies;
    for object in policies.of_network(network).filter(|_| policies.error.is_none()) {
        let (policy, name) = (Policy::of(object), Problem::quote(&network.name));
        let message =
            format!("spec.wireguardRef: wgnode serves no Wireguard {name} in this namespace");
        if policy.network == *network {
            let summary = Summary::new(Phase::Pending, "WaitingForWireguard", message);
            write(draft, object, &status(draft, object, &policy, summary, None));
        }
    }
}

fn status(
    draft: &Draft<'_>,
    object: &WireguardPolicy,
    policy: &Policy,
    summary: Summary,
    review: Option<Review>,
) -> PolicyStatus {
    let refusal = policy.refusal().or_else(|| review.as_ref()?.refusal.clone());
    let mut summary = refusal.map_or(summary, |cause| Summary::new(Phase::Error, INVALID, cause));
    let warnings = review.iter().flat_map(Review::warnings).take(MOST_WARNINGS);
    summary.message.extend(warnings.map(|warning| format!("; {warning}")));
    let (mut conditions, generation) =
        (object.status.conditions.clone(), object.metadata.generation);
    Conditions { list: &mut conditions, generation, now: draft.now.time }.summarise(&summary);
    let Review { selected, unmatched, .. } = review.unwrap_or_default();
    PolicyStatus {
        status: summary.phase.name().to_owned(),
        message: summary.message,
        observed_generation: generation,
        selected_peers: Some(selected as i32),
        unmatched_rules: unmatched,
        conditions,
        accepted: policy.record(object),
    }
}

fn write(draft: &mut Draft<'_>, object: &WireguardPolicy, status: &PolicyStatus) {
    if *status != object.status && object.metadata.deletion_timestamp.is_none() {
        let patch = merge_patch(&json!(object.status), &json!(status));
        let request =
            Request::patch_status(Kind::WireguardPolicy.named(object.id()), version(object), patch);
        let events = events::for_conditions(object, &object.status.conditions, &status.conditions);
        draft.plan.add(Write { events, ..request.into() });
    }
}
