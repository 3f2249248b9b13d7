//! The controller's copy of the cluster, and which networks each change concerns.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{BoxStream, StreamExt};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::{Config, Event};
use wgnode_api::{Object, ObjectId, Spec, Wireguard, WireguardPeer};

use super::Options;
use super::events::Events;
use super::gateways::Gateways;
use super::queue::Queue;
use super::secrets::Secrets;
use crate::kube::cache::{Cache, labelled, named, watch};
use crate::kube::client::{Kind, Requests};
use crate::kube::names::{self, APP_SELECTOR, GATEWAY_ROLE, KEYS_ROLE, ROLE_LABEL};
use crate::kube::nodes::NodeAddresses;

const TICK: Duration = Duration::from_millis(500);

pub enum Change {
    Wireguard(Box<Event<Wireguard>>),
    Peer(Box<Event<WireguardPeer>>),
    Secret(Box<Event<PartialObjectMeta<Secret>>>),
    Service(Box<Event<Service>>),
    Slice(Box<Event<EndpointSlice>>),
    Deployment(Box<Event<PartialObjectMeta<Deployment>>>),
    Dns(Box<Event<Service>>),
    Node(Box<Event<Node>>),
    Lease(Box<Event<Lease>>),
    Tick,
}

pub fn changes(requests: &Requests, namespace: &str) -> BoxStream<'static, Change> {
    fn all<K: Kind>(
        requests: &Requests,
        config: Config,
        wrap: fn(Box<Event<K>>) -> Change,
    ) -> BoxStream<'static, Change> {
        watch(Api::all(requests.0.clone()), config).map(Box::new).map(wrap).boxed()
    }
    let leases = watch(requests.api(namespace), labelled(&names::role_selector(GATEWAY_ROLE)));
    let ticks = futures::stream::repeat(()).then(|()| tokio::time::sleep(TICK));
    futures::stream::select_all([
        all(requests, Config::default(), Change::Wireguard),
        all(requests, Config::default(), Change::Peer),
        all(requests, Config::default(), |event| Change::Secret(bare(event))),
        all(requests, labelled(APP_SELECTOR), Change::Service),
        all(requests, labelled(APP_SELECTOR), Change::Slice),
        all(requests, labelled(APP_SELECTOR), Change::Deployment),
        all(requests, Config::default(), Change::Node),
        watch(requests.api("kube-system"), named("kube-dns"))
            .map(Box::new)
            .map(Change::Dns)
            .boxed(),
        leases.map(Box::new).map(Change::Lease).boxed(),
        ticks.map(|()| Change::Tick).boxed(),
    ])
    .boxed()
}

/// Secrets of others may wait in their thousands, and kubectl copies one whole into an annotation.
fn bare(mut event: Box<Event<PartialObjectMeta<Secret>>>) -> Box<Event<PartialObjectMeta<Secret>>> {
    if let Event::Apply(secret) | Event::InitApply(secret) | Event::Delete(secret) = &mut *event {
        let metadata = &mut secret.metadata;
        metadata.managed_fields = None;
        metadata.labels.take_if(|all| !all.contains_key(ROLE_LABEL));
        metadata.annotations.take_if(|all| !all.contains_key(super::keys::NETWORK));
    }
    event
}

pub struct ControllerCache {
    pub requests: Requests,
    pub options: Options,
    pub events: Events,
    pub wireguards: Cache<Arc<Wireguard>>,
    pub peers: Cache<Arc<WireguardPeer>>,
    pub secrets: Secrets,
    pub services: Cache<Service>,
    pub slices: Cache<EndpointSlice>,
    /// wireguard-operator's, and our tunnels with the note of what was last asked of them.
    pub deployments: Cache<Option<String>>,
    pub dns: Cache<Option<IpAddr>>,
    pub nodes: Cache<NodeAddresses>,
    pub gateways: Gateways,
    /// Networks with a peer that its gateway has yet to confirm.
    pub waiting: BTreeSet<ObjectId>,
}

impl ControllerCache {
    pub fn new(requests: Requests, options: Options) -> Self {
        Self {
            events: Events::new(requests.0.clone()),
            secrets: Secrets::new(requests.clone()),
            requests,
            options,
            wireguards: Cache::default(),
            peers: Cache::default(),
            services: Cache::default(),
            slices: Cache::default(),
            deployments: Cache::default(),
            dns: Cache::default(),
            nodes: Cache::default(),
            gateways: Gateways::default(),
            waiting: BTreeSet::new(),
        }
    }

