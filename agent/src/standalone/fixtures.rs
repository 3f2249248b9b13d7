//! Manifests for unit tests. A spec is given as the inside of a YAML flow map.

use wgnode_api::manifest::Manifest;
use wgnode_api::{API_VERSION, ObjectId};
use wgnode_core::keys::SecretKey;
use wgnode_core::resolve::Environment;

use super::files::Manifests;
use super::finding::Finding;
use super::resolver::{Resolved, resolve_all};
use super::state::State;

pub fn id(name: &str) -> ObjectId {
    ObjectId::new("default", name)
}

fn object(kind: &str, name: &str, spec: &str) -> String {
    let header = format!("apiVersion: {API_VERSION}\nkind: {kind}\nmetadata: {{name: {name}}}");
    format!("---\n{header}\nspec: {{{spec}}}\n")
}

pub fn network(name: &str, spec: &str) -> String {
    object("Wireguard", name, &format!("externalAddress: 198.51.100.1, {spec}"))
}

/// A peer of the network `vpn`.
pub fn peer(name: &str, spec: &str) -> String {
    object("WireguardPeer", name, &format!("wireguardRef: vpn, {spec}"))
}

pub fn key(seed: u8) -> SecretKey {
    SecretKey::from_entropy([seed; 32])
}

/// A Secret whose `privateKey` is [`key`] of `seed`.
pub fn secret(name: &str, seed: u8) -> String {
    let data = format!("stringData: {{privateKey: '{}'}}", key(seed).expose_base64());
    format!("---\napiVersion: v1\nkind: Secret\nmetadata: {{name: {name}}}\n{data}\n")
}

/// The files `0.yaml`, `1.yaml` and so on, with these contents.
pub fn manifests(texts: &[&str]) -> Manifests {
    let file = |(number, text): (usize, &&str)| {
        (format!("{number}.yaml").into(), Manifest::parse(text.as_bytes()).unwrap())
    };
    texts.iter().enumerate().map(file).collect()
}

/// Resolves one file against `state`.
pub fn resolve(text: &str, state: &mut State) -> Resolved {
    resolve_all(&manifests(&[text]), state, &Environment::default()).unwrap()
}

/// Each finding as `check` prints it.
pub fn lines(findings: &[Finding]) -> Vec<String> {
    let level = |finding: &Finding| if finding.is_error { "error" } else { "warning" };
    findings.iter().map(|finding| format!("{}: {finding}", level(finding))).collect()
}
