//! What a peer's status and spec should say.

use std::borrow::Cow;

use jiff::Timestamp;
use serde_json::{Value, json};
use wgnode_api::{
    CONFIG_CHANGED, CONFIG_OUTDATED, NetworkRecord, PeerRecord, PeerStatus, WireguardPeer,
};
use wgnode_core::config::without_private_key;
use wgnode_core::pool::Family;
use wgnode_core::resolve::{Config, PeerOutcome, Verdict};

use super::config_change;
use crate::kube::client::version;
use crate::kube::conditions::{Conditions, DEGRADED, INVALID, Phase, READY, Summary, holds};
use crate::kube::report::ServedNetwork;

/// The two reasons of `Ready` that show that the gateway has confirmed the peer.
const PROGRAMMED: &str = "Programmed";
const NO_ADDRESS: &str = "WaitingForAddress";
const WAITING_FOR_GATEWAY: &str = "WaitingForGateway";

/// A gateway that has applied the network's present settings and keys.
#[derive(Clone, Copy)]
pub struct Gateway<'a> {
    pub node: &'a str,
    pub served: &'a ServedNetwork,
    /// It has applied every peer whose `resourceVersion` is no greater.
    pub peers_version: u64,
    pub reads_provisional_records: bool,
}

/// What a peer's status depends on, besides the peer and its outcome.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    /// Whether clients are sent to some gateway, even one that is silent just now.
    pub has_gateway: bool,
    /// The gateways that clients are sent to, or none until all of them have applied the network.
    pub confirmed: &'a [Gateway<'a>],
    pub network: Option<&'a NetworkRecord>,
    /// Whether the write of the peer's config keeps failing.
    pub lacks_config: bool,
    pub config_secret: Option<&'a String>,
    pub now: Timestamp,
}

pub struct Judgement {
    pub status: PeerStatus,
    /// Whether the gateway's next report may change the status.
    pub is_waiting: bool,
    /// When the status will change to `expired`.
    pub expires_at: Option<Timestamp>,
}

pub fn judge(peer: &WireguardPeer, resolved: &PeerOutcome, facts: Facts<'_>) -> Judgement {
    let PeerOutcome { outcome, .. } = resolved;
    let mut status = peer.status.clone();
    let expires_at = peer.spec.expires_at.trim().parse::<Timestamp>().ok();
    let summary = summary(peer, resolved, facts, expires_at);
    let is_waiting = summary.is_none();
    let same_record = outcome.record == status.accepted;
    let generation = peer.metadata.generation;
    let mut conditions = Conditions { list: &mut status.conditions, generation, now: facts.now };

    // A ready or waiting peer whose spec has changed keeps its status until the gateway has the
    // change. That saves a write, and the old observedGeneration shows that the change is pending.
    if !(is_waiting
        && same_record
        && facts.has_gateway
        && has_reason(peer, &[PROGRAMMED, WAITING_FOR_GATEWAY]))
    {
        let message = "waiting for a gateway to program it";
        let waiting = Summary::new(Phase::Pending, WAITING_FOR_GATEWAY, message);
        let mut summary = summary.unwrap_or(waiting);
        outcome.warnings.iter().for_each(|warning| summary.message += &format!("; {warning}"));
        conditions.summarise(&summary);
        [CONFIG_OUTDATED, CONFIG_CHANGED].iter().for_each(|kind| conditions.confirm(kind));
        status.status = summary.phase.name().to_owned();
        status.message = outcome.degraded.as_ref().map_or(summary.message, ToString::to_string);
        status.observed_generation = generation;
    }
    let degraded = outcome.degraded.as_ref().map(ToString::to_string);
    conditions.flag(DEGRADED, degraded.as_deref().map(|message| ("KeyUnavailable", message)));

    let keys = |record: &Option<PeerRecord>| record.as_ref().map(|record| record.keys.clone());
    let has_connected = |gateway: &Gateway<'_>| {
        gateway.served.connected.get(peer.name()).cloned() == keys(&outcome.record)
    };
    if status.accepted.is_some() && keys(&status.accepted) != keys(&outcome.record) {
        let message = "a key has changed: the client needs the new config";
        conditions.set(CONFIG_OUTDATED, true, "KeyRotated", message);
    } else if holds(conditions.list, CONFIG_OUTDATED) && facts.confirmed.iter().any(has_connected) {
        conditions.set(
            CONFIG_OUTDATED,
            false,
            "Connected",
            "the client has connected with the new keys",
        );
    }

    let config = match &resolved.config {
        _ if outcome.verdict != Verdict::Accepted || facts.lacks_config => None,
        Config::Text(text) => Some(Cow::Borrowed(text)),
        Config::None if same_record => facts
            .network
            .and_then(|network| Some(Cow::Owned(without_private_key(network, peer, None)?.0))),
        _ => None,
    };
    // A waiting peer gets the condition with the write that makes it ready.
    if let Some(config) = config.filter(|_| !is_waiting || !same_record || !facts.has_gateway) {
        status.config_checksums = config_change::judge(peer, &config, &mut conditions);
    }

    status.accepted.clone_from(&outcome.record);
    status.config_secret = facts.config_secret.filter(|_| resolved.config != Config::None).cloned();
    Judgement { status, is_waiting, expires_at: expires_at.filter(|end| *end > facts.now) }
}

