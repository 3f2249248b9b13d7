//! The controller's copy of the cluster, and which networks each change affects.

pub mod labelled;
pub mod networks;
mod secrets;
pub mod watches;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Event;
use tokio::time::Instant;
use wgnode_api::{CONFIG_DELIVERED, ObjectId, WireguardPeer};
use wgnode_core::policy::Services;

use self::networks::NetworkCache;
use self::secrets::Secrets;
use self::watches::Change;
use super::options::Options;
use super::request::{Kind, Object, Request};
use crate::kube::cache::Cache;
use crate::kube::clock::Now;
use crate::kube::cluster_addresses::cluster_ips;
use crate::kube::conditions::Phase;
use crate::kube::names::{KEYS_ROLE, NETWORK_ANNOTATION, ROLE_LABEL};
use crate::kube::nodes::NodeAddresses;
use crate::kube::policies::{self, PolicyCache};
use crate::kube::provisional;

/// What a network's plan asks the cache to keep for later plans.
#[derive(Default)]
pub struct Needs {
    /// The Secrets to keep in memory, and to plan again for when they change.
    pub secrets: HashSet<ObjectId>,
    /// Whether a peer waits for its gateway, so that any renewal of a Lease may change the plan.
    pub awaits_report: bool,
    /// Whether a config or a policy's status may depend on the addresses of Services.
    pub names_services: bool,
    /// The listen port that the network was given. Other networks are planned before its status
    /// shows that, and must not be given the same.
    pub listen_port: Option<i32>,
    /// Since when the network has been about to move to another gateway.
    pub failing_over_since: Option<Instant>,
    /// The peers whose first status waits for the gateways' reports: since when the slowest gateway
    /// has stood at which `peers_version`.
    pub provisional_since: BTreeMap<String, (Instant, u64)>,
}

pub struct ControllerCache {
    pub options: Options,
    pub networks: NetworkCache,
    pub peers: Cache<Box<WireguardPeer>>,
    pub policies: PolicyCache,
    cluster_ips: Cache<Vec<IpAddr>>,
    /// The same addresses, in the form that rules are resolved against.
    pub services: Arc<Services>,
    pub secrets: Secrets,
    /// The address of the Service `kube-dns`.
    pub dns: Cache<Option<IpAddr>>,
    pub nodes: Cache<NodeAddresses>,
    pub reserved_ports: BTreeMap<ObjectId, i32>,
    pub failing_over_since: BTreeMap<ObjectId, Instant>,
    pub provisional_since: BTreeMap<ObjectId, BTreeMap<String, (Instant, u64)>>,
    awaiting_report: BTreeSet<ObjectId>,
    naming_services: BTreeSet<ObjectId>,
}

impl ControllerCache {
    pub fn new(options: Options) -> Self {
        Self {
            networks: NetworkCache::new(&options.namespace),
            options,
            peers: Cache::default(),
            policies: PolicyCache::default(),
            cluster_ips: Cache::default(),
            services: Arc::default(),
            secrets: Secrets::default(),
            dns: Cache::default(),
            nodes: Cache::default(),
            reserved_ports: BTreeMap::new(),
            failing_over_since: BTreeMap::new(),
            provisional_since: BTreeMap::new(),
            awaiting_report: BTreeSet::new(),
            naming_services: BTreeSet::new(),
        }
    }

    /// A port, an address or a key is never given out during a listing of its kind, which may be
    /// about to show it taken. For the other kinds, the last complete listing will do.
    pub fn has_synced(&self) -> bool {
        self.networks.has_listed()
            && self.networks.wireguards.has_synced()
            && self.peers.has_synced()
            && self.secrets.has_synced()
            && self.policies.has_answered()
            && self.cluster_ips.has_listed()
            && self.dns.has_listed()
            && self.nodes.has_listed()
    }

