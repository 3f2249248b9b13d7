//! The portal's copy of the cluster's networks, peers, blocks and gateways.

use futures::StreamExt;
use futures::stream::{BoxStream, select_all};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::runtime::watcher::Event;
use wgnode_api::{Account, BlockSpec, Wireguard, WireguardBlock, WireguardPeer, WireguardStatus};

use super::config::Config;
use super::device::Device;
use crate::kube::cache::Cache;
use crate::kube::client::Requests;
use crate::kube::clock::Now;
use crate::kube::leases::Leases;
use crate::kube::people::marks::Origin;
use crate::kube::watch::{Selection, watch};

pub enum Change {
    Network(Box<Event<Wireguard>>),
    Peer(Box<Event<WireguardPeer>>),
    Block(Box<Event<WireguardBlock>>),
    Lease(Box<Event<Lease>>),
}

pub fn changes(requests: &Requests, install: &str) -> BoxStream<'static, Change> {
    let client = || requests.0.clone();
    select_all([
        watch(Api::all(client()), Selection::all()).map(Box::new).map(Change::Network).boxed(),
        watch(Api::all(client()), Selection::all()).map(Box::new).map(Change::Peer).boxed(),
        watch(Api::all(client()), Selection::all().urgent())
            .map(Box::new)
            .map(Change::Block)
            .boxed(),
        watch(requests.api(install), Leases::selection()).map(Box::new).map(Change::Lease).boxed(),
    ])
    .boxed()
}

#[derive(Default)]
pub struct PortalCache {
    pub networks: Cache<WireguardStatus>,
    pub devices: Cache<Device>,
    blocks: Cache<BlockSpec>,
    pub leases: Leases,
}

impl PortalCache {
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Network(event) => drop(self.networks.apply(*event, |network| network.status)),
            Change::Peer(event) => drop(self.devices.apply(*event, Device::of)),
            Change::Block(event) => drop(self.blocks.apply(*event, |block| block.spec)),
            Change::Lease(event) => drop(self.leases.apply(*event, Now::read())),
        }
    }

    pub fn has_listed(&self) -> bool {
        self.networks.has_listed()
            && self.devices.has_listed()
            && self.blocks.has_listed()
            && self.leases.gateways.has_listed()
    }

    /// Only the portal's own namespaces count, or any tenant could block the administrators.
    pub fn blocks<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = &'a BlockSpec> {
        config.namespaces().into_iter().flat_map(|namespace| self.blocks.in_namespace(namespace))
    }

    /// Likewise, or a tenant could put a peer on someone's page.
    pub fn devices_in<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = &'a Device> {
        config.namespaces().into_iter().flat_map(|namespace| self.devices.in_namespace(namespace))
    }

    pub fn devices_of<'a>(
        &'a self,
        config: &'a Config,
        account: &'a Account,
    ) -> impl Iterator<Item = &'a Device> {
        self.devices_in(config).filter(|device| device.is_enrolled_by(account))
    }

    /// The devices that a block covers, and that are still to be revoked.
    pub fn blocked_devices<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = &'a Device> {
        let blocks: Vec<&BlockSpec> = self.blocks(config).collect();
        self.devices_in(config)
            .filter(|device| device.origin != Origin::Manifest && !device.is_revoked())
            .filter(move |device| {
                blocks.iter().any(|block| block.covers(&device.owner, device.account.as_ref()))
            })
    }
}
