//! The network that is being migrated, and the requests that read its objects.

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
use crate::kube::secrets::{REQUESTS_AT_ONCE, StoredSecret};
use crate::kube::slices::{self, MANAGED_BY};

/// The network's objects at the time of [`Network::read`].
pub struct Network {
    pub id: ObjectId,
    pub wireguard: Wireguard,
    pub service: Option<Service>,
    /// The Deployment of wireguard-operator's VPN pod.
    pub deployment: Option<Deployment>,
}

impl Network {
    pub async fn read(requests: &Requests, id: ObjectId) -> Result<Self> {
        let missing = || format!("there is no Wireguard {id}; name its namespace with -n");
        Ok(Self {
            wireguard: requests.get(&id).await?.with_context(missing)?,
            service: requests.get(&names::service(&id)).await?,
            deployment: requests.get(&names::old_deployment(&id)).await?,
            id,
        })
    }

    /// Reads the same objects again.
    pub async fn reload(&self, requests: &Requests) -> Result<Self> {
        Self::read(requests, self.id.clone()).await
    }

    pub async fn peers(&self, requests: &Requests) -> Result<Vec<WireguardPeer>> {
        let mut peers = requests.list::<WireguardPeer>(&self.id.namespace).await?;
        peers
            .retain(|peer| peer.network() == self.id && peer.metadata.deletion_timestamp.is_none());
        Ok(peers)
    }

    /// Reads the named Secrets. One that is missing or has an invalid name is left out.
    pub async fn secrets(
        &self,
        requests: &Requests,
        mut names: Vec<String>,
    ) -> Result<HashMap<String, StoredSecret>> {
        names.retain(|name| Problem::unless_name("", name).is_ok());
        names.sort();
        names.dedup();
        let read = async |name: String| {
            let secret = requests.get::<Secret>(&self.id.sibling(&name)).await?;
            Ok(secret.map(|secret| (name, StoredSecret::of(secret))))
        };
        let answers = futures::stream::iter(names).map(read).buffer_unordered(REQUESTS_AT_ONCE);
        answers.try_filter_map(async |found| Ok(found)).try_collect().await
    }

    /// The Service's EndpointSlices whose `managed-by` label is one of `managers`.
    pub async fn slices(
        &self,
        requests: &Requests,
        managers: &[&str],
    ) -> Result<Vec<EndpointSlice>> {
        let mut all = requests.list::<EndpointSlice>(&self.id.namespace).await?;
        all.retain(|slice| {
            slices::service_of(slice) == Some(names::service(&self.id))
                && slices::label(slice, MANAGED_BY).is_some_and(|found| managers.contains(&found))
        });
        Ok(all)
    }

    /// Sets or removes the annotation that tells the controller how far the migration is.
    pub async fn set_stage(&self, requests: &Requests, stage: Option<&str>) -> Result<()> {
        let change = json!({"metadata": {"annotations": {MIGRATION: stage}}});
        requests.merge::<Wireguard>(&self.id, change).await.map(drop)
    }

    /// The command line that migrates this network, for messages.
    pub fn command(&self) -> String {
        format!("wgnode migrate -n {} {}", self.id.namespace, self.id.name)
    }
}

#[cfg(test)]
impl Network {
    /// `default/office` with the default settings, and its LoadBalancer Service.
    pub fn example() -> Self {
        use crate::admin::fixtures::object;
        let spec = json!({"type": "LoadBalancer", "ports": [{"protocol": "UDP", "port": 51820}]});
        Self {
            id: ObjectId::new("default", "office"),
            wireguard: object("default/office", json!({})),
            service: Some(object("default/office-svc", json!({"spec": spec}))),
            deployment: None,
        }
    }
}
