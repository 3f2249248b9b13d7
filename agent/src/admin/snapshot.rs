//! Reads all that the controller's and the gateways' verdicts on a manifest depend on, but Secrets.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Service};
use kube::Api;
use kube::api::ListParams;
use wgnode_api::ObjectId;
use wgnode_api::manifest::Manifest;

use super::lookup::Cluster;
use crate::kube::client::{Kind, Namespaced, list};
use crate::kube::cluster_addresses::{api_servers, cluster_ips, service_ranges};
use crate::kube::install::{CONTROLLER_LEASE, InstallSettings};
use crate::kube::names;

#[derive(Default)]
pub struct Snapshot {
    /// The networks, peers and policies, with their status, and the addresses of Services.
    pub objects: Manifest,
    /// The Services that exist under the names that the manifest's networks need.
    pub services: Vec<Service>,
    pub nodes: Vec<Node>,
    pub service_ranges: Vec<IpNetwork>,
    pub api_servers: Vec<IpAddr>,
    pub install: Option<InstallSettings>,
    /// What could not be read, each with the cause. A user may have access to one namespace only.
    pub gaps: Vec<String>,
}

impl Snapshot {
    fn or_gap<T: Default>(&mut self, what: &str, read: Result<T>) -> T {
        read.unwrap_or_else(|error| {
            self.gaps.push(format!("{what}: {error:#}"));
            T::default()
        })
    }
}

impl Cluster {
    /// Fails unless the networks and peers of `namespaces` can be read.
    pub async fn snapshot(
        &self,
        namespaces: &BTreeSet<String>,
        networks: &[ObjectId],
    ) -> Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        match tokio::try_join!(self.all(), self.all()) {
            Ok(all) => (snapshot.objects.wireguards, snapshot.objects.peers) = all,
            Err(error) => {
                snapshot.gaps.push(format!("other namespaces: {error:#}"));
                for namespace in namespaces {
                    snapshot.objects.wireguards.extend(self.requests.list(namespace).await?);
                    snapshot.objects.peers.extend(self.requests.list(namespace).await?);
                }
            }
        }
        let (policies, services) =
            tokio::join!(self.within_reach(namespaces), self.within_reach(namespaces));
        snapshot.objects.policies = snapshot.or_gap("the policies", policies);
        let services: Vec<Service> = snapshot.or_gap("the Services that rules name", services);
        let addresses = |service: Service| (ObjectId::of(&service.metadata), cluster_ips(service));
        snapshot.objects.services = services.into_iter().map(addresses).collect();
        for network in networks {
            let service = self.requests.get(&names::service(network)).await;
            let service = snapshot.or_gap("an existing Service", service);
            snapshot.services.extend(service);
        }
        snapshot.nodes = snapshot.or_gap("the nodes' addresses", self.all().await);
        let ranges = service_ranges(&self.requests).await.context("cannot list servicecidrs");
        snapshot.service_ranges = snapshot.or_gap("the Service ranges", ranges);
        let slice = self.requests.get(&ObjectId::new("default", "kubernetes")).await;
        let addresses = slice.map(|slice| slice.map(api_servers).unwrap_or_default());
        snapshot.api_servers = snapshot.or_gap("the API servers' addresses", addresses);
        snapshot.install = snapshot.or_gap("the install settings", self.install().await.map(Some));
        Ok(snapshot)
    }

    /// The objects of the whole cluster, or else those of `namespaces`.
    async fn within_reach<K: Namespaced>(&self, namespaces: &BTreeSet<String>) -> Result<Vec<K>> {
        if let Ok(all) = self.all().await {
            return Ok(all);
        }
        let lists = namespaces.iter().map(|namespace| self.requests.list(namespace));
        Ok(futures::future::try_join_all(lists).await?.concat())
    }

    async fn all<K: Kind>(&self) -> Result<Vec<K>> {
        list(Api::all(self.requests.0.clone()), ListParams::default()).await
    }

    /// Any tenant can make a Lease of that name, so other namespaces are searched only second.
    async fn install(&self) -> Result<InstallSettings> {
        let usual = ObjectId::new(names::install_namespace(), CONTROLLER_LEASE);
        let leases: Vec<Lease> = match self.requests.get(&usual).await {
            Ok(Some(lease)) => vec![lease],
            _ => {
                let named =
                    ListParams::default().fields(&format!("metadata.name={CONTROLLER_LEASE}"));
                list(Api::all(self.requests.0.clone()), named).await?
            }
        };
        leases.iter().find_map(InstallSettings::of).context("no controller has published them")
    }
}
