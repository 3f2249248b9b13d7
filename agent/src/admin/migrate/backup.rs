//! The old Deployment and the Service's selector, which a rollback restores. They are kept in a
//! ConfigMap that the `Wireguard` owns.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::json;
use wgnode_api::ObjectId;

use super::network::Network;
use crate::kube::client::Requests;
use crate::kube::names::{self, owner};
use crate::kube::services::selector;

const ENTRY: &str = "rollback.json";

#[derive(Serialize, Deserialize)]
pub struct Backup {
    pub deployment: Deployment,
    pub selector: BTreeMap<String, String>,
}

impl Backup {
    pub fn id(network: &ObjectId) -> ObjectId {
        network.sibling(format!("{}-rollback", network.name))
    }

    /// Returns `None` if the old Deployment is gone. What the API server fills in is left out, so that
    /// the Deployment can be created again.
    pub fn of(network: &Network) -> Option<Self> {
        let Deployment { metadata, spec, .. } = network.deployment.clone()?;
        let ObjectMeta { namespace, name, labels, annotations, .. } = metadata;
        let metadata = ObjectMeta { namespace, name, labels, annotations, ..ObjectMeta::default() };
        let selector = network.service.as_ref().and_then(selector).cloned();
        Some(Self {
            deployment: Deployment { metadata, spec, status: None },
            selector: selector.unwrap_or_else(|| names::labels(&network.id.name)),
        })
    }

    pub async fn load(requests: &Requests, network: &Network) -> Result<Option<Self>> {
        let id = Self::id(&network.id);
        let map = requests.get::<ConfigMap>(&id).await?;
        let text = map.and_then(|map| map.data?.remove(ENTRY));
        let parsed = text.map(|text| serde_json::from_str(&text)).transpose();
        parsed.with_context(|| format!("ConfigMap {id}, entry {ENTRY}, is damaged"))
    }

    pub async fn store(&self, requests: &Requests, network: &Network) -> Result<()> {
        let id = Self::id(&network.id);
        let data = json!({ENTRY: serde_json::to_string(self)?});
        if let Some(existing) = requests.get::<ConfigMap>(&id).await? {
            return requests.patch(&existing, json!({"data": data})).await.map(drop);
        }
        let metadata = json!({
            "namespace": id.namespace,
            "name": id.name,
            "labels": names::labels(&network.id.name),
            "ownerReferences": [owner(&network.wireguard)],
        });
        let new: ConfigMap = serde_json::from_value(json!({"metadata": metadata, "data": data}))?;
        requests.create(&new).await.map(drop)
    }
}
