//! The agent's view of the cluster, and what it means for this node.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use ipnetwork::IpNetwork;
use k8s_openapi::api::core::v1::{Node, Secret};
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::Api;
use kube::runtime::watcher::{Config, Event};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use wgnode_api::{CONFIG_OUTDATED, ObjectId, Wireguard, WireguardPeer};
use wgnode_core::desired::{Member, Network};
use wgnode_core::guard::{Landmark, LandmarkKind};
use wgnode_core::keys::GatewayKeys;
use wgnode_core::pool::Family;
use wgnode_core::settings::NetworkSettings;

use crate::cluster::client::{Requests, version};
use crate::cluster::mirror::{Mirror, labelled, named, watch};
use crate::cluster::names::{self, GATEWAY_LABEL, KEYS_ENTRY, KEYS_ROLE};
use crate::cluster::report::marker;
use crate::kernel::{self, Desired};

/// A snapshot costs as much as there are peers, so a burst of changes shares one.
const GATHER: Duration = Duration::from_millis(20);

/// What this node should have at one moment, and which versions of the objects say so.
pub struct Snapshot {
    pub desired: Desired,
    pub sources: BTreeMap<ObjectId, Source>,
    pub peers_version: u64,
    pub addresses: Vec<IpAddr>,
    /// Whether the node had the gateway label at some time while this agent ran.
    pub was_labelled: bool,
}

pub struct Source {
    pub record: String,
    pub keys_version: u64,
    /// The peers whose first handshake with new keys the controller waits for.
    pub outdated: Vec<Arc<Member>>,
}

struct KnownPeer {
    network: String,
    member: Arc<Member>,
    is_outdated: bool,
}

#[derive(Clone, Default, PartialEq)]
struct KnownNode {
    labels: BTreeMap<String, String>,
    addresses: Vec<IpAddr>,
    pod_ranges: Vec<IpNetwork>,
}

#[derive(Default)]
struct View {
    wireguards: Mirror<Wireguard>,
    peers: Mirror<Option<KnownPeer>>,
    keys: Mirror<Option<(u64, GatewayKeys)>>,
    nodes: Mirror<KnownNode>,
    /// Its network lasts until the agent is stopped, also when the Node object has gone.
    node: Option<KnownNode>,
    was_labelled: bool,
}

enum Change {
    Wireguard(Box<Event<Wireguard>>),
    Peer(Box<Event<WireguardPeer>>),
    Keys(Box<Event<Secret>>),
    Node(Box<Event<Node>>),
}

/// Publishes a snapshot after each batch of changes, once everything has been listed.
pub async fn follow(
    requests: Requests,
    node: String,
    namespace: String,
    api_server: Option<IpAddr>,
    snapshots: watch::Sender<Option<Arc<Snapshot>>>,
) {
    let client = &requests.0;
    let mut changes = futures::stream::select_all([
        watch(Api::all(client.clone()), Config::default())
            .map(|e| Change::Wireguard(e.into()))
            .boxed(),
        watch(Api::all(client.clone()), Config::default()).map(|e| Change::Peer(e.into())).boxed(),
        watch(requests.api(&namespace), labelled(&names::role_selector(KEYS_ROLE)))
            .map(|e| Change::Keys(e.into()))
            .boxed(),
        watch(Api::all(client.clone()), named(&node)).map(|e| Change::Node(e.into())).boxed(),
    ]);
    let mut view = View::default();
    let mut fixed = None;
    while let Some(first) = changes.next().await {
        let mut matters = view.apply(first);
        let end = Instant::now() + GATHER;
        while Instant::now() < end
            && let Ok(Some(next)) = timeout_at(end, changes.next()).await
        {
            matters |= view.apply(next);
        }
        if !matters || !view.is_whole() {
            continue;
        }
        let Some(known) = &view.node else {
            if fixed.is_none() {
                tracing::warn!("waiting for the Node {node} to exist; is --node-name right?");
            }
            continue;
        };
        let (landmarks, own_address): &(Vec<Landmark>, Option<IpAddr>) = match fixed {
            Some(ref fixed) => fixed,
            None => fixed.insert((
                cluster_landmarks(&requests, api_server).await,
                kernel::main_address().await.ok().flatten(),
            )),
        };
        snapshots.send_replace(Some(Arc::new(view.snapshot(
            known,
            &namespace,
            landmarks,
            *own_address,
        ))));
    }
}

impl View {
    /// Returns whether a snapshot could differ now.
    fn apply(&mut self, change: Change) -> bool {
        match change {
            Change::Wireguard(event) => _ = self.wireguards.apply(*event, |wireguard| wireguard),
            Change::Peer(event) => _ = self.peers.apply(*event, known_peer),
            Change::Keys(event) => _ = self.keys.apply(*event, gateway_keys),
            Change::Node(event) => {
                // A node's status changes often, and mostly in ways that do not concern us.
                let was_whole = self.nodes.is_whole();
                self.nodes.apply(*event, known_node);
                let Some(node) =
                    self.nodes.values().next().filter(|node| self.node.as_ref() != Some(node))
                else {
                    return !was_whole;
                };
                self.was_labelled |=
                    node.labels.get(GATEWAY_LABEL).is_some_and(|value| value == "true");
                self.node = Some(node.clone());
            }
        }
        true
    }

