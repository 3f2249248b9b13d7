//! What people do with their own devices.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use wgnode_api::{ObjectId, WireguardPeer};
use wgnode_core::config::without_private_key;
use wgnode_core::keys::PublicKey;

use super::caller::{Caller, PeerId, blocked};
use crate::history::Event;
use crate::inspect::Question;
use crate::kube::client::status_code;
use crate::kube::config_checksums::of_config;
use crate::kube::people::{Edit, until_configured};
use crate::portal::device::Device;
use crate::portal::enrolment::{self, not_entitled};
use crate::portal::refusal::{Answer, Refusal};
use crate::portal::state::Portal;

/// Shorter than the time after which proxies commonly give up.
const ENROLMENT_TIMEOUT: Duration = Duration::from_secs(12);
const DETAILS_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewDevice {
    network: ObjectId,
    name: String,
    public_key: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewName {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewKey {
    public_key: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Delivery {
    checksum: String,
}

pub async fn list(State(portal): State<Arc<Portal>>, caller: Caller) -> Answer {
    let (sessions, now) = (portal.sessions().await, Timestamp::now());
    let cache = portal.cache.read();
    let mut own: Vec<&Device> = cache.devices_of(&portal.config, &caller.session.account).collect();
    own.sort_by_key(|device| device.created_at);
    let networks = caller.entitled.networks.iter();
    let networks = networks.map(|(id, allowed)| json!({"id": id, "devices": allowed.devices, "ttlSeconds": allowed.ttl.as_secs()}));
    Ok(Json(json!({
        "email": caller.session.email,
        "isAdmin": caller.entitled.is_admin,
        "isBlocked": caller.is_blocked,
        "isLive": sessions.is_known(),
        "networks": networks.collect::<Vec<_>>(),
        "devices": own.iter().map(|device| device.view(sessions.peers.get(&device.id), now)).collect::<Vec<_>>(),
    })))
}

pub async fn add(
    State(portal): State<Arc<Portal>>,
    caller: Caller,
    Json(new): Json<NewDevice>,
) -> Answer {
    let Caller { session, entitled, .. } = &caller;
    let limit = entitled.networks.get(&new.network).ok_or_else(not_entitled)?.devices;
    let (key, editor) = (unused_key(&portal, &new.public_key)?, portal.editor(&session.email));
    let slots = {
        let cache = portal.cache.read();
        enrolment::slots(
            &session.account,
            &new.network,
            limit,
            cache.devices_of(&portal.config, &session.account),
        )
    };
    for id in slots {
        let created =
            editor.add(&id, enrolment::add(session, entitled, &new.network, &new.name, key)?).await;
        if created.as_ref().is_err_and(|error| status_code(error) == Some(409)) {
            continue;
        }
        let enrol = async {
            created?;
            if portal.is_blocked(session).await? {
                return Err(blocked().into());
            }
            until_configured(&portal.requests, &id, ENROLMENT_TIMEOUT).await.map_err(|error| {
                tracing::warn!("an enrolment has failed: {error:#}");
                Refusal::unavailable(
                    "No gateway has taken the device, so it was not added. Try again later.",
                )
                .into()
            })
        };
        return match enrol.await {
            Ok(config) => {
                caller.log("has added", &id);
                Ok(delivery(&id, &config))
            }
            Err(error) => Err(editor.undo_add(&id, &key.to_string(), error).await.into()),
        };
    }
    Err(Refusal::conflict("You have as many devices as this network allows. Remove one first.")
        .into())
}

/// What the device may reach and when it last had a session, each null if no gateway says.
pub async fn details(
    State(portal): State<Arc<Portal>>,
    caller: Caller,
    PeerId(id): PeerId,
) -> Answer {
    let own = portal
        .cache
        .read()
        .devices_of(&portal.config, &caller.session.account)
        .find(|one| one.id == id)
        .cloned();
    let device = own.ok_or_else(Refusal::no_device)?;
    let key = (id, device.version);
    if let Some((_, details)) =
        portal.details.get(&key).filter(|(at, _)| at.elapsed() < DETAILS_LIFETIME)
    {
        return Ok(Json(details));
    }
    let (contacts, gateways) = (portal.contacts(&device.network), &portal.gateways);
    let reach =
        gateways.about::<Vec<String>>(&contacts, &device, |peer| Question::Reach { peer }).await;
    let mut last_seen =
        portal.sessions().await.peers.get(&device.id).and_then(|one| one.last_handshake);
    // WireGuard forgets the handshake of a peer that has expired, or whose gateway has restarted.
    if last_seen.is_none() {
        let events = [Event::Connected, Event::Roamed, Event::Disconnected];
        last_seen = gateways
            .history(&contacts, &device, &events, 1)
            .await
            .0
            .pop()
            .map(|record| record.time);
    }
    let details = json!({"reach": reach.ok(), "lastSeen": last_seen});
    portal.details.insert(key, (Instant::now(), details.clone()));
    Ok(Json(details))
}

pub async fn config(
    State(portal): State<Arc<Portal>>,
    caller: Caller,
    PeerId(id): PeerId,
) -> Answer {
    Ok(delivery(&id, &present_config(&portal, &caller, &id).await?))
}

pub async fn rename(
    State(portal): State<Arc<Portal>>,
    caller: Caller,
    PeerId(id): PeerId,
    Json(new): Json<NewName>,
) -> Answer {
    change(&portal, &caller, &id, || enrolment::rename(&new.name)).await?;
    caller.log("has renamed", &id);
    Ok(Json(json!({})))
}

/// The config is made first, so that the old key ends only if the owner gets a new one.
pub async fn replace(
    State(portal): State<Arc<Portal>>,
    caller: Caller,
    PeerId(id): PeerId,
    Json(new): Json<NewKey>,
) -> Answer {
    let config = present_config(&portal, &caller, &id).await?;
    let key = unused_key(&portal, &new.public_key)?;
    let replace = || Ok(Edit::replace_key(json!({"publicKey": key.to_string()}), &config));
    change(&portal, &caller, &id, replace).await?;
    caller.log("has replaced the key of", &id);
    Ok(delivery(&id, &config))
}

pub async fn delivered(
    State(portal): State<Arc<Portal>>,
    caller: Caller,
    PeerId(id): PeerId,
    Json(had): Json<Delivery>,
) -> Answer {
    if had.checksum != of_config(&present_config(&portal, &caller, &id).await?) {
        return Err(Refusal::conflict(
            "The config has changed again. Close this, and open it once more.",
        )
        .into());
    }
    change(&portal, &caller, &id, || Ok(enrolment::confirm_delivery(&had.checksum))).await?;
    Ok(Json(json!({})))
}

pub async fn remove(
    State(portal): State<Arc<Portal>>,
    caller: Caller,
    PeerId(id): PeerId,
) -> Answer {
    let is_own = |peer: &WireguardPeer| Ok(own(&portal, &caller, peer).map(|_| true)?);
    if !portal.editor(&caller.session.email).remove(&id, is_own).await? {
        return Err(Refusal::no_device().into());
    }
    caller.log("has removed", &id);
    Ok(Json(json!({})))
}

fn own(portal: &Portal, caller: &Caller, peer: &WireguardPeer) -> Result<Device, Refusal> {
    match portal.config.namespaces().contains(peer.id().namespace.as_str()) {
        true => enrolment::own(peer, &caller.session),
        false => Err(Refusal::no_device()),
    }
}

async fn change(
    portal: &Portal,
    caller: &Caller,
    id: &ObjectId,
    edit: impl Fn() -> Result<Edit, Refusal>,
) -> Result<()> {
    let decide = |peer: &WireguardPeer| Ok(Some(own(portal, caller, peer).and_then(|_| edit())?));
    portal.editor(&caller.session.email).edit(id, decide).await?.ok_or_else(Refusal::no_device)?;
    Ok(())
}

async fn present_config(portal: &Portal, caller: &Caller, id: &ObjectId) -> Result<String> {
    let peer = portal.requests.get::<WireguardPeer>(id).await?.ok_or_else(Refusal::no_device)?;
    let network = own(portal, caller, &peer)?.network;
    caller.entitled.networks.get(&network).ok_or_else(not_entitled)?;
    // A preshared key is in a Secret, which the portal cannot read.
    let is_complete = peer.status.accepted.as_ref().is_some_and(|record| !record.preshared);
    let record =
        portal.cache.read().networks.get(&network).and_then(|status| status.accepted.clone());
    let config =
        record.filter(|_| is_complete).and_then(|record| without_private_key(&record, &peer, None));
    Ok(config
        .with_context(|| format!("WireguardPeer {id} is not accepted, or has a preshared key"))?
        .0)
}

/// The page puts the private key into the config.
fn delivery(id: &ObjectId, config: &str) -> Json<Value> {
    Json(json!({"id": id, "config": config, "checksum": of_config(config)}))
}

/// The controller would refuse a key that is in use too, but only after a replacement had ended the old.
fn unused_key(portal: &Portal, text: &str) -> Result<PublicKey, Refusal> {
    let key: PublicKey =
        text.parse().map_err(|_| Refusal::invalid("That is not a WireGuard public key."))?;
    let text = key.to_string();
    let cache = portal.cache.read();
    let is_used = cache.devices.values().any(|device| device.public_key == text)
        || cache
            .networks
            .values()
            .any(|status| status.accepted.as_ref().is_some_and(|record| record.public_key == text));
    if is_used { Err(Refusal::conflict("That key is in use already.")) } else { Ok(key) }
}
