//! Reads a Secret that holds keys or client configs.

use std::collections::{BTreeMap, BTreeSet};

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use wgnode_core::keys::KeySecret;

use super::client::version;
use super::names::{MANAGER, OLD_MANAGER};

/// The most requests in flight for one network's Secrets and peers.
pub const REQUESTS_AT_ONCE: usize = 16;
/// The API server dates a new object's managed fields before admission, and the object after it.
const LONGEST_ADMISSION: SignedDuration = SignedDuration::from_secs(35);

pub struct StoredSecret {
    pub version: u64,
    pub owners: Vec<OwnerReference>,
    /// Whether wgnode or wireguard-operator set `owners` on this very object, and not on one that
    /// it is a restored copy of.
    pub has_original_owners: bool,
    pub keys: KeySecret,
    /// The entries that are not keys, such as client configs.
    pub texts: BTreeMap<String, Vec<u8>>,
    /// The names in `texts` that neither wgnode nor wireguard-operator wrote.
    pub foreign: BTreeSet<String>,
}

impl StoredSecret {
    pub fn of(secret: Secret) -> Self {
        let (version, has_original_owners) =
            (version(&secret), has_original_owners(&secret.metadata));
        let mut texts: BTreeMap<String, Vec<u8>> = secret
            .data
            .unwrap_or_default()
            .into_iter()
            .map(|(name, value)| (name, value.0))
            .collect();
        let keys = KeySecret::parse(&texts);
        texts.retain(|name, _| !matches!(keys.get(name), Some(Ok(_))));
        let others = secret
            .metadata
            .managed_fields
            .into_iter()
            .flatten()
            .filter(|fields| !matches!(fields.manager.as_deref(), Some(MANAGER | OLD_MANAGER)));
        let written = others
            .filter_map(|fields| fields.fields_v1?.0.get("f:data")?.as_object().cloned())
            .flatten();
        let foreign = written.filter_map(|(field, _)| Some(field.strip_prefix("f:")?.to_owned()));
        let foreign = foreign.filter(|name| texts.contains_key(name)).collect();
        Self {
            version,
            owners: secret.metadata.owner_references.unwrap_or_default(),
            has_original_owners,
            keys,
            texts,
            foreign,
        }
    }
}

/// A restore either drops the managed fields, or keeps their time, which is then before the object's.
fn has_original_owners(metadata: &ObjectMeta) -> bool {
    metadata.managed_fields.iter().flatten().any(|entry| {
        let times = entry.time.as_ref().zip(metadata.creation_timestamp.as_ref());
        let fields = entry.fields_v1.as_ref();
        matches!(entry.manager.as_deref(), Some(MANAGER | OLD_MANAGER))
            && fields.is_some_and(|all| all.0.pointer("/f:metadata/f:ownerReferences").is_some())
            && times
                .is_none_or(|(set, created)| set.0.duration_until(created.0) <= LONGEST_ADMISSION)
    })
}
