//! Plans the Secrets that hold client configs: `<wireguard>-peer-configs`, and further ones when
//! that is full.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde_json::{Map, Value, json};
use wgnode_api::{ObjectId, Wireguard, WireguardPeer};
use wgnode_core::resolve::Config;

use super::draft::Draft;
use super::keys::adopt;
use super::member::Member;
use super::shards::{Shard, arrange};
use crate::controller::request::{Kind, Request, Target, secret_value};
use crate::controller::write::{Progress, Write};
use crate::kube::names::{self, owner};
use crate::kube::secrets::StoredSecret;

/// The API server stores and sends out a whole Secret for each write to it. So while new peers keep
/// coming, their configs wait until there are this many.
const NEW_CONFIGS_IN_A_WRITE: usize = 32;

/// Which Secret each config is in, and whether it is there yet.
#[derive(Default)]
pub struct Placement {
    secrets: Vec<ConfigSecret>,
    /// For each entry's name: its place in `secrets`, and whether the entry is yet to be written.
    entries: HashMap<String, (usize, bool)>,
}

struct ConfigSecret {
    target: Target,
    /// `None` if it needs no write.
    progress: Option<Progress>,
}

impl ConfigSecret {
    fn is_unwritable(&self) -> bool {
        matches!(self.progress, Some(Progress::Refused(_) | Progress::Failing))
    }
}

impl Placement {
    /// The name of the Secret that has the entry, or will have it.
    pub fn secret_of(&self, entry: &str) -> Option<&String> {
        self.entries.get(entry).map(|(place, _)| &self.secrets[*place].target.id.name)
    }

    /// Whether the entry cannot be stored for now. A new key must not wait for that.
    pub fn is_unwritable(&self, entry: &str) -> bool {
        self.unwritten_secret(entry).is_some_and(ConfigSecret::is_unwritable)
    }

    /// The write to wait for before a status promises the entry.
    pub fn write_of(&self, entry: &str) -> Option<Target> {
        let secret = self.unwritten_secret(entry).filter(|secret| !secret.is_unwritable())?;
        Some(secret.target.clone())
    }

    /// The writes to wait for before the network's status promises every config. One that fails
    /// is not among them: the status reports it.
    pub fn unwritten(&self) -> impl Iterator<Item = &Target> {
        let unwritten = self.secrets.iter().filter(|s| s.progress.is_some() && !s.is_unwritable());
        unwritten.map(|secret| &secret.target)
    }

    fn unwritten_secret(&self, entry: &str) -> Option<&ConfigSecret> {
        let (place, is_unwritten) = self.entries.get(entry)?;
        is_unwritten.then(|| &self.secrets[*place])
    }
}

fn secret_id(wireguard: &Wireguard, place: usize) -> ObjectId {
    wireguard.id().sibling(names::configs(wireguard.name(), place + 1))
}

/// The network's config Secrets in order, up to the last that exists or that a peer's status
/// names. `None` until they have all been read.
pub fn read<'a>(
    draft: &mut Draft<'a>,
    wireguard: &Wireguard,
    peers: &[&WireguardPeer],
) -> Option<Vec<Option<&'a StoredSecret>>> {
    let prefix = format!("{}-", names::configs(wireguard.name(), 1));
    let numbers = (peers.iter())
        .filter_map(|peer| peer.status.config_secret.as_ref()?.strip_prefix(&prefix)?.parse().ok());
    // A status can be forged, and must not make the controller read a billion Secrets.
    let last_named: usize = numbers.filter(|number| *number <= peers.len()).max().unwrap_or(1);
    let (cache, mut stored, mut are_known) = (draft.cache, Vec::new(), true);
    loop {
        let id = secret_id(wireguard, stored.len());
        are_known &= draft.use_secret(id.clone());
        match cache.secrets.get(&id) {
            None if stored.len() >= last_named => return are_known.then_some(stored),
            found => stored.push(found),
        }
    }
}

