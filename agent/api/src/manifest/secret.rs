//! Secrets in manifest files, which hold keys when there is no API server.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::ByteString;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use crate::object::ObjectId;

/// A Secret in a manifest, with `stringData` laid over `data` as the API server does.
#[derive(Clone)]
pub struct Secret {
    pub id: ObjectId,
    pub entries: BTreeMap<String, Vec<u8>>,
}

impl Secret {
    /// An entry that cannot be decoded reads as empty. It is then reported as a damaged key by the
    /// object that uses it, and a Secret that nothing uses cannot fail the file.
    pub(super) fn read(metadata: &ObjectMeta, document: &Value) -> Self {
        let section = |name: &str| document[name].as_object().into_iter().flatten();
        let encoded = section("data").map(|(name, value)| {
            let value = Value::from(value.as_str().unwrap_or_default().replace(['\r', '\n'], ""));
            (name.clone(), ByteString::deserialize(value).unwrap_or_default().0)
        });
        let plain = section("stringData")
            .map(|(name, value)| (name.clone(), value.as_str().unwrap_or_default().into()));
        Self { id: ObjectId::of(metadata), entries: encoded.chain(plain).collect() }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").field("id", &self.id).finish_non_exhaustive()
    }
}
