//! The network that is being moved, and its objects as they were when the command began.

use std::collections::HashMap;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::json;
use wgnode_api::{ObjectId, Problem, Wireguard, WireguardPeer};

use crate::kube::client::Requests;
use crate::kube::names::{self, MIGRATION};
use crate::kube::secrets::{REQUESTS_AT_ONCE, Stored};
use crate::kube::slices::{self, MANAGED_BY};

pub struct Subject {
    pub requests: Requests,
    pub id: ObjectId,
    pub wireguard: Wireguard,
    pub service: Option<Service>,
    pub deployment: Option<Deployment>,
}

impl Subject {
    pub async fn read(requests: Requests, id: ObjectId) -> Result<Self> {
        let missing = || format!("there is no Wireguard {id}; name its namespace with -n");
        Ok(Self {
            wireguard: requests.get(&id).await?.with_context(missing)?,
            service: requests.get(&names::service(&id)).await?,
            deployment: requests.get(&names::old_deployment(&id)).await?,
            requests,
            id,
        })
    }

    /// The same objects as they are now.
    pub async fn again(&self) -> Result<Self> {
        Self::read(self.requests.clone(), self.id.clone()).await
    }

    pub async fn peers(&self) -> Result<Vec<WireguardPeer>> {
        let mut peers = self.requests.list::<WireguardPeer>(&self.id.namespace).await?;
        peers
            .retain(|peer| peer.network() == self.id && peer.metadata.deletion_timestamp.is_none());
        Ok(peers)
    }

    /// Those of the named Secrets that exist.
    pub async fn secrets(&self, mut names: Vec<String>) -> Result<HashMap<String, Stored>> {
        names.retain(|name| Problem::unless_name("", name).is_ok());
        names.sort();
        names.dedup();
        let read = async |name: String| {
            let secret = self.requests.get::<Secret>(&self.id.sibling(&name)).await?;
            Ok(secret.map(|secret| (name, Stored::of(secret))))
        };
        let answers = futures::stream::iter(names).map(read).buffer_unordered(REQUESTS_AT_ONCE);
        answers.try_filter_map(async |found| Ok(found)).try_collect().await
    }

    /// The Service's slices whose manager is one of `managers`.
    pub async fn slices(&self, managers: &[&str]) -> Result<Vec<EndpointSlice>> {
        let mut all = self.requests.list::<EndpointSlice>(&self.id.namespace).await?;
        all.retain(|slice| {
            slices::service_of(slice) == Some(names::service(&self.id))
                && slices::label(slice, MANAGED_BY).is_some_and(|found| managers.contains(&found))
        });
        Ok(all)
    }

    pub async fn set_stage(&self, stage: Option<&str>) -> Result<()> {
        let change = json!({"metadata": {"annotations": {MIGRATION: stage}}});
        self.requests.merge::<Wireguard>(&self.id, change).await.map(drop)
    }

    pub fn command(&self) -> String {
        format!("wgnode migrate -n {} {}", self.id.namespace, self.id.name)
    }
}
