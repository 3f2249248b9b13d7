//! Reads a peer's client config from the cluster.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Secret;
use wgnode_api::{ObjectId, WireguardPeer};

use super::client::{self, Requests};
use super::names;

pub async fn client_config(namespace: Option<&str>, name: &str) -> Result<String> {
    let requests = Requests(client::connect().await.context("there is no state folder, and")?);
    let id = ObjectId::new(namespace.unwrap_or(requests.0.default_namespace()), name);
    let peer: WireguardPeer = (requests.get(&id).await?)
        .with_context(|| format!("there is no WireguardPeer {id}; name its namespace with -n"))?;
    if peer.status.status == "error" {
        bail!("WireguardPeer {id} is not served: {}", peer.status.message);
    }
    let secret = peer
        .status
        .config_secret
        .clone()
        .unwrap_or_else(|| names::configs(&peer.spec.wireguard_ref, 1));
    let secret: Option<Secret> = requests.get(&id.sibling(secret)).await?;
    match secret.and_then(|secret| secret.data?.remove(name)) {
        Some(config) => Ok(String::from_utf8(config.0)?),
        None if peer.status.accepted.is_some_and(|record| !record.key_from_secret) => {
            bail!("WireguardPeer {id} has no config here, since only its public key is known")
        }
        None => bail!("WireguardPeer {id} has no config yet: {}", peer.status.message),
    }
}