/// `None` while the peer waits only for its gateway's report.
fn summary(
    peer: &WireguardPeer,
    resolved: &PeerOutcome,
    facts: Facts<'_>,
    expires_at: Option<Timestamp>,
) -> Option<Summary> {
    let summary = |phase, reason, message: String| Some(Summary::new(phase, reason, message));
    match &resolved.outcome.verdict {
        Verdict::Refused(problem) => return summary(Phase::Error, INVALID, problem.to_string()),
        Verdict::Waiting(problem) if problem.field.starts_with("spec.") => {
            return summary(Phase::Pending, "WaitingForWireguard", problem.to_string());
        }
        Verdict::Waiting(problem) => {
            return summary(Phase::Pending, "WaitingForSecret", problem.to_string());
        }
        Verdict::NeedsKey(_) => {
            return summary(Phase::Pending, "WaitingForKey", "its key is being made".to_owned());
        }
        Verdict::Accepted => {}
    }
    if peer.spec.disabled {
        return summary(
            Phase::Disabled,
            "Disabled",
            "disabled; it keeps its key and its address".to_owned(),
        );
    }
    if let Some(end) = expires_at.filter(|end| *end <= facts.now) {
        return summary(
            Phase::Expired,
            "Expired",
            format!("expired at {end}; it keeps its key and its address"),
        );
    }
    let is_stored =
        resolved.outcome.record == peer.status.accepted && write_back(peer, resolved).is_none();
    let was_confirmed = peer.status.observed_generation == peer.metadata.generation
        && has_reason(peer, &[PROGRAMMED, NO_ADDRESS]);
    let mut is_applied = !facts.confirmed.is_empty();
    for Gateway { node, served, peers_version, .. } in facts.confirmed {
        if let Some(cause) = served.refused.get(peer.name()) {
            return summary(Phase::Error, "GatewayError", format!("on {node}: {cause}"));
        }
        is_applied &= *peers_version >= version(peer) && !served.refused_more;
    }
    // A write to its status or its labels raises a peer's version too. That is no reason for a
    // confirmed peer to wait for the gateway again.
    if !(is_stored && (is_applied || was_confirmed && facts.has_gateway)) {
        return None;
    }
    let has_endpoint = facts.network.is_some_and(|record| !record.endpoint_host.is_empty());
    if !has_endpoint && resolved.config != Config::None {
        let message = "the gateway has it, but its Wireguard has no address for the config yet";
        return summary(Phase::Pending, NO_ADDRESS, message.to_owned());
    }
    if facts.lacks_config {
        let message = "the gateway has it, but its config cannot be stored; see its Wireguard";
        return summary(Phase::Pending, NO_ADDRESS, message.to_owned());
    }
    summary(Phase::Ready, PROGRAMMED, "the gateway has this peer".to_owned())
}

fn has_reason(peer: &WireguardPeer, reasons: &[&str]) -> bool {
    (peer.status.conditions.iter()).any(|c| c.type_ == READY && reasons.contains(&&*c.reason))
}

/// The patch that fills in what the spec leaves empty, as wireguard-operator's users expect.
pub fn write_back(peer: &WireguardPeer, resolved: &PeerOutcome) -> Option<Value> {
    let record = resolved
        .outcome
        .record
        .as_ref()
        .filter(|_| resolved.outcome.verdict == Verdict::Accepted)?;
    let mut spec = serde_json::Map::new();
    for address in &record.addresses {
        let family = if address.contains(':') { Family::V6 } else { Family::V4 };
        let written = if family == Family::V6 { &peer.spec.address_v6 } else { &peer.spec.address };
        if written.trim().is_empty() {
            spec.insert(address_field(family).to_owned(), json!(address));
        }
    }
    if record.key_from_secret && peer.spec.public_key.trim() != record.public_key {
        spec.insert("publicKey".to_owned(), json!(record.public_key));
    }
    if let Some(place) = resolved
        .key_ref
        .as_ref()
        .filter(|_| peer.spec.private_key_ref.secret_key_ref.name.is_empty())
    {
        spec.insert(
            "privateKeyRef".to_owned(),
            json!({"secretKeyRef": {"name": place.secret, "key": place.entry}}),
        );
    }
    (!spec.is_empty()).then(|| json!({"spec": spec}))
}

pub fn address_field(family: Family) -> &'static str {
    family.address_field().trim_start_matches("spec.")
}
