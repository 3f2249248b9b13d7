//! Manifests for scenarios. A spec's fields are given as the inside of a YAML flow map.

use sha2::{Digest, Sha256};

const API_VERSION: &str = "vpn.wireguard-operator.io/v1alpha1";

/// A `Wireguard` called `name`.
pub fn network(name: &str, fields: &str) -> String {
    format!(
        "---\napiVersion: {API_VERSION}\nkind: Wireguard\nmetadata: {{name: {name}}}\nspec: {{{fields}}}\n"
    )
}

/// A peer of the network `vpn`.
pub fn peer(name: &str, fields: &str) -> String {
    peer_of("vpn", name, fields)
}

pub fn peer_of(network: &str, name: &str, fields: &str) -> String {
    let comma = if fields.is_empty() { "" } else { ", " };
    let spec = format!("{{wireguardRef: {network}{comma}{fields}}}");
    format!(
        "---\napiVersion: {API_VERSION}\nkind: WireguardPeer\nmetadata: {{name: {name}}}\nspec: {spec}\n"
    )
}

/// A peer of the network `vpn` with these labels.
pub fn labelled_peer(name: &str, labels: &str, fields: &str) -> String {
    peer(name, fields).replacen("metadata: {", &format!("metadata: {{labels: {{{labels}}}, "), 1)
}

/// A policy of the network `vpn`, for the peers that `selector` selects.
pub fn policy(name: &str, selector: &str, rules: &str) -> String {
    let spec = format!("{{wireguardRef: vpn, peerSelector: {{{selector}}}, rules: [{rules}]}}");
    format!(
        "---\napiVersion: {API_VERSION}\nkind: WireguardPolicy\nmetadata: {{name: {name}}}\nspec: {spec}\n"
    )
}

pub fn service(name: &str, address: &str) -> String {
    format!(
        "---\napiVersion: v1\nkind: Service\nmetadata: {{name: {name}}}\nspec: {{clusterIP: {address}}}\n"
    )
}

pub fn secret(name: &str, entries: &str) -> String {
    format!(
        "---\napiVersion: v1\nkind: Secret\nmetadata: {{name: {name}}}\nstringData: {{{entries}}}\n"
    )
}

/// A well-formed WireGuard key, usable as any kind of key. The same `seed` gives the same key.
pub fn key(seed: impl std::fmt::Display) -> String {
    let hash = Sha256::digest(seed.to_string());
    let digits: String = hash.iter().take(21).map(|byte| format!("{byte:02x}")).collect();
    format!("{digits}A=")
}
