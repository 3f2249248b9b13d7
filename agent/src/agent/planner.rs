//! What the cluster asks of this node, and what the node answers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnetwork::IpNetwork;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::Api;
use tokio::time::timeout;
use wgnode_api::ObjectId;
use wgnode_core::desired::Network;
use wgnode_core::guard::{ReservedKind, ReservedPrefix};
use wgnode_core::policy::Services;
use wgnode_core::pool::Family;
use wgnode_core::settings::NetworkSettings;

use super::Options;
use super::cache::{AgentCache, KnownNode};
use super::lease::Heartbeat;
use crate::kube::client::Requests;
use crate::kube::names;
use crate::kube::report::{GatewayReport, MOST_NAMED, ServedNetwork, record_hash};
use crate::node::{self, Desired, Gateway, Role};

const PATIENCE: Duration = Duration::from_secs(2);

pub struct NodePlanner {
    name: String,
    namespace: String,
    /// As this process reaches it.
    api_server: Option<IpAddr>,
    service_ranges: Option<Vec<IpNetwork>>,
    own_address: Option<IpAddr>,
    addresses: Vec<IpAddr>,
    /// For each network, the marker of its record and the version of its keys.
    sources: BTreeMap<ObjectId, (String, u64)>,
    /// The networks whose clients may have sessions here.
    has_clients: BTreeSet<ObjectId>,
}

impl NodePlanner {
    pub async fn begin(
        options: &Options,
        heartbeat: &Heartbeat,
        api_server: Option<IpAddr>,
    ) -> Self {
        let last = heartbeat.last_report().await.networks.into_iter();
        Self {
            name: options.node.clone(),
            namespace: options.namespace.clone(),
            api_server,
            service_ranges: None,
            own_address: node::main_address().await.ok().flatten(),
            addresses: Vec::new(),
            sources: BTreeMap::new(),
            has_clients: last.filter(|(_, served)| served.has_clients).map(|(id, _)| id).collect(),
        }
    }

    /// The cluster tells them from 1.33 on.
    pub async fn learn_service_ranges(&mut self, requests: &Requests) {
        if self.service_ranges.is_some() {
            return;
        }
        let api = Api::<ServiceCIDR>::all(requests.0.clone());
        let listed = match timeout(PATIENCE, api.list(&Default::default())).await {
            Ok(Ok(listed)) => listed.items,
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => Vec::new(),
            _ => return,
        };
        let ranges = listed.into_iter().filter_map(|range| range.spec?.cidrs).flatten();
        self.service_ranges = Some(ranges.filter_map(|range| range.parse().ok()).collect());
    }

    /// The node may reach any of these by its default route, and so have no route that shows them.
    fn reserved(&self, view: &AgentCache) -> Vec<ReservedPrefix> {
        let services = self.service_ranges.iter().flatten().map(|r| vital(*r, "the Service range"));
        let api_servers = (view.api_servers.values().flatten().chain(&self.api_server))
            .map(|address| vital((*address).into(), "the API server's address"));
        let nodes = view.nodes.values().flat_map(|node| {
            let addresses = node.addresses.internal_first();
            let pods = node.pod_ranges.iter().map(|range| vital(*range, "a node's pod range"));
            addresses.map(|address| vital(address.into(), "a node's address")).chain(pods)
        });
        services.chain(api_servers).chain(nodes).collect()
    }