    /// Nothing is decided on half a listing: an address might look free, or a key lost.
    pub fn has_synced(&self) -> bool {
        [
            self.wireguards.has_synced(),
            self.peers.has_synced(),
            self.secrets.has_synced(),
            self.services.has_synced(),
            self.slices.has_synced(),
            self.deployments.has_synced(),
            self.dns.has_synced(),
            self.nodes.has_synced(),
            self.gateways.has_synced(),
        ] == [true; 9]
    }

    pub fn apply(&mut self, change: Change, queue: &mut Queue) {
        let without = |suffix: &str, id: &ObjectId| {
            id.name
                .strip_suffix(suffix)
                .or(id.name.strip_suffix("-tunnel"))
                .map(|name| id.sibling(name))
        };
        let concerned: Vec<ObjectId> = match change {
            Change::Wireguard(event) => {
                let changed = self.wireguards.apply(*event, slim).into_iter().map(|(id, _)| id);
                // A listen port may have become free for a network that asks for it.
                let refused =
                    self.wireguards.iter().filter(|(_, other)| other.status.status == "error");
                changed.chain(refused.map(|(id, _)| id.clone())).collect()
            }
            Change::Peer(event) => (self.peers.apply(*event, slim_peer).into_iter())
                .flat_map(|(id, before)| before.into_iter().chain(self.peers.get(&id).cloned()))
                .map(|peer| peer.network())
                .collect(),
            Change::Secret(event) => {
                let copied_for = self.gateway_secret_of(&event);
                self.secrets.apply(*event).into_iter().chain(copied_for).collect()
            }
            Change::Service(event) => {
                let changed = self.services.apply(*event, |service| service);
                changed.iter().filter_map(|(id, _)| without("-svc", id)).collect()
            }
            Change::Slice(event) => (self.slices.apply(*event, |slice| slice).into_iter())
                .flat_map(|(id, before)| before.into_iter().chain(self.slices.get(&id).cloned()))
                .filter_map(|slice| without("-svc", &crate::kube::slices::service_of(&slice)?))
                .collect(),
            Change::Deployment(event) => {
                let changed =
                    self.deployments.apply(*event, |found| super::websocket::note(&found.metadata));
                changed.iter().filter_map(|(id, _)| without("-dep", id)).collect()
            }
            Change::Dns(event) => {
                let changed =
                    self.dns.apply(*event, |service| service.spec?.cluster_ip?.parse().ok());
                self.everything_if(!changed.is_empty())
            }
            Change::Node(event) => {
                let changed = self.nodes.apply(*event, NodeAddresses::of);
                self.everything_if(
                    changed.iter().any(|(id, before)| before.as_ref() != self.nodes.get(id)),
                )
            }
            Change::Lease(event) => self
                .gateways
                .apply(*event)
                .into_iter()
                .chain(self.waiting.iter().cloned())
                .collect(),
            Change::Tick => {
                let changed = self.gateways.judge();
                self.everything_if(changed)
                    .into_iter()
                    .chain(self.gateways.being_placed())
                    .collect()
            }
        };
        concerned.into_iter().for_each(|network| queue.add(network));
    }

    fn everything_if(&self, changed: bool) -> Vec<ObjectId> {
        self.wireguards.iter().filter(|_| changed).map(|(id, _)| id.clone()).collect()
    }

    /// The network of a gateway Secret whose `Wireguard` has gone, also while no controller ran.
    fn gateway_secret_of(&self, event: &Event<PartialObjectMeta<Secret>>) -> Option<ObjectId> {
        let (Event::Apply(secret) | Event::InitApply(secret)) = event else { return None };
        let metadata = &secret.metadata;
        let is_ours = metadata.namespace.as_ref() == Some(&self.options.namespace)
            && metadata.labels.as_ref()?.get(ROLE_LABEL)? == KEYS_ROLE;
        let network =
            ObjectId::try_from(metadata.annotations.as_ref()?.get(super::keys::NETWORK)?.clone())
                .ok()?;
        (is_ours && self.wireguards.get(&network).is_none()).then_some(network)
    }
}

/// Without what the controller never reads, which is most of a small object.
pub fn slim<S: Spec>(mut object: Object<S>) -> Arc<Object<S>> {
    object.metadata.managed_fields = None;
    object.metadata.labels = None;
    if let Some(annotations) = &mut object.metadata.annotations {
        annotations.retain(|key, _| key == names::MIGRATION);
    }
    Arc::new(object)
}

/// Until a peer has a record, its managed fields say whose `spec.publicKey` is.
pub fn slim_peer(mut peer: WireguardPeer) -> Arc<WireguardPeer> {
    let matters = peer.status.accepted.is_none() && !peer.spec.public_key.is_empty();
    let writers = peer.metadata.managed_fields.take().filter(|_| matters);
    let mut peer = slim(peer);
    Arc::make_mut(&mut peer).metadata.managed_fields = writers;
    peer
}
