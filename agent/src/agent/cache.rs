//! The agent's copy of the cluster, and what each change asks of this node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use ipnetwork::IpNetwork;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::{Config, Event};
use wgnode_api::{ObjectId, Wireguard, WireguardPeer};
use wgnode_core::desired::{Entry, Member};
use wgnode_core::keys::GatewayKeys;

use super::Options;
use crate::kube::cache::{Cache, labelled, named, watch};
use crate::kube::client::{Kind, Requests, version};
use crate::kube::names::{self, GATEWAY_LABEL, KEYS_ENTRY, KEYS_ROLE};
use crate::kube::nodes::NodeAddresses;
use crate::node::PeerChanges;

pub enum Change {
    Wireguard(Box<Event<Wireguard>>),
    Peer(Box<Event<WireguardPeer>>),
    Keys(Box<Event<Secret>>),
    Node(Box<Event<Node>>),
    Service(Box<Event<Service>>),
    ApiServers(Box<Event<EndpointSlice>>),
    DaemonSet(Box<Event<PartialObjectMeta<DaemonSet>>>),
}

pub fn changes(requests: &Requests, options: &Options) -> BoxStream<'static, Change> {
    fn stream<K: Kind>(
        api: Api<K>,
        config: Config,
        wrap: fn(Box<Event<K>>) -> Change,
    ) -> BoxStream<'static, Change> {
        watch(api, config).map(Box::new).map(wrap).boxed()
    }
    let (client, namespace) = (&requests.0, &options.namespace);
    let always = [
        stream(Api::all(client.clone()), Config::default(), Change::Wireguard),
        stream(Api::all(client.clone()), Config::default(), Change::Peer),
        stream(requests.api(namespace), labelled(&names::role_selector(KEYS_ROLE)), Change::Keys),
        stream(Api::all(client.clone()), Config::default(), Change::Node),
        stream(requests.api("default"), named("kubernetes"), Change::ApiServers),
        stream(Api::all(client.clone()), Config::default(), Change::Service),
    ];
    let own = options
        .daemon_set
        .iter()
        .map(|name| stream(requests.api(namespace), named(name), Change::DaemonSet));
    futures::stream::select_all(always.into_iter().chain(own)).boxed()
}

#[derive(PartialEq)]
pub struct KnownPeer {
    pub network: String,
    pub entry: Entry,
}

#[derive(Clone, Default, PartialEq)]
pub struct KnownNode {
    pub labels: BTreeMap<String, String>,
    pub addresses: NodeAddresses,
    pub pod_ranges: Vec<IpNetwork>,
}

/// What has changed since the node was last programmed.
pub enum Work {
    Everything,
    Peers(PeerChanges),
}

pub struct AgentCache {
    name: String,
    pub wireguards: Cache<Wireguard>,
    pub peers: Cache<Option<KnownPeer>>,
    pub keys: Cache<Option<(u64, Arc<GatewayKeys>)>>,
    pub nodes: Cache<KnownNode>,
    /// Their cluster addresses.
    pub services: Cache<Vec<IpAddr>>,
    pub api_servers: Cache<Vec<IpAddr>>,
    /// Whether it is being deleted.
    daemon_set: Cache<bool>,
    /// This node. Its networks last until the agent is stopped, also when the Node object has gone.
    pub node: Option<KnownNode>,
    /// The peers whose first handshake with new keys the controller waits for.
    pub outdated: BTreeSet<ObjectId>,
    /// Whether the node must have the gateway label: a DaemonSet runs the agent, or it had it.
    needs_label: bool,
    work: Option<Work>,
}

impl AgentCache {
    pub fn new(options: &Options) -> Self {
        Self {
            name: options.node.clone(),
            wireguards: Cache::default(),
            peers: Cache::default(),
            keys: Cache::default(),
            nodes: Cache::default(),
            services: Cache::default(),
            api_servers: Cache::default(),
            daemon_set: Cache::default(),
            node: None,
            outdated: BTreeSet::new(),
            needs_label: options.daemon_set.is_some(),
            work: Some(Work::Everything),
        }
    }