    /// Returns the networks that the change affects.
    pub fn apply(&mut self, change: Change, now: Now) -> Vec<ObjectId> {
        match change {
            Change::Peer(event) => (self.peers.apply(*event, slim).iter())
                .flat_map(|(id, before)| before.iter().chain(self.peers.get(id)))
                .map(|peer| peer.network())
                .collect(),
            Change::Secret(event) => {
                let deleted = self.deleted_network_of(&event);
                self.secrets.apply(*event).into_iter().chain(deleted).collect()
            }
            Change::Policy(event) => {
                let (error, changed) = (self.policies.error.clone(), self.policies.apply(*event));
                let both = |(id, before): &(_, Option<_>)| {
                    before
                        .iter()
                        .chain(self.policies.objects.get(id))
                        .flat_map(policies::networks_of)
                        .collect::<Vec<_>>()
                };
                changed
                    .iter()
                    .flat_map(both)
                    .chain(self.networks.all_if(error != self.policies.error))
                    .collect()
            }
            Change::ClusterIps(event) => {
                let mut is_affected = false;
                for (id, before) in self.cluster_ips.apply(*event, cluster_ips) {
                    let now = self.cluster_ips.get(&id);
                    if before.as_ref() != now {
                        let services = Arc::make_mut(&mut self.services);
                        services.remove(&id);
                        services.extend(now.map(|addresses| (id, addresses.clone())));
                        is_affected = true;
                    }
                }
                self.naming_services.iter().filter(|_| is_affected).cloned().collect()
            }
            Change::Dns(event) => {
                let changed =
                    self.dns.apply(*event, |service| service.spec?.cluster_ip?.parse().ok());
                self.networks.all_if(!changed.is_empty())
            }
            Change::Node(event) => {
                let changed = self.nodes.apply(*event, NodeAddresses::of);
                self.networks.all_if(
                    changed.iter().any(|(id, before)| before.as_ref() != self.nodes.get(id)),
                )
            }
            Change::Wireguard(_) => {
                let mut affected = self.networks.apply(change, now);
                // The change may have freed a listen port, an address or a prefix that another network asks for.
                let refused = (self.networks.wireguards.iter()).filter(|(_, other)| {
                    other.status.status == Phase::Error.name() || other.spec.cluster_routes
                });
                affected.extend(refused.map(|(id, _)| id.clone()));
                affected
            }
            Change::Lease(_) => {
                let mut affected = self.networks.apply(change, now);
                affected.extend(self.awaiting_report.iter().cloned());
                affected
            }
            _ => self.networks.apply(change, now),
        }
    }

    /// Takes in the answer to a request, and returns the networks that use its Secret.
    pub fn store_answer(
        &mut self,
        request: &Request,
        object: Option<Object>,
        now: Now,
    ) -> Vec<ObjectId> {
        let id = &request.target.id;
        match (request.target.kind, object) {
            (_, Some(Object::Secret(found))) => return self.secrets.store_answer(id, Some(found)),
            (Kind::Secret, None) => return self.secrets.store_answer(id, None),
            (_, Some(Object::Peer(found))) => _ = self.peers.remember(*found, slim),
            (_, Some(Object::Policy(found))) => {
                _ = self.policies.objects.remember(*found, policies::slim)
            }
            (_, object) => self.networks.store_answer(request, object, now),
        }
        Vec::new()
    }

    pub fn store_needs(&mut self, network: &ObjectId, needs: Needs) {
        fn set<V>(map: &mut BTreeMap<ObjectId, V>, network: &ObjectId, value: Option<V>) {
            map.remove(network);
            map.extend(value.map(|value| (network.clone(), value)));
        }
        self.secrets.set_used(network, needs.secrets);
        set(&mut self.reserved_ports, network, needs.listen_port);
        set(&mut self.failing_over_since, network, needs.failing_over_since);
        let provisional = Some(needs.provisional_since).filter(|peers| !peers.is_empty());
        set(&mut self.provisional_since, network, provisional);
        self.awaiting_report.remove(network);
        self.awaiting_report.extend(needs.awaits_report.then(|| network.clone()));
        self.naming_services.remove(network);
        self.naming_services.extend(needs.names_services.then(|| network.clone()));
    }

    /// The network of a gateway Secret whose `Wireguard` is gone. If that was deleted while no
    /// controller ran, the Secret is the only sign of it.
    fn deleted_network_of(&self, event: &Event<PartialObjectMeta<Secret>>) -> Option<ObjectId> {
        let (Event::Apply(secret) | Event::InitApply(secret)) = event else { return None };
        let metadata = &secret.metadata;
        let is_ours = metadata.namespace.as_ref() == Some(&self.options.namespace)
            && metadata.labels.as_ref()?.get(ROLE_LABEL)? == KEYS_ROLE;
        let network = metadata.annotations.as_ref()?.get(NETWORK_ANNOTATION)?;
        let network = ObjectId::try_from(network.clone()).ok()?;
        (is_ours && self.networks.wireguards.get(&network).is_none()).then_some(network)
    }
}

/// Drops the metadata that the controller never reads, which is most of a peer.
fn slim(mut peer: WireguardPeer) -> Box<WireguardPeer> {
    // Until a peer has a record, only its managed fields say who wrote `spec.publicKey`.
    if peer.status.accepted.is_some() || peer.spec.public_key.is_empty() {
        peer.metadata.managed_fields = None;
    }
    let is_new = provisional::has_no_status(&peer);
    let is_read =
        |name: &str| name == CONFIG_DELIVERED || is_new && name == provisional::ANNOTATION;
    peer.metadata.annotations.iter_mut().for_each(|all| all.retain(|name, _| is_read(name)));
    peer.metadata.annotations.take_if(|all| all.is_empty());
    Box::new(peer)
}
