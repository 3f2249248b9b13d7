//! Reads a Secret that holds keys or client configs.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use wgnode_core::keys::KeySecret;

use super::client::version;
use super::names::{MANAGER, OLD_MANAGER};

/// The most requests in flight for one network's Secrets and peers.
pub const REQUESTS_AT_ONCE: usize = 16;

pub struct StoredSecret {
    pub version: u64,
    pub owners: Vec<OwnerReference>,
    pub keys: KeySecret,
    /// The entries that are not keys, such as client configs.
    pub texts: BTreeMap<String, Vec<u8>>,
    /// The names in `texts` that neither wgnode nor wireguard-operator wrote.
    pub foreign: BTreeSet<String>,
}

impl StoredSecret {
    pub fn of(secret: Secret) -> Self {
        let version = version(&secret);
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
            keys,
            texts,
            foreign,
        }
    }
}
