//! What administrators see and do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::extract::{Query, State};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;
use wgnode_api::{ObjectId, WireguardPeer};

use super::caller::{Admin, PeerId};
use crate::history::Event;
use crate::inspect::Question;
use crate::inspect::model::Finding;
use crate::kube::people::marks::Origin;
use crate::kube::people::{Edit, Person, until_applied};
use crate::portal::refusal::{Answer, Refusal};
use crate::portal::search::Search;
use crate::portal::state::Portal;

const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_RECORDS: usize = 50;
const EVENTS: [Event; 7] = [
    Event::Granted,
    Event::Revoked,
    Event::KeyChanged,
    Event::Changed,
    Event::Connected,
    Event::Roamed,
    Event::Disconnected,
];

#[derive(Deserialize)]
pub struct Subject {
    device: Option<ObjectId>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Owner {
    owner: String,
}

pub async fn overview(State(portal): State<Arc<Portal>>, _: Admin) -> Answer {
    let sessions = portal.sessions().await;
    let cache = portal.cache.read();
    let mut counts = BTreeMap::<&ObjectId, (u32, u32)>::new();
    for device in cache.devices.values() {
        let (all, connected) = counts.entry(&device.network).or_default();
        *all += 1;
        *connected += u32::from(sessions.peers.get(&device.id).is_some_and(|one| one.is_connected));
    }
    let networks = cache.networks.iter().map(|(id, status)| {
        let (devices, connected) = counts.get(id).copied().unwrap_or_default();
        json!({
            "id": id,
            "status": status.status,
            "message": status.message,
            "gateway": status.gateway,
            "pools": status.accepted.iter().flat_map(|record| &record.pools).collect::<Vec<_>>(),
            "devices": devices,
            "connected": connected,
        })
    });
    let gateways = cache.leases.gateways.all().map(|gateway| {
        let answer = sessions.gateways.get(&gateway.node);
        let active = cache.networks.iter().filter(|(_, status)| status.gateway == gateway.node);
        json!({
            "node": gateway.node,
            "isAlive": gateway.is_alive(Instant::now()),
            "addresses": gateway.report.addresses,
            "activeFor": active.map(|(id, _)| id).collect::<Vec<_>>(),
            "release": answer.and_then(|answer| answer.as_ref().ok()),
            "error": answer.and_then(|answer| answer.as_ref().err()),
        })
    });
    let blocks: BTreeMap<_, _> =
        cache.blocks(&portal.config).map(|block| (&block.owner, &block.blocked_by)).collect();
    Ok(Json(json!({
        "isLive": sessions.is_known(),
        "networks": networks.collect::<Vec<_>>(),
        "gateways": gateways.collect::<Vec<_>>(),
        "blocks": blocks.iter().map(|(owner, by)| json!({"owner": owner, "by": by})).collect::<Vec<_>>(),
    })))
}

/// Counters, from which the page makes rates. Only those from the same `gateways` can be compared.
pub async fn traffic(
    State(portal): State<Arc<Portal>>,
    _: Admin,
    Query(subject): Query<Subject>,
) -> Answer {
    let sessions = portal.sessions().await;
    let of_device = |id| sessions.peers.get(&id).map(|activity| activity.bytes).unwrap_or_default();
    let answered =
        sessions.gateways.iter().filter(|(_, answer)| answer.is_ok()).map(|(node, _)| node);
    Ok(Json(json!({
        "readAt": sessions.read_at,
        "gateways": answered.collect::<Vec<_>>(),
        "bytes": subject.device.map_or(sessions.bytes, of_device),
    })))
}

pub async fn devices(
    State(portal): State<Arc<Portal>>,
    _: Admin,
    Query(search): Query<Search>,
) -> Answer {
    let (sessions, now) = (portal.sessions().await, Timestamp::now());
    let cache = portal.cache.read();
    Ok(Json(json!(
        search
            .run(cache.devices.values(), |device| device.view(sessions.peers.get(&device.id), now))
    )))
}

pub async fn device(State(portal): State<Arc<Portal>>, _: Admin, PeerId(id): PeerId) -> Answer {
    let device = portal.cache.read().devices.get(&id).cloned().ok_or_else(Refusal::no_device)?;
    let (contacts, gateways) = (portal.contacts(&device.network), &portal.gateways);
    let (sessions, reach, findings, (records, unanswered)) = tokio::join!(
        portal.sessions(),
        gateways.about::<Vec<String>>(&contacts, &device, |peer| Question::Reach { peer }),
        gateways.about::<Vec<Finding>>(&contacts, &device, |peer| Question::Doctor {
            peer: Some(peer)
        }),
        gateways.history(&contacts, &device, &EVENTS, MOST_RECORDS),
    );
    Ok(Json(json!({
        "device": device.view(sessions.peers.get(&id), Timestamp::now()),
        "message": device.message,
        "canChange": can_change(&portal, &id, device.origin),
        "reach": reach.ok(),
        "doctorError": findings.as_ref().err().map(|error| format!("{error:#}")),
        "findings": findings.unwrap_or_default(),
        "history": records,
        "unanswered": unanswered,
    })))
}

pub async fn revoke(
    State(portal): State<Arc<Portal>>,
    Admin(admin): Admin,
    PeerId(id): PeerId,
) -> Answer {
    let decide = |peer: &WireguardPeer| {
        Ok(ensure_changeable(&portal, peer).map(|()| Edit::revoke(peer, "revoked"))?)
    };
    let peer = portal
        .editor(&admin.session.email)
        .edit(&id, decide)
        .await?
        .ok_or_else(Refusal::no_device)?;
    admin.log("has revoked", &id);
    Ok(Json(
        json!({"revoked": [id], "left": [], "unconfirmed": unconfirmed(&portal, &[peer]).await}),
    ))
}

pub async fn remove(
    State(portal): State<Arc<Portal>>,
    Admin(admin): Admin,
    PeerId(id): PeerId,
) -> Answer {
    let is_revoked = |peer: &WireguardPeer| match ensure_changeable(&portal, peer) {
        Ok(()) if !peer.spec.disabled => Err(Refusal::conflict("Revoke the device first.").into()),
        result => Ok(result.map(|()| true)?),
    };
    if !portal.editor(&admin.session.email).remove(&id, is_revoked).await? {
        return Err(Refusal::no_device().into());
    }
    admin.log("has removed", &id);
    Ok(Json(json!({})))
}

/// `left` names the person's peers that still work, because the portal may not change them.
pub async fn revoke_person(
    State(portal): State<Arc<Portal>>,
    Admin(admin): Admin,
    Json(Owner { owner }): Json<Owner>,
) -> Answer {
    let (person, editor) = (person(&portal, &owner)?, portal.editor(&admin.session.email));
    if person.covers(&admin.session.email, Some(&admin.session.account)) {
        return Err(Refusal::conflict("You cannot revoke yourself.").into());
    }
    let mut peers = Vec::<WireguardPeer>::new();
    for namespace in portal.config.namespaces() {
        person.block(&editor, namespace).await?;
    }
    admin.log("has blocked", &owner);
    for namespace in portal.config.namespaces() {
        peers.extend(person.enrolled_peers(&portal.requests, namespace).await?);
    }
    let (revoked, errors) = person.revoke(&editor, &peers).await;
    errors.into_iter().try_for_each(Err)?;
    let unconfirmed = unconfirmed(&portal, &revoked).await;
    let cache = portal.cache.read();
    let left = cache.devices.values().filter(|device| {
        person.covers(&device.owner, device.account.as_ref())
            && !device.is_revoked()
            && !can_change(&portal, &device.id, device.origin)
    });
    Ok(Json(json!({
        "revoked": revoked.iter().map(WireguardPeer::id).collect::<Vec<_>>(),
        "left": left.map(|device| &device.id).collect::<Vec<_>>(),
        "unconfirmed": unconfirmed,
    })))
}

pub async fn unblock_person(
    State(portal): State<Arc<Portal>>,
    Admin(admin): Admin,
    Json(Owner { owner }): Json<Owner>,
) -> Answer {
    let (person, editor) = (person(&portal, &owner)?, portal.editor(&admin.session.email));
    for namespace in portal.config.namespaces() {
        person.unblock(&editor, namespace).await?;
    }
    admin.log("has lifted the block of", &owner);
    Ok(Json(json!({})))
}

fn person(portal: &Portal, owner: &str) -> Result<Person, Refusal> {
    let owner = Person::parse_owner(owner)
        .map_err(|_| Refusal::invalid("Give the person's email address."))?;
    let cache = portal.cache.read();
    let accounts = cache
        .devices_in(&portal.config)
        .filter_map(|device| Some((&*device.owner, device.account.clone()?)));
    Ok(Person::new(&owner, accounts))
}

fn can_change(portal: &Portal, id: &ObjectId, origin: Origin) -> bool {
    origin != Origin::Manifest && portal.config.namespaces().contains(id.namespace.as_str())
}

fn ensure_changeable(portal: &Portal, peer: &WireguardPeer) -> Result<(), Refusal> {
    let refusal =
        || Refusal::forbidden("The portal does not manage this device. Change its manifest.");
    can_change(portal, &peer.id(), Origin::of(&peer.metadata)).then_some(()).ok_or_else(refusal)
}

/// Why a revocation is not known to be in force, if it is not.
async fn unconfirmed(portal: &Portal, peers: &[WireguardPeer]) -> Option<String> {
    let applied =
        until_applied(&portal.requests, &portal.install, peers, CONFIRMATION_TIMEOUT).await;
    applied.err().map(|error| format!("{error:#}"))
}