    pub fn apply(&mut self, change: Change) {
        let matters = match change {
            Change::Wireguard(event) => {
                !self.wireguards.apply(*event, |wireguard| wireguard).is_empty()
            }
            Change::Keys(event) => !self.keys.apply(*event, gateway_keys).is_empty(),
            Change::Service(event) => differs(&mut self.services, *event, cluster_addresses),
            Change::ApiServers(event) => differs(&mut self.api_servers, *event, endpoints),
            Change::Node(event) => {
                // A node's status changes often, and mostly in ways that do not concern us.
                let matters = differs(&mut self.nodes, *event, |node| known_node(node, &self.name));
                if let Some(node) =
                    self.nodes.get(&ObjectId::new("default", &self.name)).filter(|_| matters)
                {
                    self.needs_label |= is_labelled(&node.labels);
                    self.node = Some(node.clone());
                }
                matters
            }
            Change::DaemonSet(event) => {
                self.daemon_set.apply(*event, |own| own.metadata.deletion_timestamp.is_some());
                false
            }
            Change::Peer(event) => {
                for (id, before) in self.peers.apply(*event, known_peer) {
                    self.note_peer(id, before.flatten());
                }
                false
            }
        };
        if matters {
            self.work = Some(Work::Everything);
        }
    }

    fn note_peer(&mut self, id: ObjectId, before: Option<KnownPeer>) {
        let now = self.peers.get(&id).and_then(Option::as_ref);
        if before.as_ref() == now {
            return;
        }
        if let Work::Peers(changes) =
            self.work.get_or_insert_with(|| Work::Peers(PeerChanges::new()))
        {
            let left = before.iter().map(|peer| (&peer.network, None));
            for (network, entry) in
                left.chain(now.map(|peer| (&peer.network, Some(peer.entry.clone()))))
            {
                changes.entry(id.sibling(network)).or_default().insert(id.name.clone(), entry);
            }
        }
        match now.is_some_and(|peer| peer.entry.as_ref().is_ok_and(|member| member.is_outdated)) {
            true => self.outdated.insert(id),
            false => self.outdated.remove(&id),
        };
    }

    /// Until then, an object that is missing here may well exist.
    pub fn has_synced(&self) -> bool {
        self.wireguards.has_synced()
            && self.peers.has_synced()
            && self.keys.has_synced()
            && self.nodes.has_synced()
            && self.services.has_synced()
            && self.api_servers.has_synced()
    }

    pub fn take_work(&mut self) -> Option<Work> {
        self.work.take()
    }

    pub fn needs_label(&self) -> bool {
        self.needs_label
    }

    pub fn has_lost_label(&self) -> bool {
        self.needs_label && self.node.as_ref().is_some_and(|node| !is_labelled(&node.labels))
    }

    pub fn has_lost_daemon_set(&self) -> bool {
        self.daemon_set.has_synced() && self.daemon_set.values().all(|is_going| *is_going)
    }
}

fn differs<K: Kind, V: PartialEq>(
    mirror: &mut Cache<V>,
    event: Event<K>,
    keep: impl FnOnce(K) -> V,
) -> bool {
    mirror.apply(event, keep).iter().any(|(id, before)| before.as_ref() != mirror.get(id))
}

pub fn is_labelled(labels: &BTreeMap<String, String>) -> bool {
    labels.get(GATEWAY_LABEL).is_some_and(|value| value == "true")
}

fn known_peer(peer: WireguardPeer) -> Option<KnownPeer> {
    // A finalizer of someone else's must not keep a deleted peer connected.
    let is_there = peer.metadata.deletion_timestamp.is_none();
    is_there.then(|| KnownPeer { entry: Member::of(&peer), network: peer.spec.wireguard_ref })
}

fn gateway_keys(secret: Secret) -> Option<(u64, Arc<GatewayKeys>)> {
    let keys = serde_json::from_slice(&secret.data.as_ref()?.get(KEYS_ENTRY)?.0).ok()?;
    Some((version(&secret), Arc::new(keys)))
}

fn cluster_addresses(service: Service) -> Vec<IpAddr> {
    let all = service.spec.and_then(|spec| spec.cluster_ips).unwrap_or_default();
    all.iter().filter_map(|address| address.parse().ok()).collect()
}

fn endpoints(slice: EndpointSlice) -> Vec<IpAddr> {
    let all = slice.endpoints.into_iter().flatten().flat_map(|endpoint| endpoint.addresses);
    all.filter_map(|address| address.parse().ok()).collect()
}

/// Other nodes' labels do not matter.
fn known_node(mut node: Node, own_name: &str) -> KnownNode {
    let is_own = node.metadata.name.as_deref() == Some(own_name);
    let ranges = node.spec.take().and_then(|spec| spec.pod_cidrs).unwrap_or_default();
    KnownNode {
        labels: node.metadata.labels.take().filter(|_| is_own).unwrap_or_default(),
        pod_ranges: ranges.iter().filter_map(|range| range.parse().ok()).collect(),
        addresses: NodeAddresses::of(node),
    }
}
