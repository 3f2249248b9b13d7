//! What a peer's status and spec should say.

use jiff::Timestamp;
use serde_json::{Value, json};
use wgnode_api::{CONFIG_OUTDATED, PeerRecord, PeerStatus, WireguardPeer};
use wgnode_core::pool::Family;
use wgnode_core::resolve::{Config, PeerOutcome, Verdict};

use crate::kube::client::version;
use crate::kube::conditions::{Conditions, DEGRADED, Phase, READY, Standing, holds};
use crate::kube::report::ServedNetwork;

/// The two reasons of a peer that its gateway has confirmed.
const PROGRAMMED: &str = "Programmed";
const NO_ADDRESS: &str = "WaitingForAddress";

/// What is known of the network that a peer is in.
#[derive(Clone, Copy, Default)]
pub struct Served<'a> {
    /// Whether clients are sent to some gateway, even one that is silent just now.
    pub has_gateway: bool,
    /// That gateway's node and report, and the newest peer that it has applied, if it has applied
    /// the network's present settings and keys.
    pub confirmed: Option<(&'a str, &'a ServedNetwork, u64)>,
    pub has_endpoint: bool,
}

pub struct Judgement {
    pub status: PeerStatus,
    /// The gateway's next report may change it.
    pub is_waiting: bool,
    pub expires_at: Option<Timestamp>,
}

pub fn judge(
    peer: &WireguardPeer,
    resolved: &PeerOutcome,
    config_secret: Option<&String>,
    served: Served<'_>,
) -> Judgement {
    let PeerOutcome { outcome, .. } = resolved;
    let mut status = peer.status.clone();
    let expires_at = peer.spec.expires_at.trim().parse::<Timestamp>().ok();
    let standing = standing(peer, resolved, served, expires_at);
    let is_waiting = standing.is_none();
    let same_record = outcome.record == status.accepted;
    let generation = peer.metadata.generation;
    let mut conditions = Conditions { list: &mut status.conditions, generation };

    // A ready peer whose spec changed stays as it is until the gateway has the change. Its
    // observedGeneration shows that, and it saves a write.
    if !(is_waiting
        && same_record
        && served.has_gateway
        && peer.status.status == Phase::Ready.name())
    {
        let waiting = Standing::new(
            Phase::Pending,
            "WaitingForGateway",
            "waiting for a gateway to program it",
        );
        let mut standing = standing.unwrap_or(waiting);
        outcome.warnings.iter().for_each(|warning| standing.message += &format!("; {warning}"));
        conditions.summarise(&standing);
        conditions.confirm(CONFIG_OUTDATED);
        status.status = standing.phase.name().to_owned();
        status.message = outcome.degraded.as_ref().map_or(standing.message, ToString::to_string);
        status.observed_generation = generation;
    }
    let degraded = outcome.degraded.as_ref().map(ToString::to_string);
    conditions.flag(DEGRADED, degraded.as_deref().map(|message| ("KeyUnavailable", message)));

    let keys = |record: &Option<PeerRecord>| record.as_ref().map(|record| record.keys.clone());
    let connected = served.confirmed.and_then(|(_, network, _)| network.connected.get(peer.name()));
    if status.accepted.is_some() && keys(&status.accepted) != keys(&outcome.record) {
        let message = "a key has changed: the client needs the new config";
        conditions.set(CONFIG_OUTDATED, true, "KeyRotated", message);
    } else if holds(conditions.list, CONFIG_OUTDATED) && connected.cloned() == keys(&outcome.record)
    {
        conditions.set(
            CONFIG_OUTDATED,
            false,
            "Connected",
            "the client has connected with the new keys",
        );
    }

    status.accepted.clone_from(&outcome.record);
    status.config_secret = config_secret.filter(|_| resolved.config != Config::None).cloned();
    Judgement { status, is_waiting, expires_at: expires_at.filter(|end| *end > Timestamp::now()) }
}

/// `None` while only the gateway's word is missing.
fn standing(
    peer: &WireguardPeer,
    resolved: &PeerOutcome,
    served: Served<'_>,
    expires_at: Option<Timestamp>,
) -> Option<Standing> {
    let standing = |phase, reason, message: String| Some(Standing::new(phase, reason, message));
    match &resolved.outcome.verdict {
        Verdict::Refused(problem) => return standing(Phase::Error, "Invalid", problem.to_string()),
        Verdict::Waiting(problem) if problem.field.starts_with("spec.") => {
            return standing(Phase::Pending, "WaitingForWireguard", problem.to_string());
        }
        Verdict::Waiting(problem) => {
            return standing(Phase::Pending, "WaitingForSecret", problem.to_string());
        }
        Verdict::NeedsKey(_) => {
            return standing(Phase::Pending, "WaitingForKey", "its key is being made".to_owned());
        }
        Verdict::Accepted => {}
    }
    if peer.spec.disabled {
        return standing(
            Phase::Disabled,
            "Disabled",
            "disabled; it keeps its key and its address".to_owned(),
        );
    }
    if let Some(end) = expires_at.filter(|end| *end <= Timestamp::now()) {
        return standing(
            Phase::Expired,
            "Expired",
            format!("expired at {end}; it keeps its key and its address"),
        );
    }
    let is_stored =
        resolved.outcome.record == peer.status.accepted && write_back(peer, resolved).is_none();
    let was_confirmed = peer.status.observed_generation == peer.metadata.generation
        && (peer.status.conditions.iter())
            .any(|c| c.type_ == READY && [PROGRAMMED, NO_ADDRESS].contains(&c.reason.as_str()));
    let is_applied = match served.confirmed {
        Some((node, network, _)) if let Some(cause) = network.refused.get(peer.name()) => {
            return standing(Phase::Error, "GatewayError", format!("on {node}: {cause}"));
        }
        Some((_, network, newest)) => newest >= version(peer) && !network.refused_more,
        None => false,
    };
    // Its own status and other people's labels move its version, and are no reason to wait again.
    if !(is_stored && (is_applied || was_confirmed && served.has_gateway)) {
        return None;
    }
    if !served.has_endpoint && resolved.config != Config::None {
        let message = "the gateway has it, but its Wireguard has no address for the config yet";
        return standing(Phase::Pending, NO_ADDRESS, message.to_owned());
    }
    standing(Phase::Ready, PROGRAMMED, "the gateway has this peer".to_owned())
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
