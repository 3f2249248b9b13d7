//! Plans the Secrets that hold keys: those of networks and peers, and the gateways' copies.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::json;
use wgnode_api::{ObjectId, Problem, Wireguard, WireguardPeer};
use wgnode_core::keys::{GatewayKeys, PRIVATE_KEY};
use wgnode_core::resolve::{Config, Outcome, PeerOutcome, Verdict, peer_secret_name};

use super::draft::Draft;
use super::member::{Member, PEERS_IN_A_PLAN};
use crate::controller::cache::ControllerCache;
use crate::controller::request::{Kind, Request, Target, secret_value};
use crate::controller::write::{Progress, Write};
use crate::kube::names::{self, KEYS_ENTRY, KEYS_ROLE, NETWORK_ANNOTATION, ROLE_LABEL, owner};
use crate::kube::secrets::StoredSecret;

/// Returns whether the key is on its way, so that the rest of the plan should wait for it.
pub fn make_server_key(draft: &mut Draft<'_>, wireguard: &Wireguard) -> bool {
    // The Secret has no owner, so that deleting the `Wireguard` by mistake loses no key.
    let request = new_key(draft.cache, wireguard.id(), wireguard.name(), None);
    draft.add_reported(request) == Progress::Pending
}

/// A peer whose key the API server refuses to store is refused in turn, so that its status says why.
pub fn make_peer_keys(draft: &mut Draft<'_>, members: &mut [Member<'_>]) {
    let limit = draft.plan.count() + PEERS_IN_A_PLAN;
    for Member { peer, resolved, .. } in members.iter_mut().filter(|member| member.has_secrets) {
        if peer.status.accepted.is_none() {
            let id = peer.id().sibling(peer_secret_name(peer.name()));
            match draft.cache.secrets.get(&id) {
                Some(stored) if is_of_deleted_peer(stored, peer) => {
                    *resolved = awaiting_collection(&id)
                }
                _ => adopt(draft, &id, &owner(peer)),
            }
        }
        if let Verdict::NeedsKey(secret) = &resolved.outcome.verdict
            && draft.plan.count() < limit
        {
            let id = peer.id().sibling(secret);
            let request = new_key(draft.cache, id, peer.name(), Some(owner(peer)));
            if let Progress::Refused(cause) = draft.plan.add(request) {
                resolved.outcome.verdict =
                    Verdict::Refused(Problem::new("its key cannot be stored", cause));
            }
        }
    }
}

/// Whether the Secret is left from a deleted peer of the same name, whose device may be lost. A
/// restored Secret is not, and nor is one whose key the new peer's spec asks for.
fn is_of_deleted_peer(stored: &StoredSecret, peer: &WireguardPeer) -> bool {
    let key = stored.keys.get(PRIVATE_KEY).and_then(Result::ok);
    stored.has_original_owners
        && adopted_owners(stored, &owner(peer)).is_some()
        && key.is_none_or(|key| key.public_key().to_string() != peer.spec.public_key.trim())
}

fn awaiting_collection(secret: &ObjectId) -> PeerOutcome {
    let cause =
        "belongs to a deleted peer of this name; waiting for the garbage collector to delete it";
    let verdict = Verdict::Waiting(Problem::new(format!("Secret {}", secret.name), cause));
    PeerOutcome {
        outcome: Outcome { verdict, record: None, degraded: None, warnings: Vec::new() },
        key_ref: None,
        config: Config::None,
        tunnel_config: Config::None,
        doubly_assigned: None,
    }
}

fn new_key(
    cache: &ControllerCache,
    id: ObjectId,
    instance: &str,
    owner: Option<OwnerReference>,
) -> Request {
    let metadata = json!({"labels": names::labels(instance), "ownerReferences": owner.as_slice()});
    let stored = cache.secrets.get(&id);
    Request { adds_key: true, ..Request::put_secret(id, stored, metadata, json!({})) }
}

