//! The route agent's copy of the cluster. It does no I/O.

use std::net::IpAddr;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Event;
use wgnode_api::{ObjectId, Wireguard};
use wgnode_core::assemble::{ClusterFacts, ClusterNode};
use wgnode_core::cluster_routes::{ClusterRoutes, RoutedNetwork};
use wgnode_core::guard::ReservedPrefix;

use crate::agent::{cluster_node, is_labelled};
use crate::kube::cache::Cache;
use crate::kube::network_lease::NetworkLease;

pub enum Change {
    Wireguard(Box<Event<Wireguard>>),
    Lease(Box<Event<Lease>>),
    Node(Box<Event<Node>>),
    DaemonSet(Box<Event<PartialObjectMeta<DaemonSet>>>),
}

#[derive(Default)]
pub struct RouteCache {
    networks: Cache<Option<RoutedNetwork>>,
    leases: Cache<Option<NetworkLease>>,
    /// Each with whether it is a gateway.
    nodes: Cache<(ClusterNode, bool)>,
    /// Whether the agent's own DaemonSet is being deleted.
    daemon_set: Cache<bool>,
}

impl RouteCache {
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Wireguard(event) => {
                self.networks.apply(*event, |one| RoutedNetwork::of(&one, &one.status.gateway));
            }
            Change::Lease(event) => _ = self.leases.apply(*event, |lease| NetworkLease::of(&lease)),
            Change::Node(event) => {
                self.nodes.apply(*event, |node| {
                    let is_gateway = node.metadata.labels.as_ref().is_some_and(is_labelled);
                    (cluster_node(node), is_gateway)
                });
            }
            Change::DaemonSet(event) => {
                self.daemon_set.apply(*event, |own| own.metadata.deletion_timestamp.is_some());
            }
        }
    }

    /// `None` until all is listed, and on a gateway, whose own agent keeps its routes. A network's Lease
    /// names a new gateway sooner than its status does, and without a controller.
    pub fn routes(&self, node: &str) -> Option<ClusterRoutes> {
        let (_, is_gateway) = self.nodes.get(&ObjectId::new("default", node))?;
        if *is_gateway || !self.networks.has_listed() || !self.leases.has_listed() {
            return None;
        }
        let with_holder = |network: &RoutedNetwork| {
            let lease = self.leases.values().flatten().find(|lease| lease.network == network.id);
            let gateway = lease.map_or(&network.gateway, |lease| &lease.term.holder).clone();
            RoutedNetwork { gateway, ..network.clone() }
        };
        Some(ClusterRoutes {
            node: node.to_owned(),
            nodes: self
                .nodes
                .iter()
                .map(|(id, (node, _))| (id.name.clone(), node.clone()))
                .collect(),
            networks: self.networks.values().flatten().map(with_holder).collect(),
        })
    }

    pub fn reserved(&self, api_server: Option<IpAddr>) -> Vec<ReservedPrefix> {
        let nodes = self.nodes.values().map(|(node, _)| node.clone()).collect();
        ClusterFacts { api_servers: api_server.into_iter().collect(), nodes, ..<_>::default() }
            .reserved()
    }

    pub fn has_lost_daemon_set(&self) -> bool {
        self.daemon_set.has_listed() && self.daemon_set.values().all(|is_deleted| *is_deleted)
    }
}