    pub fn desired(&mut self, view: &AgentCache, node: &KnownNode) -> Desired {
        let mut desired = Desired {
            reserved: self.reserved(view),
            nodes: view.nodes.values().flat_map(|node| node.addresses.internal_first()).collect(),
            ..Desired::default()
        };
        let known = || {
            node.addresses.internal_first().chain(
                self.own_address.filter(|_| node.addresses.internal_first().next().is_none()),
            )
        };
        self.addresses = Family::ALL
            .iter()
            .filter_map(|family| known().find(|a| Family::of(*a) == *family))
            .collect();
        self.sources.clear();
        let services: Arc<Services> =
            Arc::new(view.services.iter().map(|(id, all)| (id.clone(), all.clone())).collect());

        let mut wireguards: Vec<_> = view.wireguards.iter().collect();
        wireguards.sort_by_key(|(_, wireguard)| &wireguard.metadata.creation_timestamp);
        for (id, wireguard) in wireguards {
            // Neither waits for the controller, nor for a finalizer of someone else's.
            if wireguard.metadata.deletion_timestamp.is_some() || names::is_rolled_back(wireguard) {
                continue;
            }
            let keys = view
                .keys
                .get(&ObjectId::new(&self.namespace, names::gateway_secret(id)))
                .cloned()
                .flatten();
            let peers = view.peers.named_in(&id.namespace).filter_map(|(name, peer)| {
                peer.as_ref()
                    .filter(|peer| peer.network == id.name)
                    .map(|peer| (name.to_owned(), peer.entry.clone()))
            });
            let (keys_version, keys) = keys.unzip();
            // One that was restored from a backup has no status. The controller will write it again.
            let Some(record) = &wireguard.status.accepted else {
                desired.untouched.insert(id.clone());
                continue;
            };
            let Ok(mut network) =
                Network::new(id.clone(), record, keys, peers.collect(), Arc::clone(&services))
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
            let role = match wireguard.status.gateway == self.name {
                _ if record.active_active => Role::Shared,
                true => Role::Active,
                false => Role::Standby,
            };
            self.has_clients.extend((role != Role::Standby).then(|| id.clone()));
            self.sources.insert(id.clone(), (record_hash(record), keys_version.unwrap_or(0)));
            desired.roles.insert(id.clone(), role);
            desired.networks.push(network);
        }
        desired
    }

    /// The networks whose clients have been sent to another gateway since this was last asked.
    pub fn take_demotions(&mut self, view: &AgentCache, desired: &Desired) -> Vec<ObjectId> {
        let is_elsewhere = |id: &ObjectId| {
            desired.roles.get(id) == Some(&Role::Standby)
                && view
                    .wireguards
                    .get(id)
                    .is_some_and(|wireguard| !wireguard.status.gateway.is_empty())
        };
        self.has_clients.extract_if(.., is_elsewhere).collect()
    }

    pub fn report(&self, view: &AgentCache, gateway: &Gateway) -> GatewayReport {
        // Each network has its own share, so that one's refusals cannot hide another's peers.
        let refusing = gateway.report().values().filter(|applied| !applied.refused.is_empty());
        let (share, mut connections_left) =
            (MOST_NAMED.div_ceil(refusing.count().max(1)), MOST_NAMED);
        let networks = gateway.report().iter().filter_map(|(id, applied)| {
            let (record, keys_version) = self.sources.get(id)?.clone();
            let connected = view
                .outdated
                .iter()
                .filter(|peer| peer.namespace == id.namespace)
                .filter_map(|peer| {
                    let known =
                        view.peers.get(peer)?.as_ref().filter(|known| known.network == id.name)?;
                    Some((
                        peer.name.clone(),
                        gateway.keys_in_use(id, known.entry.as_ref().ok()?.public_key)?,
                    ))
                });
            let refused = applied.refused.iter().map(|(peer, cause)| (peer.clone(), cause.clone()));
            let served = ServedNetwork {
                record,
                keys_version,
                implementation: applied.implementation,
                error: applied.error.clone(),
                warning: applied.warning.clone(),
                has_clients: self.has_clients.contains(id),
                refused_more: applied.refused.len() > share,
                refused: refused.take(share).collect(),
                connected: connected.take(connections_left).collect(),
            };
            connections_left -= served.connected.len();
            Some((id.clone(), served))
        });
        GatewayReport {
            networks: networks.collect(),
            addresses: self.addresses.clone(),
            peers_version: view.peers.newest(),
        }
    }
}

fn vital(prefix: IpNetwork, description: &str) -> ReservedPrefix {
    ReservedPrefix { prefix, kind: ReservedKind::Vital, description: description.to_owned() }
}
