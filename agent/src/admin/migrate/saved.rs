//! What a rollback needs, kept in a ConfigMap that goes with the `Wireguard`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::json;
use wgnode_api::ObjectId;

use super::subject::Subject;
use crate::kube::names;
use crate::kube::names::owner;
use crate::kube::services::selector;

const ENTRY: &str = "rollback.json";

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub deployment: Deployment,
    pub selector: BTreeMap<String, String>,
}

impl Saved {
    pub fn id(network: &ObjectId) -> ObjectId {
        network.sibling(format!("{}-rollback", network.name))
    }

    /// `None` if the old Deployment is gone.
    pub fn of(subject: &Subject) -> Option<Self> {
        let Deployment { metadata, spec, .. } = subject.deployment.clone()?;
        let ObjectMeta { namespace, name, labels, annotations, .. } = metadata;
        let metadata = ObjectMeta { namespace, name, labels, annotations, ..ObjectMeta::default() };
        let selector = subject.service.as_ref().and_then(selector).cloned();
        Some(Self {
            deployment: Deployment { metadata, spec, status: None },
            selector: selector.unwrap_or_else(|| names::labels(&subject.id.name)),
        })
    }

    pub async fn load(subject: &Subject) -> Result<Option<Self>> {
        let id = Self::id(&subject.id);
        let map = subject.requests.get::<ConfigMap>(&id).await?;
        let text = map.and_then(|map| map.data?.remove(ENTRY));
        let parsed = text.map(|text| serde_json::from_str(&text)).transpose();
        parsed.with_context(|| format!("ConfigMap {id}, entry {ENTRY}, is damaged"))
    }

    pub async fn store(&self, subject: &Subject) -> Result<()> {
        let (requests, id) = (&subject.requests, Self::id(&subject.id));
        let data = json!({ENTRY: serde_json::to_string(self)?});
        if let Some(existing) = requests.get::<ConfigMap>(&id).await? {
            return requests.patch(&existing, json!({"data": data})).await.map(drop);
        }
        let metadata = json!({
            "namespace": id.namespace,
            "name": id.name,
            "labels": names::labels(&subject.id.name),
            "ownerReferences": [owner(&subject.wireguard)],
        });
        let new: ConfigMap = serde_json::from_value(json!({"metadata": metadata, "data": data}))?;
        requests.create(&new).await.map(drop)
    }
}
