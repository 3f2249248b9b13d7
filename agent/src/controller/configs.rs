//! Keeps client configs in `<wireguard>-peer-configs`, and in further Secrets when that one is full.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_api::{Wireguard, WireguardPeer};
use wgnode_core::resolve::{Config, PeerOutcome};

use super::cache::ControllerCache;
use super::keys::{encoded, put};
use crate::kube::names;
use crate::kube::names::owner;
use crate::kube::secrets::Stored;

/// The most that the values of a Secret may hold.
const SECRET_BYTES: usize = 1 << 20;
/// A Secret takes new configs while its [`cost`] is below this. The rest is room for configs to
/// grow, and keeps the whole object within what etcd stores.
const FILLED: usize = 900_000;

/// Whether an entry has the shape of a config that wgnode or wireguard-operator wrote.
pub fn is_config(text: &[u8]) -> bool {
    text.starts_with(b"[Interface]\nPrivateKey = ")
}

/// A name stands twice: in the data, and in the managed fields.
fn cost(name: &str, text: &[u8]) -> usize {
    text.len() + 2 * name.len() + 16
}

/// One Secret's entries as they should be.
type Shard<'a> = BTreeMap<&'a str, &'a [u8]>;

/// Writes what differs, and returns the Secret of each peer that has a config.
pub async fn store(
    world: &mut ControllerCache,
    wireguard: &Wireguard,
    peers: &[Arc<WireguardPeer>],
    outcomes: &[PeerOutcome],
) -> Result<HashMap<String, String>> {
    let stored = load(world, wireguard, peers).await?;
    let mut configs: Vec<(&str, &Config)> =
        peers.iter().zip(outcomes).map(|(peer, o)| (peer.name(), &o.config)).collect();
    // A peer that is itself called `<peer>.tunnel` keeps that entry.
    let own: HashSet<&str> = peers.iter().map(|peer| peer.name()).collect();
    let seconds =
        peers.iter().zip(outcomes).filter(|(_, outcome)| outcome.tunnel_config != Config::None);
    let seconds: Vec<_> = seconds
        .map(|(peer, outcome)| (names::tunnel_config(peer.name()), &outcome.tunnel_config))
        .collect();
    configs.extend(
        seconds
            .iter()
            .map(|(name, config)| (name.as_str(), *config))
            .filter(|(name, _)| !own.contains(name)),
    );
    let shards = arrange(&stored, &configs);

    let mut places = HashMap::new();
    // Last to first: a config that moves on is in its new Secret before it leaves the old.
    for (index, shard) in shards.iter().enumerate().rev() {
        let id = wireguard.id().sibling(names::configs(wireguard.name(), index + 1));
        let before = stored.get(index).and_then(Option::as_ref);
        let old = before.iter().flat_map(|before| before.texts.keys());
        let removed = old
            .filter(|name| !shard.contains_key(name.as_str()))
            .map(|name| (name.clone(), Value::Null));
        let is_new = |name: &str, text: &[u8]| {
            before.and_then(|b| b.texts.get(name)).is_none_or(|old| old != text)
        };
        let written = shard
            .iter()
            .filter(|(name, text)| is_new(name, text))
            .map(|(name, text)| ((*name).to_owned(), encoded(*text)));
        let data: serde_json::Map<String, Value> = removed.chain(written).collect();
        if !data.is_empty() || before.is_none() {
            let metadata = json!({"labels": names::labels(wireguard.name()), "ownerReferences": [owner(wireguard)]});
            let answer = put(&world.requests, &id, before, metadata, data.into()).await;
            world.secrets.written(&id, answer)?;
            world.secrets.load(&wireguard.id(), [id.clone()]).await?;
        }
        places.extend(shard.keys().map(|name| ((*name).to_owned(), id.name.clone())));
    }
    Ok(places)
}

/// The network's Secrets in order, up to the last that exists or that some peer's status names.
async fn load(
    world: &mut ControllerCache,
    wireguard: &Wireguard,
    peers: &[Arc<WireguardPeer>],
) -> Result<Vec<Option<Arc<Stored>>>> {
    let prefix = format!("{}-", names::configs(wireguard.name(), 1));
    let numbers = peers
        .iter()
        .filter_map(|peer| peer.status.config_secret.as_ref()?.strip_prefix(&prefix)?.parse().ok());
    let last_named: usize = numbers.filter(|number| *number <= peers.len()).max().unwrap_or(1);
    let mut stored = Vec::new();
    loop {
        let id = wireguard.id().sibling(names::configs(wireguard.name(), stored.len() + 1));
        world.secrets.load(&wireguard.id(), [id.clone()]).await?;
        super::keys::rescue(world, &id, &owner(wireguard)).await?;
        match world.secrets.get(&id) {
            None if stored.len() >= last_named => return Ok(stored),
            found => stored.push(found.cloned()),
        }
    }
}

/// A config stays where it is while it fits. Entries of other people's are never touched.
fn arrange<'a>(
    stored: &'a [Option<Arc<Stored>>],
    configs: &[(&'a str, &'a Config)],
) -> Vec<Shard<'a>> {
    let wanted: HashMap<&str, &Config> = configs.iter().copied().collect();
    let mut unplaced: BTreeMap<&str, &[u8]> = (configs.iter())
        .filter_map(|(name, config)| {
            if let Config::Text(text) = config { Some((*name, text.as_bytes())) } else { None }
        })
        .collect();
    let mut shards: Vec<Shard<'a>> = Vec::new();
    for secret in stored {
        let (mut shard, mut ours) = (Shard::new(), Vec::new());
        for (secret, (name, text)) in
            secret.iter().flat_map(|s| s.texts.iter().map(move |entry| (s, entry)))
        {
            match wanted.get(name.as_str()) {
                Some(Config::Text(_)) => ours.push(name.as_str()),
                Some(Config::Keep) => _ = shard.insert(name, text),
                _ if !is_config(text) || secret.foreign.contains(name) => {
                    _ = shard.insert(name, text)
                }
                _ => {}
            }
        }
        let mut bytes: usize = shard.values().map(|text| text.len()).sum();
        for name in ours {
            if let Some(text) =
                unplaced.get(name).copied().filter(|text| bytes + text.len() <= SECRET_BYTES)
            {
                bytes += text.len();
                shard.extend(unplaced.remove_entry(name));
            }
        }
        shards.push(shard);
    }

    let mut costs: Vec<usize> = shards
        .iter()
        .map(|shard| shard.iter().map(|(name, text)| cost(name, text)).sum())
        .collect();
    for (name, text) in unplaced {
        let index =
            costs.iter().position(|used| used + cost(name, text) <= FILLED).unwrap_or(costs.len());
        if index == shards.len() {
            shards.push(Shard::new());
            costs.push(0);
        }
        costs[index] += cost(name, text);
        shards[index].insert(name, text);
    }
    shards
}
