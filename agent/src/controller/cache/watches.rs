//! The watches that feed the controller's caches.

use std::time::Duration;

use futures::stream::{BoxStream, StreamExt, select_all};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Event;
use kube::{Api, Resource};
use wgnode_api::{ObjectId, Wireguard, WireguardPeer};

use crate::controller::request::{Kind, Target};
use crate::kube::client::{self, Requests, version};
use crate::kube::leases::Leases;
use crate::kube::names::{APP_SELECTOR, NETWORK_ANNOTATION, ROLE_LABEL};
use crate::kube::policies::{self, PolicyEvent};
use crate::kube::watch::{Selection, watch};

/// How often gateways' Leases are checked for expiry, which no watch reports.
pub const TICK: Duration = Duration::from_millis(500);

pub enum Change {
    Wireguard(Box<Event<Wireguard>>),
    Service(Box<Event<Service>>),
    Slice(Box<Event<EndpointSlice>>),
    Deployment(Box<Event<PartialObjectMeta<Deployment>>>),
    Lease(Box<Event<Lease>>),
    Tick,
    Peer(Box<Event<WireguardPeer>>),
    Secret(Box<Event<PartialObjectMeta<Secret>>>),
    Policy(Box<PolicyEvent>),
    /// Of any Service, since a rule may name it.
    ClusterIps(Box<Event<Service>>),
    Dns(Box<Event<Service>>),
    Node(Box<Event<Node>>),
}

/// What a change says about objects that the controller may have a request in flight for.
pub enum Observed {
    Version(Target, u64),
    /// The watch is starting over, so changes to any object of the kind may have been missed.
    Relist(Kind),
}

impl Change {
    pub fn observed(&self) -> Option<Observed> {
        fn of<K: Resource>(kind: Kind, event: &Event<K>) -> Option<Observed> {
            match event {
                Event::Init => Some(Observed::Relist(kind)),
                Event::Apply(object) | Event::Delete(object) => {
                    let target = kind.named(ObjectId::of(object.meta()));
                    Some(Observed::Version(target, version(object)))
                }
                Event::InitApply(_) | Event::InitDone => None,
            }
        }
        match self {
            Self::Wireguard(event) => of(Kind::Wireguard, event),
            Self::Service(event) => of(Kind::Service, event),
            Self::Slice(event) => of(Kind::EndpointSlice, event),
            Self::Deployment(event) => of(Kind::Deployment, event),
            Self::Peer(event) => of(Kind::WireguardPeer, event),
            Self::Secret(event) => of(Kind::Secret, event),
            Self::Lease(event) => of(Kind::Lease, event),
            Self::Policy(event) => of(Kind::WireguardPolicy, (**event).as_ref().ok()?),
            Self::Tick | Self::ClusterIps(_) | Self::Dns(_) | Self::Node(_) => None,
        }
    }
}

/// The changes for a `NetworkCache`.
pub fn networks(requests: &Requests, install_namespace: &str) -> BoxStream<'static, Change> {
    let client = || requests.0.clone();
    let ticks = futures::stream::repeat(()).then(|()| tokio::time::sleep(TICK));
    select_all([
        changes(Api::all(client()), Selection::all().urgent(), Change::Wireguard),
        changes(Api::all(client()), Selection::labelled(APP_SELECTOR), Change::Service),
        changes(Api::all(client()), Selection::labelled(APP_SELECTOR), Change::Slice),
        changes(Api::all(client()), Selection::labelled(APP_SELECTOR), Change::Deployment),
        changes(requests.api(install_namespace), Leases::selection(), Change::Lease),
        ticks.map(|()| Change::Tick).boxed(),
    ])
    .boxed()
}

/// The changes for a `ControllerCache`.
pub fn everything(requests: &Requests, install_namespace: &str) -> BoxStream<'static, Change> {
    let client = || requests.0.clone();
    select_all([
        networks(requests, install_namespace),
        changes(Api::all(client()), Selection::all().urgent(), Change::Peer),
        changes(Api::all(client()), Selection::all(), |event| Change::Secret(stripped(event))),
        policies::watch(requests).map(Box::new).map(Change::Policy).boxed(),
        changes(Api::all(client()), Selection::all(), Change::ClusterIps),
        changes(Api::all(client()), Selection::all(), Change::Node),
        changes(requests.api("kube-system"), Selection::named("kube-dns"), Change::Dns),
    ])
    .boxed()
}

fn changes<K: client::Kind>(
    api: Api<K>,
    selection: Selection,
    wrap: fn(Box<Event<K>>) -> Change,
) -> BoxStream<'static, Change> {
    watch(api, selection).map(Box::new).map(wrap).boxed()
}

/// Drops the metadata that the controller never reads. Thousands of events for other people's
/// Secrets may be queued, and `kubectl apply` copies a whole Secret into an annotation.
fn stripped(
    mut event: Box<Event<PartialObjectMeta<Secret>>>,
) -> Box<Event<PartialObjectMeta<Secret>>> {
    if let Event::Apply(secret) | Event::InitApply(secret) | Event::Delete(secret) = &mut *event {
        let metadata = &mut secret.metadata;
        metadata.managed_fields = None;
        metadata.labels.take_if(|all| !all.contains_key(ROLE_LABEL));
        metadata.annotations.take_if(|all| !all.contains_key(NETWORK_ANNOTATION));
    }
    event
}