    fn is_whole(&self) -> bool {
        self.wireguards.is_whole()
            && self.peers.is_whole()
            && self.keys.is_whole()
            && self.nodes.is_whole()
    }

    fn snapshot(
        &self,
        node: &KnownNode,
        namespace: &str,
        landmarks: &[Landmark],
        own: Option<IpAddr>,
    ) -> Snapshot {
        let mut desired = Desired { landmarks: landmarks.to_vec(), ..Desired::default() };
        desired
            .landmarks
            .extend(node.pod_ranges.iter().map(|range| vital(*range, "this node's pod range")));
        let mut sources = BTreeMap::new();
        let mut wireguards: Vec<_> = self.wireguards.iter().collect();
        wireguards.sort_by_key(|(_, wireguard)| &wireguard.metadata.creation_timestamp);
        for (id, wireguard) in wireguards {
            // Neither waits for the controller, nor for a finalizer of someone else's.
            if wireguard.metadata.deletion_timestamp.is_some() || names::is_rolled_back(wireguard) {
                continue;
            }
            let Some(record) = &wireguard.status.accepted else {
                // Restored from a backup, which has no status. The controller will write one again.
                desired.untouched.insert(id.clone());
                continue;
            };
            let keys = self
                .keys
                .get(&ObjectId::new(namespace, names::gateway_secret(id)))
                .and_then(Option::as_ref);
            let peers = || {
                self.peers
                    .in_namespace(&id.namespace)
                    .flatten()
                    .filter(|peer| peer.network == id.name)
            };
            let members = peers().map(|peer| Arc::clone(&peer.member));
            let Ok(mut network) =
                Network::new(id.clone(), record, keys.map(|(_, keys)| keys), members)
            else {
                desired.untouched.insert(id.clone());
                continue;
            };
            if !network.settings.selects(&node.labels) {
                continue;
            }
            if let (Ok(live), None) = (NetworkSettings::parse(&wireguard.spec), &wireguard.fault) {
                network.settings.rules = live.rules;
            }
            let outdated =
                peers().filter(|peer| peer.is_outdated).map(|peer| Arc::clone(&peer.member));
            let keys_version = keys.map_or(0, |(version, _)| *version);
            sources.insert(
                id.clone(),
                Source { record: marker(record), keys_version, outdated: outdated.collect() },
            );
            desired.networks.push(network);
        }
        Snapshot {
            desired,
            sources,
            peers_version: self.peers.newest(),
            addresses: if node.addresses.is_empty() {
                own.into_iter().collect()
            } else {
                node.addresses.clone()
            },
            was_labelled: self.was_labelled,
        }
    }
}

fn known_peer(peer: WireguardPeer) -> Option<KnownPeer> {
    // A finalizer of someone else's must not keep a deleted peer connected.
    let member = Member::of(&peer).filter(|_| peer.metadata.deletion_timestamp.is_none())?;
    let is_outdated =
        peer.status.conditions.iter().any(|c| c.type_ == CONFIG_OUTDATED && c.status == "True");
    Some(KnownPeer { network: peer.spec.wireguard_ref, member: Arc::new(member), is_outdated })
}

fn gateway_keys(secret: Secret) -> Option<(u64, GatewayKeys)> {
    let keys = serde_json::from_slice(&secret.data.as_ref()?.get(KEYS_ENTRY)?.0).ok()?;
    Some((version(&secret), keys))
}

fn known_node(node: Node) -> KnownNode {
    let all = node.status.and_then(|status| status.addresses).unwrap_or_default();
    let of_type = |kind: &'static str| all.iter().filter(move |address| address.type_ == kind);
    let parsed = || {
        of_type("InternalIP").chain(of_type("ExternalIP")).filter_map(|a| a.address.parse().ok())
    };
    let ranges = node.spec.and_then(|spec| spec.pod_cidrs).unwrap_or_default();
    KnownNode {
        labels: node.metadata.labels.unwrap_or_default(),
        addresses: Family::ALL
            .iter()
            .filter_map(|family| parsed().find(|a| Family::of(*a) == *family))
            .collect(),
        pod_ranges: ranges.iter().filter_map(|range| range.parse().ok()).collect(),
    }
}

/// The API server's address, and the Service ranges where the cluster tells them (from 1.33 on).
async fn cluster_landmarks(requests: &Requests, api_server: Option<IpAddr>) -> Vec<Landmark> {
    let listed = Api::<ServiceCIDR>::all(requests.0.clone()).list(&Default::default()).await;
    let ranges = listed.into_iter().flatten().filter_map(|range| range.spec?.cidrs).flatten();
    let services = ranges
        .filter_map(|range| range.parse().ok())
        .map(|range| vital(range, "the Service range"));
    services
        .chain(api_server.map(|address| vital(address.into(), "the API server's address")))
        .collect()
}

fn vital(prefix: IpNetwork, description: &str) -> Landmark {
    Landmark { prefix, kind: LandmarkKind::Vital, description: description.to_owned() }
}
