//! The networks, their Services and their gateways: all that choosing a gateway needs.

use std::net::IpAddr;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::core::PartialObjectMeta;
use wgnode_api::{ObjectId, Wireguard};

use super::labelled::LabelledCache;
use super::watches::Change;
use crate::controller::request::{Kind, Object, Request, Target};
use crate::kube::cache::Cache;
use crate::kube::client::version;
use crate::kube::clock::Now;
use crate::kube::leases::Leases;
use crate::kube::names::{self, CUTTING_OVER, PREPARING, ROLLED_BACK};
use crate::kube::services::{applied, is_taken};
use crate::kube::slices::{MANAGED_BY, label, ready_endpoints, service_of};

/// An address that a Service leads to, with its node.
pub type Endpoint = (IpAddr, Option<String>);

pub struct CachedDeployment {
    pub version: u64,
    /// On a tunnel of ours, the hash of the pod spec that was last written.
    pub applied: Option<String>,
}

impl CachedDeployment {
    fn of(deployment: PartialObjectMeta<Deployment>) -> Self {
        Self { version: version(&deployment), applied: applied(&deployment.metadata).cloned() }
    }
}

/// Who serves a network's clients.
#[derive(Clone, Copy)]
pub enum Ownership<'a> {
    /// The `Wireguard` does not exist, or is being deleted.
    Nobody,
    /// wireguard-operator's pod does, and wgnode leaves the network alone.
    OldOperator(&'a Wireguard),
    /// `wgnode migrate` has gateways programmed, while the Service still leads to the old pod.
    Migrating(&'a Wireguard),
    Wgnode(&'a Wireguard),
}

#[derive(Default)]
pub struct NetworkCache {
    pub wireguards: Cache<Wireguard>,
    pub services: LabelledCache<Service>,
    pub slices: LabelledCache<EndpointSlice>,
    /// wireguard-operator's Deployments, and those of our tunnels.
    pub deployments: LabelledCache<CachedDeployment>,
    pub leases: Leases,
}

impl NetworkCache {
    pub fn new(install_namespace: &str) -> Self {
        Self { leases: Leases::new(install_namespace), ..Self::default() }
    }

    pub fn has_listed(&self) -> bool {
        self.wireguards.has_listed()
            && self.services.watched.has_listed()
            && self.slices.watched.has_listed()
            && self.deployments.watched.has_listed()
            && self.leases.gateways.has_listed()
    }

    /// Returns the networks that the change affects.
    pub fn apply(&mut self, change: Change, now: Now) -> Vec<ObjectId> {
        match change {
            Change::Wireguard(event) => {
                let changed = self.wireguards.apply(*event, slim).into_iter();
                changed.map(|(id, _)| self.note_network(id)).collect()
            }
            Change::Service(event) => {
                let changed = self.services.apply(*event, |service| service);
                changed.iter().filter_map(|(id, _)| names::network_of(id)).collect()
            }
            Change::Slice(event) => (self.slices.apply(*event, |slice| slice).iter())
                .flat_map(|(id, before)| before.iter().chain(self.slices.watched.get(id)))
                .filter_map(|slice| names::network_of(&service_of(slice)?))
                .collect(),
            Change::Deployment(event) => {
                let changed = self.deployments.apply(*event, CachedDeployment::of);
                changed.iter().filter_map(|(id, _)| names::network_of(id)).collect()
            }
            Change::Lease(event) => self.leases.apply(*event, now),
            Change::Tick => {
                self.services.drop_old_lookups(now.instant);
                self.slices.drop_old_lookups(now.instant);
                self.deployments.drop_old_lookups(now.instant);
                let has_changed = self.leases.gateways.tick(now.instant);
                self.all_if(has_changed)
            }
            Change::Peer(_)
            | Change::Policy(_)
            | Change::Secret(_)
            | Change::ClusterIps(_)
            | Change::Dns(_)
            | Change::Node(_) => Vec::new(),
        }
    }

    fn note_network(&mut self, id: ObjectId) -> ObjectId {
        self.leases.gateways.note_network(&id, self.wireguards.get(&id));
        id
    }

    /// Takes in the answer to a request, so that the next plan need not wait for the watch.
    pub fn store_answer(&mut self, request: &Request, object: Option<Object>, now: Now) {
        let now = now.instant;
        match (request.target.kind, object) {
            (_, Some(Object::Wireguard(found))) => {
                self.wireguards.remember(*found, slim);
                self.note_network(request.target.id.clone());
            }
            (_, Some(Object::Service(found))) => {
                self.services.store_answer(request, Some(*found), |service| service, now);
            }
            (_, Some(Object::Slice(found))) => {
                self.slices.store_answer(request, Some(*found), |slice| slice, now);
            }
            (_, Some(Object::Deployment(found))) => {
                self.deployments.store_answer(request, Some(*found), CachedDeployment::of, now);
            }
            (_, Some(Object::Lease(found))) => self.leases.remember(*found),
            (Kind::Lease, None) => self.leases.forget(request.target.id.clone()),
            (Kind::Service, None) => self.services.store_answer(request, None, |none| none, now),
            (Kind::EndpointSlice, None) => {
                self.slices.store_answer(request, None, |none| none, now);
            }
            (Kind::Deployment, None) => {
                self.deployments.store_answer(request, None, CachedDeployment::of, now);
            }
            _ => {}
        }
    }

    pub fn forget_lookup(&mut self, Target { kind, id }: &Target) {
        match kind {
            Kind::Service => self.services.forget_lookup(id),
            Kind::EndpointSlice => self.slices.forget_lookup(id),
            Kind::Deployment => self.deployments.forget_lookup(id),
            _ => {}
        }
    }

    /// Every network if `is_affected`, and else none.
    pub fn all_if(&self, is_affected: bool) -> Vec<ObjectId> {
        self.wireguards.iter().filter(|_| is_affected).map(|(id, _)| id.clone()).collect()
    }

    pub fn ownership(&self, network: &ObjectId) -> Ownership<'_> {
        let found = self.wireguards.get(network);
        let Some(wireguard) = found.filter(|found| found.metadata.deletion_timestamp.is_none())
        else {
            return Ownership::Nobody;
        };
        // Once the Service is ours, an old Deployment serves no one. Its deletion may be on its way
        // to this cache, or the old operator may have made it again.
        let has_old_pod = self.deployments.watched.get(&names::old_deployment(network)).is_some()
            && !self.services.watched.get(&names::service(network)).is_some_and(is_taken);
        match names::migration(wireguard) {
            Some(PREPARING) => Ownership::Migrating(wireguard),
            Some(CUTTING_OVER) => Ownership::Wgnode(wireguard),
            Some(ROLLED_BACK) => Ownership::OldOperator(wireguard),
            _ if has_old_pod => Ownership::OldOperator(wireguard),
            _ => Ownership::Wgnode(wireguard),
        }
    }

    /// The Service's slices that one of `managers` keeps.
    pub fn slices_of<'a>(
        &'a self,
        service: &'a ObjectId,
        managers: &'a [&str],
    ) -> impl Iterator<Item = &'a EndpointSlice> {
        self.slices.watched.in_namespace(&service.namespace).filter(move |slice| {
            service_of(slice).as_ref() == Some(service)
                && label(slice, MANAGED_BY).is_some_and(|manager| managers.contains(&manager))
        })
    }

    /// The ready endpoints in those slices, in order.
    pub fn endpoints(&self, service: &ObjectId, managers: &[&str]) -> Vec<Endpoint> {
        let mut found: Vec<_> =
            self.slices_of(service, managers).flat_map(ready_endpoints).collect();
        found.sort();
        found.dedup();
        found
    }
}

fn slim(mut wireguard: Wireguard) -> Wireguard {
    wireguard.metadata.managed_fields = None;
    wireguard
}