/// After a restore from a backup, a Secret's owner has the right name and a UID that no longer
/// exists, so the garbage collector is about to delete it. This passes it to the restored object.
pub fn adopt(draft: &mut Draft<'_>, id: &ObjectId, heir: &OwnerReference) {
    if let Some(stored) = draft.cache.secrets.get(id)
        && let Some(owners) = adopted_owners(stored, heir)
    {
        let patch = json!({"metadata": {"ownerReferences": owners}});
        draft.plan.add(Request::patch(Kind::Secret.named(id.clone()), stored.version, patch));
    }
}

/// The Secret's owners after [`adopt`], if that changes them.
pub fn adopted_owners(stored: &StoredSecret, heir: &OwnerReference) -> Option<Vec<OwnerReference>> {
    let mut owners = stored.owners.clone();
    let namesakes = owners.iter_mut().filter(|o| (&o.kind, &o.name) == (&heir.kind, &heir.name));
    namesakes.for_each(|owner| owner.uid.clone_from(&heir.uid));
    (owners != stored.owners).then_some(owners)
}

/// The Secret in the install namespace, the only one where gateways can read Secrets.
pub fn gateway_secret(cache: &ControllerCache, network: &ObjectId) -> ObjectId {
    ObjectId::new(&cache.options.namespace, names::gateway_secret(network))
}

pub fn parse_gateway_keys(stored: &StoredSecret) -> Option<GatewayKeys> {
    serde_json::from_slice(stored.texts.get(KEYS_ENTRY)?).ok()
}

/// The keys that gateways are yet to be given, for the writes that depend on them.
#[derive(Default)]
pub struct UncopiedKeys {
    /// `None` if the gateways' copy is up to date.
    secret: Option<Target>,
    has_server_key: bool,
    /// The peers whose preshared key is new, changed or removed.
    peers: BTreeSet<String>,
}

impl UncopiedKeys {
    /// The write to wait for before anything names the server key.
    pub fn server_key(&self) -> Option<Target> {
        self.secret.clone().filter(|_| self.has_server_key)
    }

    /// The write to wait for before the peer's record names its keys.
    pub fn of_peer(&self, name: &str) -> Option<Target> {
        self.secret.clone().filter(|_| self.has_server_key || self.peers.contains(name))
    }
}

pub fn copy_for_gateways(
    draft: &mut Draft<'_>,
    network: &ObjectId,
    copied: Option<&GatewayKeys>,
    wanted: Option<GatewayKeys>,
) -> UncopiedKeys {
    let Some(wanted) = wanted.filter(|wanted| Some(wanted) != copied) else {
        return UncopiedKeys::default();
    };
    let id = gateway_secret(draft.cache, network);
    let metadata =
        json!({"labels": {ROLE_LABEL: KEYS_ROLE}, "annotations": {NETWORK_ANNOTATION: network}});
    let data = json!({KEYS_ENTRY: secret_value(json!(wanted).to_string())});
    draft.plan.add(Request::put_secret(id.clone(), draft.cache.secrets.get(&id), metadata, data));

    let old = copied.map(|copied| &copied.preshared_keys);
    let names = wanted.preshared_keys.keys().chain(old.into_iter().flat_map(|old| old.keys()));
    let differs =
        |name: &&String| wanted.preshared_keys.get(*name) != old.and_then(|old| old.get(*name));
    UncopiedKeys {
        secret: Some(Kind::Secret.named(id)),
        has_server_key: copied.is_none_or(|copied| copied.private_key != wanted.private_key),
        peers: names.filter(differs).cloned().collect(),
    }
}

pub fn withdraw_from_gateways(draft: &mut Draft<'_>, network: &ObjectId, after: Vec<Target>) {
    let id = gateway_secret(draft.cache, network);
    let secrets = &draft.cache.secrets;
    // Once the Secret is known to be gone it is no longer used, so a deleted network costs no memory.
    let is_gone = secrets.is_known(&id) && secrets.get(&id).is_none();
    if !is_gone && draft.use_secret(id.clone()) {
        draft.plan.add(Write { after, ..Request::delete(Kind::Secret.named(id)).into() });
    }
}
