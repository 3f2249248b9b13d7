//! Decides what a person's request or sign-in does to their peers.

use jiff::Timestamp;
use serde_json::{Map, Value, json};
use wgnode_api::{Account, CONFIG_DELIVERED, ObjectId, WireguardPeer};
use wgnode_core::keys::{PublicKey, digest};

use super::config::Entitlement;
use super::cookies::Session;
use super::device::{DEVICE_NAME, Device};
use super::refusal::Refusal;
use crate::kube::people::Edit;
use crate::kube::people::marks::{ENROLLED_BY, ISSUER, SUBJECT, annotation, expiry};

/// The annotation with the keys of the labels that came from groups. Any other is an administrator's.
const GROUP_LABELS: &str = "vpn.wireguard-operator.io/group-labels";
const LONGEST_NAME: usize = 40;

/// The names under which a person's next device may be made, in the order to try.
///
/// A person has only as many names as devices are allowed, and the API server gives each to one request.
/// So parallel requests cannot pass the limit, on any number of replicas.
pub fn slots<'a>(
    account: &Account,
    network: &ObjectId,
    limit: u32,
    devices: impl Iterator<Item = &'a Device>,
) -> Vec<ObjectId> {
    let hash = digest(json!([account, network]).to_string().as_bytes());
    let mut slots: Vec<_> =
        (1..=limit).map(|number| network.sibling(format!("p-{hash}-{number}"))).collect();
    let taken: Vec<&ObjectId> =
        devices.filter(|device| device.network == *network).map(|device| &device.id).collect();
    // The taken ones come last, since the cache may not show a removal yet.
    let beyond_the_limit = taken.iter().filter(|id| !slots.contains(id)).count();
    slots.sort_by_key(|id| !taken.contains(&id));
    slots.truncate(slots.len().saturating_sub(beyond_the_limit));
    slots.sort_by_key(|id| taken.contains(&id));
    slots
}

pub fn add(
    session: &Session,
    entitled: &Entitlement,
    network: &ObjectId,
    name: &str,
    key: PublicKey,
) -> Result<Edit, Refusal> {
    let allowance = entitled.networks.get(network).ok_or_else(not_entitled)?;
    let (name, Account { issuer, subject }) = (device_name(name)?, &session.account);
    let mut labels = json!(entitled.labels);
    labels[ENROLLED_BY] = json!("portal");
    let annotations =
        json!({ISSUER: issuer, SUBJECT: subject, DEVICE_NAME: name, GROUP_LABELS: keys(entitled)});
    let spec = json!({
        "wireguardRef": network.name,
        "owner": session.email,
        "publicKey": key.to_string(),
        "expiresAt": expiry(session.signed_in_at, allowance.ttl),
    });
    Ok(Edit::new(
        format!("added as {name}"),
        json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}),
    ))
}

/// What a sign-in does to one peer: it gets a new end and the labels of today's groups, or it ends now.
pub fn renew(
    peer: &WireguardPeer,
    session: &Session,
    entitled: &Entitlement,
    now: Timestamp,
) -> Option<Edit> {
    let device = own(peer, session).ok()?;
    let Some(allowance) = entitled.networks.get(&device.network) else {
        let patch = json!({"spec": {"expiresAt": expiry(now, <_>::default())}});
        let has_ended = device.expires_at.is_some_and(|end| end <= now);
        return (!has_ended)
            .then(|| Edit::new("ended, since its owner is in no group of the network", patch));
    };
    let former = annotation(&peer.metadata, GROUP_LABELS).unwrap_or_default().split(',');
    let mut labels: Map<String, Value> =
        former.filter(|key| !key.is_empty()).map(|key| (key.to_owned(), Value::Null)).collect();
    labels.extend(entitled.labels.iter().map(|(key, value)| (key.clone(), json!(value))));
    let end = expiry(session.signed_in_at, allowance.ttl);
    let patch = json!({
        "metadata": {"labels": labels, "annotations": {GROUP_LABELS: keys(entitled)}},
        "spec": {"owner": session.email, "expiresAt": end},
    });
    Some(Edit::new(format!("renewed until {end}"), patch))
}

pub fn rename(name: &str) -> Result<Edit, Refusal> {
    let name = device_name(name)?;
    Ok(Edit::new(
        format!("renamed to {name}"),
        json!({"metadata": {"annotations": {DEVICE_NAME: name}}}),
    ))
}

pub fn confirm_delivery(checksum: &str) -> Edit {
    Edit::new(
        "its config was updated",
        json!({"metadata": {"annotations": {CONFIG_DELIVERED: checksum}}}),
    )
}

/// The peer, if this person may change it.
pub fn own(peer: &WireguardPeer, session: &Session) -> Result<Device, Refusal> {
    match Device::of(peer.clone()) {
        device if !device.is_enrolled_by(&session.account) => Err(Refusal::no_device()),
        device if device.is_revoked() => Err(Refusal::forbidden(
            "An administrator has revoked this device, and only they can remove it.",
        )),
        device => Ok(device),
    }
}

pub fn not_entitled() -> Refusal {
    Refusal::forbidden("None of your groups may use this network.")
}

fn keys(entitled: &Entitlement) -> String {
    Vec::from_iter(entitled.labels.keys().map(String::as_str)).join(",")
}

fn device_name(text: &str) -> Result<&str, Refusal> {
    // The marks that reverse the direction of text would let a name disguise what follows it.
    let is_hidden =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    Some(text.trim())
        .filter(|name| {
            (1..=LONGEST_NAME).contains(&name.chars().count()) && !name.contains(is_hidden)
        })
        .ok_or_else(|| {
            Refusal::invalid(format!("A name is one line of 1 to {LONGEST_NAME} characters."))
        })
}

#[cfg(test)]
mod tests;
