//! Plans the Secrets that hold keys: those of networks and peers, and the gateways' copies.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::json;
use wgnode_api::{ObjectId, PeerRecord, Problem, Wireguard, WireguardPeer};
use wgnode_core::keys::{GatewayKeys, PRIVATE_KEY};
use wgnode_core::resolve::{Config, Outcome, PeerOutcome, Verdict, peer_secret_name};

use super::draft::Draft;
use super::member::{Member, PEERS_IN_A_PLAN};
use crate::controller::cache::ControllerCache;
use crate::controller::request::{Kind, Request, Target, secret_value};
use crate::controller::write::{Progress, Write};
use crate::kube::names::{self, KEYS_ENTRY, KEYS_ROLE, NETWORK_ANNOTATION, ROLE_LABEL, owner};
use crate::kube::secrets::StoredSecret;

/// What a preshared key takes in the gateways' Secret, besides its peer's name.
const PRESHARED_KEY_BYTES: usize = 50;
/// A Secret holds 1 MiB.
const MOST_PRESHARED_BYTES: usize = (1 << 20) - 1024;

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
        let id = peer.id().sibling(peer_secret_name(peer.name()));
        let is_new = peer.status.accepted.is_none();
        let stored = draft.cache.secrets.get(&id);
        if is_new && stored.is_some_and(|stored| is_of_deleted_peer(stored, peer)) {
            *resolved = off_the_gateways(peer, awaiting_collection(&id));
        } else if stored.is_some_and(|stored| has_former_owner(stored, peer))
            && let Some(cause) = adopt(draft, &id, &owner(peer))
        {
            let cause =
                format!("remove its ownerReferences, or the garbage collector deletes it: {cause}");
            resolved.outcome.warnings.push(Problem::new(format!("Secret {}", id.name), cause));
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

/// Whether the Secret has an owner of the peer's name that is not the peer.
fn has_former_owner(stored: &StoredSecret, peer: &WireguardPeer) -> bool {
    let uid = peer.metadata.uid.as_ref();
    stored.owners.iter().any(|owner| owner.name == peer.name() && Some(&owner.uid) != uid)
}

fn awaiting_collection(secret: &ObjectId) -> Verdict {
    let cause =
        "belongs to a deleted peer of this name; waiting for the garbage collector to delete it";
    Verdict::Waiting(Problem::new(format!("Secret {}", secret.name), cause))
}

/// Takes the new preshared keys out that would not fit the gateways' Secret, and refuses their peers.
pub fn refuse_beyond_capacity(
    wanted: &mut GatewayKeys,
    copied: Option<&GatewayKeys>,
    members: &mut [Member<'_>],
) {
    let size = |name: &str| name.len() + PRESHARED_KEY_BYTES;
    let mut bytes: usize = wanted.preshared_keys.keys().map(|name| size(name)).sum();
    // The youngest peers go first.
    for Member { peer, resolved, .. } in members.iter_mut().rev() {
        let is_new =
            || copied.is_none_or(|copied| !copied.preshared_keys.contains_key(peer.name()));
        if bytes > MOST_PRESHARED_BYTES
            && is_new()
            && wanted.preshared_keys.remove(peer.name()).is_some()
        {
            bytes -= size(peer.name());
            let cause = "the network's preshared keys have filled the gateways' Secret; use another network";
            *resolved =
                off_the_gateways(peer, Verdict::Refused(Problem::new("its presharedKey", cause)));
        }
    }
}

/// The peer keeps what it holds, as one that the resolver refuses does.
fn off_the_gateways(peer: &WireguardPeer, verdict: Verdict) -> PeerOutcome {
    let record =
        peer.status.accepted.clone().map(|record| PeerRecord { suspended: true, ..record });
    let config = || if peer.status.accepted.is_some() { Config::Keep } else { Config::None };
    PeerOutcome {
        outcome: Outcome { verdict, record, degraded: None, warnings: Vec::new() },
        key_ref: None,
        config: config(),
        tunnel_config: config(),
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
///
/// Returns why the API server refuses that. OpenShift's does, to anyone who may not delete the Secret.
pub fn adopt(draft: &mut Draft<'_>, id: &ObjectId, heir: &OwnerReference) -> Option<String> {
    let stored = draft.cache.secrets.get(id)?;
    let patch = json!({"metadata": {"ownerReferences": adopted_owners(stored, heir)?}});
    let target = Kind::Secret.named(id.clone());
    let Progress::Refused(cause) =
        draft.plan.add(Request::patch(target.clone(), stored.version, patch))
    else {
        return None;
    };
    draft.plan.release(&target);
    Some(cause)
}

/// The Secret's owners after [`adopt`], if that changes them.
fn adopted_owners(stored: &StoredSecret, heir: &OwnerReference) -> Option<Vec<OwnerReference>> {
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

#[cfg(test)]
mod tests {
    use wgnode_core::keys::SecretKey;

    use super::*;

    #[test]
    fn only_the_youngest_new_preshared_keys_are_refused_and_the_rest_fit_a_secret() {
        let key = || SecretKey::from_entropy([1; 32]);
        let name = |number: usize| format!("{number:0>200}");
        let keys = |numbers: std::ops::Range<usize>| GatewayKeys {
            private_key: key(),
            preshared_keys: numbers.map(|number| (name(number), key())).collect(),
        };
        let peer = |number| json!({"metadata": {"name": name(number)}, "spec": {}});
        let peers: Vec<WireguardPeer> =
            (0..4200).map(|number| serde_json::from_value(peer(number)).unwrap()).collect();
        let accepted = |peer| Member::new(peer, off_the_gateways(peer, Verdict::Accepted), true);
        let mut members: Vec<_> = peers.iter().map(accepted).collect();

        let mut wanted = keys(0..4200);
        refuse_beyond_capacity(&mut wanted, Some(&keys(4198..4200)), &mut members);
        let refused =
            (0..4200).filter(|n| members[*n].resolved.outcome.verdict != Verdict::Accepted);
        assert!(refused.eq(4188..4198));
        assert!((1_040_000..1 << 20).contains(&json!(wanted).to_string().len()));
    }
}
