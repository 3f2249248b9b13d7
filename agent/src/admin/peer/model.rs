//! What `wgnode peer` does, wherever the peers are kept.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use serde_json::{Value, json};
use wgnode_api::{ObjectId, WireguardPeer};
use wgnode_core::config::PLACEHOLDER;
use wgnode_core::keys::SecretKey;

use crate::inspect::PeerName;
use crate::kube::people::marks::expiry;

/// Hands a whole config to the user. If it fails, nobody has the key.
pub type Deliver<'a> = &'a dyn Fn(&str) -> Result<()>;

/// Each method returns once the gateways have applied its change.
pub trait Peers {
    /// Leaves no peer behind if it fails or is interrupted.
    async fn add(&self, peer: NewPeer, deliver: Deliver<'_>) -> Result<()>;
    async fn list(&self, namespace: Option<&str>) -> Result<Vec<Row>>;
    /// Delivers the config first, so that the old key is given up only for one that the user has.
    async fn rotate(&self, peer: &PeerName, key: &SecretKey, deliver: Deliver<'_>) -> Result<()>;
    async fn revoke(&self, peer: &PeerName) -> Result<ObjectId>;
    /// Without a namespace, in all.
    async fn revoke_owner(&self, owner: &str, namespace: Option<&str>) -> Result<Vec<ObjectId>>;
    async fn remove(&self, peer: &PeerName) -> Result<ObjectId>;
}

pub struct NewPeer {
    pub name: PeerName,
    pub network: Option<String>,
    pub owner: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub ttl: Option<SignedDuration>,
    pub key: SecretKey,
}

impl NewPeer {
    /// The network that was asked for, or else the only one of `all`.
    pub(super) fn network_among(&self, all: Vec<ObjectId>, place: &str) -> Result<ObjectId> {
        let is_meant = |id: &ObjectId| {
            self.network.as_ref().is_none_or(|name| *name == id.name)
                && self.name.namespace.as_ref().is_none_or(|namespace| *namespace == id.namespace)
        };
        let found: Vec<ObjectId> = all.into_iter().filter(is_meant).collect();
        match (&found[..], &self.network) {
            ([only], _) => Ok(only.clone()),
            ([], Some(name)) => bail!("there is no Wireguard {} {place}", name.escape_debug()),
            ([], None) => bail!("there is no Wireguard {place}"),
            _ => {
                let names: Vec<String> = found.iter().map(ObjectId::to_string).collect();
                bail!("choose one of the networks {} with --network and -n", names.join(", "))
            }
        }
    }

    /// The labels and the spec.
    pub(super) fn object(&self, network: &ObjectId, now: Timestamp) -> Value {
        let mut spec =
            json!({"wireguardRef": network.name, "publicKey": self.key.public_key().to_string()});
        self.owner.iter().for_each(|owner| spec["owner"] = json!(owner));
        self.ttl.iter().for_each(|ttl| spec["expiresAt"] = json!(expiry(now, *ttl)));
        match self.labels.is_empty() {
            true => json!({"spec": spec}),
            false => json!({"metadata": {"labels": self.labels}, "spec": spec}),
        }
    }
}

/// A line of `wgnode peer list`. Its JSON is printed, so no field may be renamed or removed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub peer: ObjectId,
    pub network: String,
    pub owner: Option<String>,
    pub addresses: Vec<String>,
    pub status: String,
    pub expires_at: Option<String>,
    pub labels: BTreeMap<String, String>,
}

impl Row {
    pub(super) fn of(peer: WireguardPeer) -> Self {
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        Self {
            peer: peer.id(),
            network: peer.spec.wireguard_ref,
            owner: given(peer.spec.owner),
            addresses: peer.status.accepted.map(|record| record.addresses).unwrap_or_default(),
            status: given(peer.status.status).unwrap_or("pending".to_owned()),
            expires_at: given(peer.spec.expires_at),
            labels: peer.metadata.labels.unwrap_or_default(),
        }
    }
}

/// The merge patch of a spec for a key that only the client has.
pub(super) fn rotation(key: &SecretKey) -> Value {
    json!({"publicKey": key.public_key().to_string(), "privateKeyRef": null})
}

/// Puts `key` in the place of a config's private key or of its placeholder.
pub(super) fn with_key(config: &str, key: &SecretKey) -> String {
    let old = config.lines().find_map(|line| line.strip_prefix("PrivateKey = "));
    config.replacen(old.unwrap_or(PLACEHOLDER), &key.expose_base64(), 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_peer_joins_the_only_network_that_fits_what_was_asked() {
        let all = ["a/vpn", "a/lab", "b/vpn"].map(|id| ObjectId::try_from(id.to_owned()).unwrap());
        let choose = |name, network: Option<&str>| {
            let peer = NewPeer {
                name: PeerName::parse(name, None).unwrap(),
                network: network.map(str::to_owned),
                owner: None,
                labels: BTreeMap::new(),
                ttl: None,
                key: SecretKey::from_entropy([1; 32]),
            };
            peer.network_among(all.to_vec(), "here")
                .map_or_else(|error| error.to_string(), String::from)
        };
        assert_eq!([choose("b/x", None), choose("x", Some("lab"))], ["b/vpn", "a/lab"]);
        assert!(choose("x", Some("vpn")).starts_with("choose one of the networks a/vpn, b/vpn"));
        assert_eq!(choose("b/x", Some("lab")), "there is no Wireguard lab here");
    }
}
