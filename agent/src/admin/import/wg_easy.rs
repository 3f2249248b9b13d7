//! Reads the `wg0.json` of wg-easy up to its release 14.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, anyhow, ensure};
use ipnetwork::IpNetwork;
use serde::Deserialize;
use serde_json::error::Category;
use wgnode_api::Problem;
use wgnode_core::keys::{PublicKey, SecretKey};
use wgnode_core::settings::DEFAULT_PORT;

use super::names::resource_name;
use super::server::{MOST_PEERS, Peer, Server};

/// wg-easy has no setting for it.
const PREFIX_LENGTH: u8 = 24;

#[derive(Deserialize)]
struct File {
    server: Interface,
    #[serde(default)]
    clients: BTreeMap<String, Client>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Interface {
    private_key: SecretKey,
    address: Ipv4Addr,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Client {
    name: Option<String>,
    address: Ipv4Addr,
    public_key: String,
    private_key: Option<String>,
    pre_shared_key: Option<String>,
    /// wg-easy serves a client only if this is there, and true.
    enabled: Option<bool>,
    expired_at: Option<jiff::Timestamp>,
}

pub fn read(text: &str, notes: &mut Vec<String>) -> Result<Server> {
    let File { server, clients } = serde_json::from_str(text).map_err(explain)?;
    ensure!(clients.len() <= MOST_PEERS, "more than the limit of {MOST_PEERS} peers");
    let mut clients: Vec<_> = clients.into_iter().collect();
    clients.sort_by_key(|(_, client)| client.address);
    let peers = clients.into_iter().map(|(id, client)| {
        let place = format!("client {}", Problem::quote(&id));
        peer(client, place.clone(), notes).context(place)
    });
    let peers = peers.collect::<Result<_>>()?;
    notes.push(format!(
        "wg-easy keeps its other settings in its environment: if WG_PORT is not {DEFAULT_PORT}, set \
         spec.servicePort and spec.agentListenPort; WG_MTU is spec.mtu, and WG_DEFAULT_DNS is spec.dns"
    ));
    Ok(Server {
        private_key: server.private_key,
        addresses: vec![IpNetwork::new(server.address.into(), PREFIX_LENGTH)?],
        port: Some(DEFAULT_PORT),
        mtu: None,
        host: None,
        peers,
    })
}

fn peer(client: Client, place: String, notes: &mut Vec<String>) -> Result<Peer> {
    let secret = |text: Option<String>| {
        text.filter(|text| !text.is_empty())
            .map(|text| SecretKey::parse(text.as_bytes()))
            .transpose()
    };
    let public_key: PublicKey = client.public_key.parse().context("publicKey")?;
    let mut private_key = secret(client.private_key).context("privateKey")?;
    if private_key.take_if(|key| key.public_key() != public_key).is_some() {
        notes.push(format!(
            "{place}: privateKey is not carried over: it does not belong to publicKey"
        ));
    }
    Ok(Peer {
        name: client.name.as_deref().and_then(resource_name),
        private_key,
        preshared_key: secret(client.pre_shared_key).context("preSharedKey")?,
        allowed_ips: vec![IpNetwork::from(std::net::IpAddr::from(client.address))],
        is_disabled: client.enabled != Some(true),
        expires_at: client.expired_at,
        ..Peer::new(place, public_key)
    })
}

/// serde quotes a value of the wrong type, which may be a key.
fn explain(error: serde_json::Error) -> anyhow::Error {
    let (text, line) = (error.to_string(), error.line());
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    match cause.rsplit_once(", expected ") {
        Some((_, expected)) if error.classify() == Category::Data => {
            anyhow!("line {line}: expected {expected}")
        }
        _ if cause.contains('"') => anyhow!("line {line}: not a value that wg-easy writes there"),
        _ => anyhow!("line {line}: {cause}"),
    }
}