/// `server_key` is the write that gives gateways the key that these configs name. `more_are_coming`
/// is true if this plan reads or makes keys, so that the next may have more configs.
pub fn plan(
    draft: &mut Draft<'_>,
    wireguard: &Wireguard,
    stored: &[Option<&StoredSecret>],
    members: &[Member<'_>],
    server_key: &Option<Target>,
    more_are_coming: bool,
) -> Placement {
    let mut configs: Vec<(&str, &Config)> =
        members.iter().map(|member| (member.peer.name(), &member.resolved.config)).collect();
    let tunnel_configs: Vec<_> = (members.iter())
        .filter(|member| member.resolved.tunnel_config != Config::None)
        .map(|member| (names::tunnel_config(member.peer.name()), &member.resolved.tunnel_config))
        .collect();
    // A peer that is itself called `<peer>.tunnel` keeps that entry.
    let peers: HashSet<&str> = members.iter().map(|member| member.peer.name()).collect();
    let tunnel_entries = tunnel_configs.iter().map(|(name, config)| (name.as_str(), *config));
    configs.extend(tunnel_entries.filter(|(name, _)| !peers.contains(name)));
    let shards = arrange(stored, &configs);

    let mut placement = Placement::default();
    // Last to first, so that a config that moves to a later Secret is there before it leaves this.
    for (place, shard) in shards.iter().enumerate().rev() {
        let (id, before) = (secret_id(wireguard, place), stored.get(place).copied().flatten());
        let data = changed_entries(before, shard);
        let moved = data.iter().filter(|(_, value)| value.is_null());
        let mut after: Vec<Target> = (moved.filter_map(|(name, _)| placement.entries.get(name)))
            .map(|(place, _)| placement.secrets[*place].target.clone())
            .chain(server_key.clone())
            .collect();
        after.sort();
        after.dedup();
        let entry =
            |name: &&str| ((*name).to_owned(), (placement.secrets.len(), data.contains_key(*name)));
        let entries: Vec<_> = shard.keys().map(entry).collect();
        placement.entries.extend(entries);

        let only_adds = before.is_some_and(|before| {
            !data.is_empty() && data.keys().all(|name| !before.texts.contains_key(name))
        });
        let should_wait = more_are_coming && only_adds && data.len() < NEW_CONFIGS_IN_A_WRITE;
        let progress = request(wireguard, id.clone(), before, data).map(|request| {
            if should_wait {
                draft.plan.hold(request.target.clone());
                // The next plan must come even if a request for a key hangs.
                draft.plan.again_after(Duration::ZERO);
            }
            draft.add_reported(Write { after, ..request.into() })
        });
        // If this is refused, the garbage collector deletes the Secret, and it is made again.
        if progress.is_none() {
            adopt(draft, &id, &owner(wireguard));
        }
        placement.secrets.push(ConfigSecret { target: Kind::Secret.named(id), progress });
    }
    placement
}

/// The `data` of the merge patch from `before` to `shard`.
fn changed_entries(before: Option<&StoredSecret>, shard: &Shard<'_>) -> Map<String, Value> {
    let removed = (before.iter().flat_map(|before| before.texts.keys()))
        .filter(|name| !shard.contains_key(name.as_str()))
        .map(|name| (name.clone(), Value::Null));
    let is_new = |name: &str, text: &[u8]| {
        before.and_then(|before| before.texts.get(name)).is_none_or(|old| old != text)
    };
    let written = (shard.iter().filter(|(name, text)| is_new(name, text)))
        .map(|(name, text)| ((*name).to_owned(), secret_value(*text)));
    removed.chain(written).collect()
}

fn request(
    wireguard: &Wireguard,
    id: ObjectId,
    before: Option<&StoredSecret>,
    data: Map<String, Value>,
) -> Option<Request> {
    let metadata =
        json!({"labels": names::labels(wireguard.name()), "ownerReferences": [owner(wireguard)]});
    (!data.is_empty() || before.is_none())
        .then(|| Request::put_secret(id, before, metadata, data.into()))
}
