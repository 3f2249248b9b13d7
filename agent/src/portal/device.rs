//! What the portal keeps of a peer, and how the page gets it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use wgnode_api::{Account, CONFIG_CHANGED, ObjectId, WireguardPeer};

use crate::kube::client::version;
use crate::kube::conditions::{Phase, holds};
use crate::kube::people::marks::{Origin, PREFIX, account, annotation};

/// The annotation with the name that the owner has given the device.
pub const DEVICE_NAME: &str = "vpn.wireguard-operator.io/device-name";

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub id: ObjectId,
    pub network: ObjectId,
    pub name: String,
    pub owner: String,
    pub origin: Origin,
    pub addresses: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub created_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    pub config_changed: bool,
    #[serde(skip)]
    pub version: u64,
    #[serde(skip)]
    pub account: Option<Account>,
    #[serde(skip)]
    pub public_key: String,
    /// It may name other peers, so only administrators get it.
    #[serde(skip)]
    pub message: String,
    /// As it is until `expires_at`.
    #[serde(skip)]
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Connected,
    /// A gateway has it, and it has no session.
    Ready,
    Waiting,
    Error,
    Expired,
    Revoked,
}

/// A peer's newest session on any gateway, and its bytes on all of them.
#[derive(Clone, Default)]
pub struct Activity {
    pub public_key: String,
    pub is_connected: bool,
    pub last_handshake: Option<Timestamp>,
    pub endpoint: Option<SocketAddr>,
    pub bytes: Bytes,
}

/// From the gateways' side.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Bytes {
    pub received: u64,
    pub sent: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceView<'a> {
    #[serde(flatten)]
    device: &'a Device,
    pub state: State,
    last_seen: Option<Timestamp>,
    endpoint: Option<SocketAddr>,
}

impl Device {
    pub fn of(peer: WireguardPeer) -> Self {
        let (id, network, version) = (peer.id(), peer.network(), version(&peer));
        let WireguardPeer { metadata, spec, status, .. } = peer;
        let state = match &status.status {
            _ if spec.disabled => State::Revoked,
            phase if phase == Phase::Ready.name() => State::Ready,
            phase if phase == Phase::Error.name() => State::Error,
            _ => State::Waiting,
        };
        let labels = metadata.labels.clone().into_iter().flatten();
        Self {
            name: annotation(&metadata, DEVICE_NAME).unwrap_or(&id.name).to_owned(),
            owner: spec.owner,
            origin: Origin::of(&metadata),
            addresses: status.accepted.map(|record| record.addresses).unwrap_or_default(),
            labels: labels.filter(|(key, _)| !key.starts_with(PREFIX)).collect(),
            created_at: metadata.creation_timestamp.as_ref().map(|time| time.0),
            expires_at: spec.expires_at.trim().parse().ok(),
            config_changed: holds(&status.conditions, CONFIG_CHANGED),
            account: account(&metadata),
            public_key: spec.public_key,
            message: status.message,
            version,
            state,
            id,
            network,
        }
    }

    pub fn is_revoked(&self) -> bool {
        self.state == State::Revoked
    }

    /// The account decides, and not the address, which may have gone to someone else.
    pub fn is_enrolled_by(&self, account: &Account) -> bool {
        self.origin == Origin::Portal && self.account.as_ref() == Some(account)
    }

    pub fn view(&self, activity: Option<&Activity>, now: Timestamp) -> DeviceView<'_> {
        // A session with the key from before a replacement says nothing of the new config.
        let activity = activity.filter(|one| one.public_key == self.public_key);
        let state = match self.state {
            State::Revoked => State::Revoked,
            _ if self.expires_at.is_some_and(|end| end <= now) => State::Expired,
            State::Ready if activity.is_some_and(|one| one.is_connected) => State::Connected,
            state => state,
        };
        let (last_seen, endpoint) =
            activity.map_or((None, None), |one| (one.last_handshake, one.endpoint));
        DeviceView { device: self, state, last_seen, endpoint }
    }
}
