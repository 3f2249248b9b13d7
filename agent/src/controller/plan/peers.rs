//! Plans the writes to peers: the record and the status, and what goes back into the spec.

use std::time::Duration;

use serde_json::{Value, json};
use wgnode_api::{NetworkRecord, PeerStatus, WireguardPeer};
use wgnode_core::keys::SecretKey;
use wgnode_core::resolve::{Verdict, peer_secret_name};

use super::configs::Placement;
use super::draft::Draft;
use super::keys::UncopiedKeys;
use super::member::{Member, PEERS_IN_A_PLAN};
use super::peer_status::{Facts, Gateway, address_field, judge, write_back};
use crate::controller::events;
use crate::controller::request::{Kind, Request, Target};
use crate::controller::write::Write;
use crate::kube::client::{merge_patch, version};
use crate::kube::{names, provisional};

/// A far expiry is checked again after this long, since the wall clock may be set meanwhile.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// How long a peer with a provisional record may have no status, while a gateway that seems well
/// reports no progress. After that its status says what it waits for, at the cost of one more write.
const LONGEST_PROVISIONAL: Duration = Duration::from_secs(10);

/// What the rest of the plan has decided about the peers' network.
#[derive(Default)]
pub struct Network<'a> {
    /// The write of the network's status, if that changes its record.
    pub new_record: Option<Target>,
    pub has_gateway: bool,
    pub confirmed: Vec<Gateway<'a>>,
    /// As the gateways have it.
    pub server_key: Option<&'a SecretKey>,
    pub record: Option<&'a NetworkRecord>,
    pub keys: UncopiedKeys,
    pub configs: Placement,
}

impl Network<'_> {
    /// Whether the gateways can be expected to program a peer from its provisional record, and soon.
    fn takes_provisional_records(&self) -> bool {
        !self.confirmed.is_empty()
            && self.confirmed.iter().all(|gateway| gateway.reads_provisional_records)
    }
}

enum Change {
    Status(Box<PeerStatus>),
    Spec(Value),
}

pub fn plan(draft: &mut Draft<'_>, members: &[Member<'_>], network: &Network<'_>) {
    let mut changes = Vec::new();
    // An older CRD drops the checksums, and each peer's write of them would be repeated for ever. So
    // until some peer shows that they are stored, only one is written to for their sake alone.
    let stores_checksums =
        members.iter().any(|member| !member.peer.status.config_checksums.is_empty());
    let mut has_tried_checksums = false;
    for member @ Member { peer, resolved, is_provisional, .. } in
        members.iter().filter(|m| m.has_secrets)
    {
        let lacks_config = network.configs.is_unwritable(peer.name());
        let facts = Facts {
            has_gateway: network.has_gateway,
            confirmed: match !is_provisional || network.takes_provisional_records() {
                true => &network.confirmed,
                false => &[],
            },
            network: network.record,
            lacks_config,
            config_secret: match lacks_config {
                true => peer.status.config_secret.as_ref(),
                false => network.configs.secret_of(peer.name()),
            },
            now: draft.now.time,
        };
        let mut judgement = judge(peer, resolved, facts);
        if !stores_checksums
            && !is_provisional
            && !judgement.status.config_checksums.is_empty()
            && std::mem::replace(&mut has_tried_checksums, true)
        {
            judgement.status.config_checksums.clear();
        }
        draft.needs.awaits_report |= judgement.is_waiting;
        if let Some(end) = judgement.expires_at {
            let wait = Duration::try_from(draft.now.time.duration_until(end)).unwrap_or_default();
            draft.plan.again_after(wait.min(LONGEST_WAIT));
        }
        let is_unconfirmed =
            judgement.is_waiting && resolved.outcome.record == peer.status.accepted;
        if *is_provisional && is_unconfirmed && defers_status(draft, peer, network) {
            continue;
        }
        let change = first_change(draft, member, network);
        let change = change.or_else(|| next_change(member, judgement.status));
        changes.extend(change.map(|change| (member, change)));
    }
    // A rotation or a new peer waits neither behind retries, nor behind thousands of peers that are
    // merely becoming ready.
    changes.sort_by_cached_key(|(Member { peer, is_provisional, .. }, change)| {
        let is_retry = draft.plan.has_failed(&Kind::WireguardPeer.named(peer.id()));
        let has_record = |new: &PeerStatus| !is_provisional && new.accepted == peer.status.accepted;
        (is_retry, matches!(change, Change::Status(new) if has_record(new)))
    });
    // Writes that must wait do not count, so that failing peers cannot crowd out the others.
    let limit = draft.plan.count() + PEERS_IN_A_PLAN;
    for (member, change) in changes {
        if draft.plan.count() >= limit {
            break;
        }
        let after = dependencies(member, network);
        draft.plan.add(Write { after, ..write(member, change) });
    }
}

