//! Builds an [`AgentCache`] for unit tests, from the events that the watches would deliver.

use std::sync::atomic::{AtomicU64, Ordering};

use k8s_openapi::ByteString;
use kube::runtime::watcher::Event;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use wgnode_api::ObjectId;
use wgnode_core::keys::{PublicKey, SecretKey};

use super::cache::{AgentCache, Change};
use crate::kube::names::{self, GATEWAY_LABEL, KEYS_ENTRY};
use crate::kube::provisional;

pub const NODE: &str = "one";
pub const INSTALL: &str = "wgnode-system";

pub fn id(name: &str) -> ObjectId {
    ObjectId::new("default", name)
}

/// The event for a write of the object `name`, with a `resourceVersion` newer than any before.
pub fn written<K: DeserializeOwned>(name: &str, mut object: Value) -> Box<Event<K>> {
    static VERSION: AtomicU64 = AtomicU64::new(1);
    object["metadata"]["name"] = json!(name);
    object["metadata"]["resourceVersion"] =
        json!(VERSION.fetch_add(1, Ordering::Relaxed).to_string());
    Box::new(Event::Apply(serde_json::from_value(object).unwrap()))
}

pub fn deleted<K: DeserializeOwned>(name: &str) -> Box<Event<K>> {
    let Event::Apply(object) = *written(name, json!({})) else { unreachable!() };
    Box::new(Event::Delete(object))
}

/// The events that end the first listing of each kind that the agent needs.
pub fn listings() -> [Change; 7] {
    [
        Change::Policy(Box::new(Ok(Event::InitDone))),
        Change::Wireguard(Box::new(Event::InitDone)),
        Change::Peer(Box::new(Event::InitDone)),
        Change::Keys(Box::new(Event::InitDone)),
        Change::Node(Box::new(Event::InitDone)),
        Change::Service(Box::new(Event::InitDone)),
        Change::ApiServers(Box::new(Event::InitDone)),
    ]
}

/// The cache of a DaemonSet's agent on a labelled node, after its first pass.
pub fn synced(changes: impl IntoIterator<Item = Change>) -> AgentCache {
    let mut cache = AgentCache::new(NODE, true);
    // The cache ignores an older version, and `changes` were made before this call.
    let metadata = json!({"name": NODE, "resourceVersion": "0", "labels": {GATEWAY_LABEL: "true"}});
    let node = Event::Apply(serde_json::from_value(json!({"metadata": metadata})).unwrap());
    let all = listings().into_iter().chain([Change::Node(Box::new(node))]).chain(changes);
    all.for_each(|change| cache.apply(change));
    cache.take_work();
    cache
}

pub fn own_node(is_gateway: bool) -> Change {
    let labels = json!({GATEWAY_LABEL: is_gateway.to_string()});
    Change::Node(written(NODE, json!({"metadata": {"labels": labels}})))
}

/// An accepted `Wireguard` whose clients are sent to `gateway`.
pub fn network_object(gateway: &str) -> Value {
    let record = json!({"listenPort": 51820, "pools": ["10.8.0.0/24"]});
    json!({"status": {"gateway": gateway, "accepted": record}})
}

pub fn network(name: &str, gateway: &str) -> Change {
    Change::Wireguard(written(name, network_object(gateway)))
}

/// An accepted peer of `network`.
pub fn peer_object(network: &str) -> Value {
    let key = PublicKey([1; 32]).to_string();
    let record = json!({"wireguardRef": network, "publicKey": key, "keyFromSecret": true, "addresses": ["10.8.0.2"]});
    json!({"spec": {"wireguardRef": network}, "status": {"accepted": record}})
}

pub fn peer(name: &str, network: &str) -> Change {
    Change::Peer(written(name, peer_object(network)))
}

/// The gateways' Secret of `network`, with a server key that repeats the byte `key`.
pub fn server_key(network: &str, key: u8) -> Change {
    let keys = json!({"privateKey": SecretKey::from_bytes([key; 32]), "presharedKeys": {}});
    let data = json!({KEYS_ENTRY: ByteString(keys.to_string().into())});
    Change::Keys(written(&names::gateway_secret(&id(network)), json!({"data": data})))
}

/// A peer of `vpn` with no status, whose provisional record was issued under that server key.
pub fn provisional_peer(name: &str, key: u8) -> Change {
    let mut object = peer_object("vpn");
    let record = serde_json::from_value(object["status"].take()["accepted"].take()).unwrap();
    object["metadata"] = json!({"uid": name, "generation": 1});
    let new = serde_json::from_value(object.clone()).unwrap();
    let issued = provisional::issue(&new, &record, &SecretKey::from_bytes([key; 32]));
    let annotations = json!({provisional::ANNOTATION: issued});
    object["metadata"] = json!({"uid": name, "generation": 2, "annotations": annotations});
    Change::Peer(written(name, object))
}

/// A peer whose keys have been rotated since it last connected.
pub fn outdated_peer(name: &str, network: &str) -> Change {
    let mut object = peer_object(network);
    object["status"]["conditions"] = json!([{
        "type": "ConfigOutdated", "status": "True", "reason": "KeyChanged", "message": "",
        "lastTransitionTime": "2030-01-01T00:00:00Z",
    }]);
    Change::Peer(written(name, object))
}
