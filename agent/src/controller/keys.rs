//! Writes the Secrets that hold keys: those of networks and peers, and the gateways' copies.

use std::sync::Arc;

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::{Value, json};
use wgnode_api::ObjectId;
use wgnode_core::keys::{GatewayKeys, PRIVATE_KEY, PUBLIC_KEY};

use super::cache::ControllerCache;
use crate::entropy;
use crate::kube::client::Requests;
use crate::kube::names::{self, KEYS_ENTRY, KEYS_ROLE, ROLE_LABEL};
use crate::kube::secrets::{REQUESTS_AT_ONCE, Stored};

/// On a gateway Secret: the network whose keys it holds.
pub const NETWORK: &str = "vpn.wireguard-operator.io/network";

pub fn encoded(bytes: impl Into<Vec<u8>>) -> Value {
    json!(ByteString(bytes.into()))
}

/// Sets entries in the Secret as it was seen, or creates it with `metadata` if it was seen absent.
/// Either fails if someone else came first, so nothing of theirs is ever overwritten unseen.
pub async fn put(
    requests: &Requests,
    id: &ObjectId,
    stored: Option<&Arc<Stored>>,
    mut metadata: Value,
    data: Value,
) -> Result<Secret> {
    if let Some(stored) = stored {
        return requests.patch(&stored.seen(id), json!({"data": data})).await;
    }
    (metadata["namespace"], metadata["name"]) = (json!(id.namespace), json!(id.name));
    requests.create(&serde_json::from_value(json!({"metadata": metadata, "data": data}))?).await
}

/// A Secret that needs a new key.
pub struct Wanted {
    pub secret: ObjectId,
    pub instance: String,
    /// A peer's key goes with the peer. A server's has no owner, so that it outlives a slip.
    pub owner: Option<OwnerReference>,
}

/// Returns the Secrets that could not be written, and why.
pub async fn generate(
    world: &mut ControllerCache,
    wanted: Vec<Wanted>,
) -> Vec<(ObjectId, anyhow::Error)> {
    let jobs: Vec<_> = (wanted.into_iter())
        .map(|wanted| {
            generate_one(world.requests.clone(), world.secrets.get(&wanted.secret).cloned(), wanted)
        })
        .collect();
    let answers: Vec<_> =
        futures::stream::iter(jobs).buffer_unordered(REQUESTS_AT_ONCE).collect().await;
    answers
        .into_iter()
        .filter_map(|(id, answer)| world.secrets.written(&id, answer).err().map(|e| (id, e)))
        .collect()
}

async fn generate_one(
    requests: Requests,
    stored: Option<Arc<Stored>>,
    wanted: Wanted,
) -> (ObjectId, Result<Secret>) {
    let write = async {
        let key = entropy::private_key()?;
        let data = json!({PRIVATE_KEY: encoded(key.expose_base64()), PUBLIC_KEY: encoded(key.public_key().to_string())});
        let metadata = json!({"labels": names::labels(&wanted.instance), "ownerReferences": wanted.owner.as_slice()});
        put(&requests, &wanted.secret, stored.as_ref(), metadata, data).await
    };
    let answer = write.await;
    (wanted.secret, answer)
}

/// A Secret that names an earlier object of the same name as its owner, as after a restore from a
/// backup, is about to be collected as garbage. It passes to the object that uses it now.
pub async fn rescue(
    world: &mut ControllerCache,
    id: &ObjectId,
    heir: &OwnerReference,
) -> Result<()> {
    let is_stale = |owner: &OwnerReference| {
        (&owner.kind, &owner.name) == (&heir.kind, &heir.name) && owner.uid != heir.uid
    };
    let Some(stored) = world.secrets.get(id).filter(|stored| stored.owners.iter().any(is_stale))
    else {
        return Ok(());
    };
    let mut owners = stored.owners.clone();
    owners
        .iter_mut()
        .filter(|owner| is_stale(owner))
        .for_each(|owner| owner.uid.clone_from(&heir.uid));
    let answer = world
        .requests
        .patch(&stored.seen(id), json!({"metadata": {"ownerReferences": owners}}))
        .await;
    world.secrets.written(id, answer)
}

pub fn gateway_secret(world: &ControllerCache, network: &ObjectId) -> ObjectId {
    ObjectId::new(&world.options.namespace, names::gateway_secret(network))
}

pub fn gateway_keys(stored: &Stored) -> Option<GatewayKeys> {
    serde_json::from_slice(stored.texts.get(KEYS_ENTRY)?).ok()
}

/// Gives the gateways the network's keys, in the only namespace where they can read Secrets.
pub async fn copy_for_gateways(
    world: &mut ControllerCache,
    network: &ObjectId,
    keys: &GatewayKeys,
) -> Result<()> {
    let id = gateway_secret(world, network);
    let metadata = json!({"labels": {ROLE_LABEL: KEYS_ROLE}, "annotations": {NETWORK: network}});
    let data = json!({KEYS_ENTRY: encoded(serde_json::to_vec(keys)?)});
    let answer = put(&world.requests, &id, world.secrets.get(&id), metadata, data).await;
    world.secrets.written(&id, answer)
}

pub async fn withdraw_from_gateways(world: &mut ControllerCache, network: &ObjectId) -> Result<()> {
    let id = gateway_secret(world, network);
    world.secrets.load(network, [id.clone()]).await?;
    match world.secrets.get(&id) {
        Some(_) => world.requests.delete::<Secret>(&id).await,
        None => Ok(()),
    }
}
