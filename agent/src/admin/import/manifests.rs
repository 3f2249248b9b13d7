//! Writes an imported server as a `Wireguard`, its peers, and the Secrets with their keys.

use std::collections::HashSet;
use std::net::IpAddr;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde_json::{Value, json};
use wgnode_api::{API_VERSION, PeerSpec, Spec, WireguardSpec};
use wgnode_core::keys::{PRESHARED_KEY, PRIVATE_KEY, PUBLIC_KEY, SecretKey};
use wgnode_core::pool::Family;
use wgnode_core::resolve::peer_secret_name;
use wgnode_core::settings::{NetworkSettings, PeerSettings};

use super::addresses::{Layout, PeerAddresses};
use super::names::{Unique, resource_name};
use super::server::{Peer, Server};

pub struct Target {
    /// The `Wireguard`'s name.
    pub name: String,
    pub namespace: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    api_version: &'static str,
    kind: &'static str,
    metadata: Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    spec: Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    string_data: Value,
}

impl Target {
    fn resource<S: Spec>(&self, name: &str, spec: Value) -> Document {
        let metadata = without_unset(json!({"name": name, "namespace": self.namespace}));
        Document {
            api_version: API_VERSION,
            kind: S::KIND,
            metadata,
            spec,
            string_data: Value::Null,
        }
    }

    fn secret(&self, name: &str, string_data: Value) -> Document {
        Document {
            api_version: "v1",
            kind: "Secret",
            string_data,
            ..self.resource::<PeerSpec>(name, Value::Null)
        }
    }
}

/// Each Secret comes before its object, so that no key is made for an object that is applied first.
pub fn write(
    server: &Server,
    layout: &Layout,
    target: &Target,
    notes: &mut Vec<String>,
) -> Result<String> {
    let (spec, key) = (network_spec(server, layout), &server.private_key);
    NetworkSettings::parse(&serde_json::from_value(spec.clone())?)
        .context("its [Interface] cannot be served")?;
    let keys = json!({PRIVATE_KEY: key.expose_base64(), PUBLIC_KEY: key.public_key().to_string()});
    let mut documents = vec![
        target.secret(&target.name, keys),
        target.resource::<WireguardSpec>(&target.name, spec),
    ];
    if server.host.is_none() {
        notes.push("set spec.externalAddress to the host in the clients' Endpoint, and lead it to the gateway".to_owned());
    }
    if server.port.is_none() {
        notes.push(
            "there is no ListenPort: set spec.servicePort to the port that clients know".to_owned(),
        );
    }

    let (mut names, mut keys) = (Unique::default(), HashSet::from([key.public_key()]));
    // That peer's Secret would have the name of the server's.
    target.name.strip_suffix(&peer_secret_name("")).map(|name| names.take(name.to_owned()));
    for (peer, own) in server.peers.iter().zip(&layout.peers) {
        if !keys.insert(peer.public_key) {
            notes.push(format!(
                "{}: the peer is not carried over: the server or another peer has its key",
                peer.place
            ));
            continue;
        }
        let by_address = || resource_name(&format!("peer {}", own.addresses.iter().min()?));
        let name = names.take(peer.name.clone().or_else(by_address).unwrap_or("peer".to_owned()));
        let spec = peer_spec(peer, own, &target.name);
        PeerSettings::parse(&serde_json::from_value(spec.clone())?)
            .map_err(|problem| anyhow!("{}: {problem}", peer.place))?;
        let [private, preshared] = [&peer.private_key, &peer.preshared_key]
            .map(|key| key.as_ref().map(SecretKey::expose_base64));
        if private.is_some() || preshared.is_some() {
            let keys = without_unset(json!({PRIVATE_KEY: private, PRESHARED_KEY: preshared}));
            documents.push(target.secret(&peer_secret_name(&name), keys));
        }
        documents.push(target.resource::<PeerSpec>(&name, spec));
    }
    Ok(serde_saphyr::to_string_multiple(&documents)?)
}

fn network_spec(server: &Server, Layout { pools, .. }: &Layout) -> Value {
    let pool = |family| pools.iter().map(|(pool, _)| pool).find(|pool| pool.family() == family);
    let moved = pools.iter().filter(|(pool, gateway)| pool.gateway() != *gateway);
    without_unset(json!({
        "peerCIDR": pool(Family::V4),
        "peerCIDRv6": pool(Family::V6),
        "ipv6Only": pool(Family::V4).is_none(),
        "gatewayAddress": moved.map(|(_, gateway)| gateway.to_string()).collect::<Vec<_>>().join(", "),
        "externalAddress": server.host.as_ref().map(ToString::to_string),
        "agentListenPort": server.port,
        "servicePort": server.port,
        "mtu": server.mtu.map(|mtu| mtu.to_string()),
    }))
}

fn peer_spec(
    peer: &Peer,
    PeerAddresses { addresses, routes }: &PeerAddresses,
    network: &str,
) -> Value {
    let address = |family| {
        addresses.iter().find(|address| Family::of(**address) == family).map(IpAddr::to_string)
    };
    let routes =
        |family| routes.iter().filter(|route| Family::of(route.ip()) == family).collect::<Vec<_>>();
    without_unset(json!({
        "wireguardRef": network,
        "publicKey": peer.public_key.to_string(),
        "address": address(Family::V4),
        "addressV6": address(Family::V6),
        "routes": routes(Family::V4),
        "routesV6": routes(Family::V6),
        "endpoint": peer.endpoint.as_ref().map(ToString::to_string),
        "disabled": peer.is_disabled,
        "expiresAt": peer.expires_at,
    }))
}

fn without_unset(mut object: Value) -> Value {
    let unset = [Value::Null, json!(false), json!(""), json!([])];
    object
        .as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|_, value| !unset.contains(value)));
    object
}
