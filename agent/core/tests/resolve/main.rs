//! Resolving, as a controller would drive it: make the keys that it asks for, store, and ask again.

mod configs;
mod damage;
mod keys;
mod properties;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use wgnode_api::{Wireguard, WireguardPeer};
use wgnode_core::keys::{KeySecret, PRIVATE_KEY, SecretKey};
use wgnode_core::resolve::{self, Config, Environment, Input, Resolution};

#[derive(Clone)]
struct Store {
    wireguard: Wireguard,
    peers: Vec<WireguardPeer>,
    secrets: BTreeMap<String, KeySecret>,
    surroundings: Environment,
}

/// A key that only `name` has.
fn key_of(name: &str) -> SecretKey {
    let mut bytes = [7; 32];
    bytes[1..=name.len()].copy_from_slice(name.as_bytes());
    SecretKey::from_bytes(bytes)
}

impl Store {
    fn new(spec: Value) -> Self {
        let object = json!({"metadata": {"namespace": "team", "name": "vpn"}, "spec": spec});
        Self {
            wireguard: serde_json::from_value(object).unwrap(),
            peers: Vec::new(),
            secrets: BTreeMap::new(),
            surroundings: Environment::default(),
        }
    }

    /// `second` sets the peer's creation time: a greater one makes it younger.
    fn add(&mut self, name: &str, second: u8, mut spec: Value) {
        spec["wireguardRef"] = "vpn".into();
        let created = format!("2030-01-01T00:00:{second:02}Z");
        let metadata = json!({"namespace": "team", "name": name, "creationTimestamp": created});
        self.peers
            .push(serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap());
    }

    fn put(&mut self, secret: &str, entry: &str, key: SecretKey) {
        self.secrets.entry(secret.to_owned()).or_default().insert(entry, key);
    }

    fn resolve(&self) -> Resolution {
        resolve::resolve(&Input {
            wireguard: &self.wireguard,
            peers: &self.peers.iter().collect::<Vec<_>>(),
            secrets: &|name| self.secrets.get(name),
            gateway_keys: None,
            surroundings: self.surroundings.clone(),
        })
    }

    fn converge(&mut self) -> Resolution {
        // The server's key, then the peers'.
        for _ in 0..2 {
            for (secret, _) in self.resolve().keys_wanted() {
                self.put(secret, PRIVATE_KEY, key_of(secret));
            }
        }
        let resolution = self.resolve();
        assert_eq!(resolution.keys_wanted().next(), None);
        self.wireguard.status.accepted.clone_from(&resolution.network.record);
        for (peer, resolved) in self.peers.iter_mut().zip(&resolution.peers) {
            peer.status.accepted.clone_from(&resolved.outcome.record);
        }
        resolution
    }

    /// The first peer's config.
    fn config(&mut self) -> Option<String> {
        match self.converge().peers.swap_remove(0).config {
            Config::Text(text) => Some(text),
            Config::Keep | Config::None => None,
        }
    }
}