/// Whether the peer's first status should still wait, so that it can say `Ready`.
fn defers_status(draft: &mut Draft<'_>, peer: &WireguardPeer, network: &Network<'_>) -> bool {
    let waiting = draft.cache.provisional_since.get(&peer.network());
    // A gateway that is working through a backlog will get to this peer, and more writes would slow it.
    let applied = network.confirmed.iter().map(|gateway| gateway.peers_version).min().unwrap_or(0);
    let known = waiting.and_then(|all| all.get(peer.name())).filter(|(_, then)| *then == applied);
    let since = known.map_or(draft.now.instant, |(since, _)| *since);
    draft.needs.provisional_since.insert(peer.name().to_owned(), (since, applied));
    let end = since + LONGEST_PROVISIONAL;
    let defers = network.takes_provisional_records() && draft.now.instant < end;
    if defers {
        draft.plan.again_at(end);
    }
    defers
}

/// The write that fills in a new peer's spec and carries its provisional record. If that does not go
/// through at once, the record goes into the status, which needs no right to change the spec.
fn first_change(draft: &Draft<'_>, member: &Member<'_>, network: &Network<'_>) -> Option<Change> {
    let Member { peer, resolved, .. } = member;
    let server_key = network.server_key.filter(|_| network.takes_provisional_records())?;
    let annotation = provisional::issue(peer, resolved.outcome.record.as_ref()?, server_key)?;
    let mut patch = write_back(peer, resolved)?;
    patch["metadata"]["annotations"][provisional::ANNOTATION] = json!(annotation);
    let is_first = !draft.plan.was_in_vain(&Kind::WireguardPeer.named(peer.id()));
    is_first.then_some(Change::Spec(patch))
}

/// A peer gets one write in each plan, in an order that a crash between any two cannot spoil.
fn next_change(member: &Member<'_>, status: PeerStatus) -> Option<Change> {
    let Member { peer, resolved, .. } = member;
    if let Some(family) = resolved.doubly_assigned {
        return Some(Change::Spec(json!({"spec": {address_field(family): null}})));
    }
    if matches!(resolved.outcome.verdict, Verdict::NeedsKey(_)) {
        return None;
    }
    // A `spec.publicKey` that differs from the record's counts as the user's own. So when a Secret's
    // key has changed, the old key leaves the spec before the record changes.
    if let Some(new) = &status.accepted
        && resolved.outcome.verdict == Verdict::Accepted
        && new.key_from_secret
        && !["", &new.public_key].contains(&peer.spec.public_key.trim())
    {
        return Some(Change::Spec(json!({"spec": {"publicKey": null}})));
    }
    match write_back(peer, resolved) {
        Some(patch) if status.accepted == peer.status.accepted => Some(Change::Spec(patch)),
        _ => (status != peer.status).then(|| Change::Status(status.into())),
    }
}

/// A write that takes a peer off the gateways depends on nothing.
fn dependencies(Member { peer, resolved, .. }: &Member<'_>, network: &Network<'_>) -> Vec<Target> {
    if resolved.outcome.verdict != Verdict::Accepted {
        return Vec::new();
    }
    let name = peer.name();
    // A peer's Secret is adopted only while the peer has no record.
    let adoption = Kind::Secret.named(peer.id().sibling(peer_secret_name(name)));
    let dependencies = [
        Some(adoption).filter(|_| peer.status.accepted.is_none()),
        network.keys.of_peer(name),
        network.configs.write_of(name),
        network.configs.write_of(&names::tunnel_config(name)),
        network.new_record.clone(),
    ];
    dependencies.into_iter().flatten().collect()
}

fn write(&Member { peer, is_provisional, .. }: &Member<'_>, change: Change) -> Write {
    let target = Kind::WireguardPeer.named(peer.id());
    match change {
        Change::Spec(patch) => Request::patch(target, version(peer), patch).into(),
        Change::Status(status) => {
            let stored = if is_provisional { &PeerStatus::default() } else { &peer.status };
            let patch = merge_patch(&json!(stored), &json!(status));
            let events = events::for_conditions(peer, &peer.status.conditions, &status.conditions);
            Write { events, ..Request::patch_status(target, version(peer), patch).into() }
        }
    }
}
