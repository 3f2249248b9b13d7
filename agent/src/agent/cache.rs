//! The agent's copy of the cluster, and the work that each watch event causes. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::core::{ObjectMeta, PartialObjectMeta};
use kube::runtime::watcher::Event;
use wgnode_api::{ObjectId, Wireguard, WireguardPeer, WireguardPolicy};
use wgnode_core::assemble::ClusterNode;
use wgnode_core::desired::{Entry, Member};
use wgnode_core::keys::GatewayKeys;
use wgnode_core::policy::Policy;

use super::known_peer::{KnownPeer, awaits_report};
use crate::failover::{Outcome, Standing};
use crate::kube::cache::Cache;
use crate::kube::client::{Kind, version};
use crate::kube::cluster_addresses::{api_servers, cluster_ips};
use crate::kube::names::{self, GATEWAY_LABEL, KEYS_ENTRY};
use crate::kube::nodes::NodeAddresses;
use crate::kube::policies::{PolicyCache, PolicyEvent};
use crate::node::PeerChanges;

/// An event from one of the watches, or from the failover.
pub enum Change {
    Wireguard(Box<Event<Wireguard>>),
    Peer(Box<Event<WireguardPeer>>),
    Policy(Box<PolicyEvent>),
    Keys(Box<Event<Secret>>),
    Node(Box<Event<Node>>),
    Service(Box<Event<Service>>),
    ApiServers(Box<Event<EndpointSlice>>),
    DaemonSet(Box<Event<PartialObjectMeta<DaemonSet>>>),
    Failover(Outcome),
}

#[derive(Clone, Default, PartialEq)]
pub struct KnownNode {
    pub labels: BTreeMap<String, String>,
    pub is_cordoned: bool,
    pub facts: ClusterNode,
}

/// What has changed since the node was last programmed.
pub enum Work {
    Everything,
    /// Only these peers have changed, so the cost need not depend on how many others there are.
    Peers(PeerChanges),
}

pub struct AgentCache {
    node_name: String,
    pub wireguards: Cache<Wireguard>,
    /// `None` for a peer that is being deleted.
    pub peers: Cache<Option<KnownPeer>>,
    pub policies: PolicyCache,
    /// Each gateway Secret's `resourceVersion` and keys. `None` if it cannot be parsed.
    pub keys: Cache<Option<(u64, Arc<GatewayKeys>)>>,
    pub nodes: Cache<KnownNode>,
    /// Each Service's cluster addresses.
    pub services: Cache<Vec<IpAddr>>,
    pub api_servers: Cache<Vec<IpAddr>>,
    /// Whether the agent's own DaemonSet is being deleted.
    daemon_set: Cache<bool>,
    /// This node, as last seen. It is kept if the Node object is deleted, so that the tunnels go on
    /// until the agent is stopped.
    pub node: Option<KnownNode>,
    pub failover: Outcome,
    /// The peers with the `ConfigOutdated` condition. The controller clears it when the agent
    /// reports a handshake with the new keys.
    outdated: BTreeSet<ObjectId>,
    /// Whether the node must have the gateway label: a DaemonSet runs the agent, or the node has
    /// had the label since the agent started.
    needs_label: bool,
    work: Option<Work>,
    /// Whether a peer has changed that the controller may be waiting to make ready.
    is_report_awaited: bool,
}

impl AgentCache {
    pub fn new(node_name: &str, has_daemon_set: bool) -> Self {
        Self {
            node_name: node_name.to_owned(),
            wireguards: Cache::default(),
            peers: Cache::default(),
            policies: PolicyCache::default(),
            keys: Cache::default(),
            nodes: Cache::default(),
            services: Cache::default(),
            api_servers: Cache::default(),
            daemon_set: Cache::default(),
            node: None,
            failover: Outcome::default(),
            outdated: BTreeSet::new(),
            needs_label: has_daemon_set,
            work: Some(Work::Everything),
            is_report_awaited: false,
        }
    }

    pub fn apply(&mut self, change: Change) {
        let listed = self.listed();
        let needs_full_pass = match change {
            Change::Wireguard(event) => {
                !self.wireguards.apply(*event, |wireguard| wireguard).is_empty()
            }
            Change::Policy(event) => self.apply_policy(*event),
            Change::Keys(event) => !self.keys.apply(*event, gateway_keys).is_empty(),
            Change::Service(event) => differs(&mut self.services, *event, cluster_ips),
            Change::ApiServers(event) => differs(&mut self.api_servers, *event, api_servers),
            Change::Node(event) => {
                // A Node's status changes often, but seldom in its addresses.
                let has_changed =
                    differs(&mut self.nodes, *event, |node| known_node(node, &self.node_name));
                if let Some(node) = self
                    .nodes
                    .get(&ObjectId::new("default", &self.node_name))
                    .filter(|_| has_changed)
                {
                    self.needs_label |= is_labelled(&node.labels);
                    self.node = Some(node.clone());
                }
                has_changed
            }
            Change::DaemonSet(event) => {
                self.daemon_set.apply(*event, |own| own.metadata.deletion_timestamp.is_some());
                false
            }
            Change::Failover(outcome) => {
                let gateways = |cache: &Self| {
                    cache
                        .wireguards
                        .values()
                        .map(|one| cache.gateway_of(one).to_owned())
                        .collect::<Vec<_>>()
                };
                let before = gateways(self);
                self.failover = outcome;
                gateways(self) != before
            }
            Change::Peer(mut event) => {
                if let Event::Apply(peer) | Event::InitApply(peer) = &mut *event {
                    self.restore_record(peer);
                    self.is_report_awaited |= awaits_report(peer);
                }
                // The peers of a listing are applied only at its end.
                self.is_report_awaited |= matches!(*event, Event::InitDone);
                for (id, before) in self.peers.apply(*event, KnownPeer::of) {
                    self.note_peer(id, before.flatten());
                }
                false
            }
        };
        if needs_full_pass || self.listed() != listed {
            self.work = Some(Work::Everything);
        }
    }

    /// Returns whether more has changed than a status that no gateway reads.
    fn apply_policy(&mut self, event: PolicyEvent) -> bool {
        let essence = |policy: &WireguardPolicy| {
            let ObjectMeta { uid, generation, deletion_timestamp, .. } = &policy.metadata;
            (uid.clone(), *generation, deletion_timestamp.is_some(), Policy::of(policy))
        };
        let (error, changed) = (self.policies.error.clone(), self.policies.apply(event));
        error != self.policies.error
            || (changed.iter()).any(|(id, before)| {
                before.as_ref().map(essence) != self.policies.objects.get(id).map(essence)
            })
    }

    /// A peer that has lost its status goes on with the key and the addresses that it had.
    fn restore_record(&self, peer: &mut WireguardPeer) {
        if peer.status.accepted.is_none()
            && let Some(Some(KnownPeer { network, recorded: Ok(member), .. })) =
                self.peers.get(&peer.id())
            && *network == peer.spec.wireguard_ref
        {
            peer.status.accepted = member.record_for(peer);
        }
    }

    fn note_peer(&mut self, id: ObjectId, before: Option<KnownPeer>) {
        let now = self.peers.get(&id).and_then(Option::as_ref);
        let now = now.map(|peer| (&peer.network, self.entry_of(&id.namespace, peer).clone()));
        let before = before.as_ref();
        let before = before.map(|peer| (&peer.network, self.entry_of(&id.namespace, peer).clone()));
        if before == now {
            return;
        }
        let is_outdated = matches!(&now, Some((_, Ok(member))) if member.is_outdated);
        if let Work::Peers(changes) =
            self.work.get_or_insert_with(|| Work::Peers(PeerChanges::new()))
        {
            let left = before.iter().map(|(network, _)| (*network, None));
            for (network, entry) in left.chain(now.map(|(network, entry)| (network, Some(entry)))) {
                changes.entry(id.sibling(network)).or_default().insert(id.name.clone(), entry);
            }
        }
        match is_outdated {
            true => self.outdated.insert(id),
            false => self.outdated.remove(&id),
        };
    }

    fn entry_of<'a>(&self, namespace: &str, peer: &'a KnownPeer) -> &'a Entry {
        peer.entry(|| {
            let secret = names::gateway_secret(&ObjectId::new(namespace, &peer.network));
            let (_, found) = self.keys.iter().find(|(id, _)| id.name == secret)?;
            found.as_ref().map(|(_, keys)| &keys.private_key)
        })
    }

    /// The node that has the network's clients. The failover knows that before the status does.
    pub fn gateway_of<'a>(&'a self, wireguard: &'a Wireguard) -> &'a str {
        match self.failover.networks.get(&wireguard.id()) {
            Some(Standing::Holder { .. }) => &self.node_name,
            Some(Standing::Replaced(holder)) => holder,
            None => &wireguard.status.gateway,
        }
    }

    pub fn node_name(&self) -> &str {
        &self.node_name
    }

    /// The entries of a network's peers, by name.
    pub fn peers_of(&self, network: &ObjectId) -> BTreeMap<String, Entry> {
        let entries = self.peers.named_in(&network.namespace).filter_map(|(name, peer)| {
            let peer = peer.as_ref().filter(|peer| peer.network == network.name)?;
            Some((name.to_owned(), self.entry_of(&network.namespace, peer).clone()))
        });
        entries.collect()
    }

    /// The network's peers that have not connected since one of their keys changed.
    pub fn outdated_peers(&self, network: &ObjectId) -> impl Iterator<Item = &Arc<Member>> {
        self.outdated.iter().filter(|id| id.namespace == network.namespace).filter_map(|id| {
            let peer = self.peers.get(id)?.as_ref().filter(|peer| peer.network == network.name)?;
            peer.recorded.as_ref().ok()
        })
    }

    fn listed(&self) -> [bool; 7] {
        [
            self.policies.has_answered(),
            self.wireguards.has_listed(),
            self.peers.has_listed(),
            self.keys.has_listed(),
            self.nodes.has_listed(),
            self.services.has_listed(),
            self.api_servers.has_listed(),
        ]
    }

    /// Whether every kind has been listed once. Until then, an object that is missing here may
    /// exist. From then on, a kind that cannot be read does not hold up the others.
    pub fn has_listed(&self) -> bool {
        !self.listed().contains(&false)
    }

    /// Whether the node may be programmed from this cache. A node without the label is programmed
    /// only if this agent already serves it, while its clients move to another gateway.
    pub fn may_program(&self, has_programmed: bool) -> bool {
        self.has_listed() && self.node.is_some() && (has_programmed || !self.has_lost_label())
    }

    /// Whether no network's status names this node as its gateway.
    pub fn has_handed_over(&self) -> bool {
        self.wireguards.values().all(|network| network.status.gateway != self.node_name)
    }

    pub fn take_work(&mut self) -> Option<Work> {
        self.work.take()
    }

    pub fn take_report_awaited(&mut self) -> bool {
        std::mem::take(&mut self.is_report_awaited)
    }

    pub fn needs_label(&self) -> bool {
        self.needs_label
    }

    pub fn has_lost_label(&self) -> bool {
        self.needs_label && self.node.as_ref().is_some_and(|node| !is_labelled(&node.labels))
    }

    pub fn has_lost_daemon_set(&self) -> bool {
        self.daemon_set.has_listed() && self.daemon_set.values().all(|is_deleted| *is_deleted)
    }
}

/// Applies `event`, and returns whether it changed what `cache` keeps.
fn differs<K: Kind, V: PartialEq>(
    cache: &mut Cache<V>,
    event: Event<K>,
    keep: impl FnOnce(K) -> V,
) -> bool {
    cache.apply(event, keep).iter().any(|(id, before)| before.as_ref() != cache.get(id))
}

/// Whether a Node with these labels is a gateway.
pub fn is_labelled(labels: &BTreeMap<String, String>) -> bool {
    labels.get(GATEWAY_LABEL).is_some_and(|value| value == "true")
}

fn gateway_keys(secret: Secret) -> Option<(u64, Arc<GatewayKeys>)> {
    let keys = serde_json::from_slice(&secret.data.as_ref()?.get(KEYS_ENTRY)?.0).ok()?;
    Some((version(&secret), Arc::new(keys)))
}

/// Other nodes' labels are dropped, so that a change to them causes no work.
fn known_node(mut node: Node, own_name: &str) -> KnownNode {
    let is_own = node.metadata.name.as_deref() == Some(own_name);
    let labels = node.metadata.labels.take().filter(|_| is_own).unwrap_or_default();
    let is_cordoned =
        is_own && node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
    KnownNode { labels, is_cordoned, facts: cluster_node(node) }
}

/// A Node's pod ranges and its addresses, the internal ones first.
pub fn cluster_node(mut node: Node) -> ClusterNode {
    let ranges = node.spec.take().and_then(|spec| spec.pod_cidrs).unwrap_or_default();
    ClusterNode {
        pod_ranges: ranges.iter().filter_map(|range| range.parse().ok()).collect(),
        addresses: NodeAddresses::of(node).internal_first().collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::*;
    use super::*;

    /// The pending work: `everything`, or each changed peer as `+network/peer` or `-network/peer`.
    fn work(cache: &mut AgentCache) -> Vec<String> {
        match cache.take_work() {
            None => Vec::new(),
            Some(Work::Everything) => vec!["everything".to_owned()],
            Some(Work::Peers(changes)) => (changes.iter())
                .flat_map(|(network, peers)| {
                    peers.iter().map(|(name, entry)| {
                        format!(
                            "{}{}/{name}",
                            if entry.is_some() { '+' } else { '-' },
                            network.name
                        )
                    })
                })
                .collect(),
        }
    }

    fn work_after(cache: &mut AgentCache, change: Change) -> Vec<String> {
        cache.apply(change);
        work(cache)
    }

    #[test]
    fn nothing_is_programmed_until_every_kind_is_listed_and_the_node_exists() {
        for missing in 0..=listings().len() {
            let mut changes: Vec<_> = listings().into_iter().chain([own_node(true)]).collect();
            let (last, mut cache) = (changes.remove(missing), AgentCache::new(NODE, true));
            changes.into_iter().for_each(|change| cache.apply(change));
            assert!(!cache.may_program(false), "{missing}");
            assert_eq!(work_after(&mut cache, last), ["everything"]);
            assert!(cache.may_program(false));
        }
    }

    #[test]
    fn a_new_listing_takes_effect_as_a_whole_and_removes_only_what_it_lacked() {
        let kept = written::<WireguardPeer>("kept", peer_object("vpn"));
        let Event::Apply(listed) = (*kept).clone() else { unreachable!() };
        let Event::Apply(new) = *written("new", peer_object("vpn")) else { unreachable!() };
        let mut cache = synced([Change::Peer(kept), peer("gone", "vpn")]);
        for event in [Event::Init, Event::InitApply(listed), Event::InitApply(new)] {
            assert!(work_after(&mut cache, Change::Peer(Box::new(event))).is_empty());
        }
        let done = Change::Peer(Box::new(Event::InitDone));
        assert_eq!(work_after(&mut cache, done), ["-vpn/gone", "+vpn/new"]);
    }

    #[test]
    fn a_listed_peer_with_a_reused_version_is_not_taken_for_the_cached_one() {
        let cached = written::<WireguardPeer>("laptop", peer_object("vpn"));
        let Event::Apply(mut listed) = (*cached).clone() else { unreachable!() };
        (listed.spec.disabled, listed.metadata.generation) = (true, Some(2));
        let mut cache = synced([Change::Peer(cached)]);
        for event in [Event::Init, Event::InitApply(listed), Event::InitDone] {
            cache.apply(Change::Peer(Box::new(event)));
        }
        assert!(cache.peers_of(&id("vpn"))["laptop"].is_err());
    }

    #[test]
    fn a_kind_that_is_being_listed_again_holds_up_no_revocation() {
        let mut cache = synced([peer("laptop", "vpn"), Change::Service(Box::new(Event::Init))]);
        assert_eq!(work_after(&mut cache, Change::Peer(deleted("laptop"))), ["-vpn/laptop"]);
        assert!(cache.may_program(true));
    }

    #[test]
    fn a_peer_that_loses_its_status_stays_while_its_spec_names_its_key_and_address() {
        let key = peer_object("vpn")["status"]["accepted"]["publicKey"].take();
        for (public_key, address, stays) in
            [(key.clone(), "10.8.0.2", true), (json!(""), "10.8.0.2", false), (key, "", false)]
        {
            let mut cache = synced([peer("laptop", "vpn")]);
            let spec = json!({"wireguardRef": "vpn", "publicKey": public_key, "address": address});
            cache.apply(Change::Peer(written("laptop", json!({"spec": spec}))));
            assert_eq!(cache.peers_of(&id("vpn"))["laptop"].is_ok(), stays, "{spec}");
        }
    }

    #[test]
    fn a_provisional_record_is_programmed_exactly_while_the_server_key_authenticates_it() {
        let mut cache = synced([provisional_peer("laptop", 1)]);
        assert!(cache.peers_of(&id("vpn"))["laptop"].is_err(), "there is no key yet");
        for (key, is_served) in [(1, true), (2, false), (1, true)] {
            assert_eq!(work_after(&mut cache, server_key("vpn", key)), ["everything"]);
            assert_eq!(cache.peers_of(&id("vpn"))["laptop"].is_ok(), is_served);
        }
        assert!(work_after(&mut cache, peer("laptop", "vpn")).is_empty(), "the status agrees");

        for (name, key, is_served) in [("phone", 1, true), ("forged", 2, false)] {
            cache.apply(provisional_peer(name, key));
            let Some(Work::Peers(changes)) = cache.take_work() else { panic!("{name}") };
            assert_eq!(matches!(changes[&id("vpn")][name], Some(Ok(_))), is_served);
        }
    }

    #[test]
    fn a_report_is_awaited_only_for_a_peer_that_has_a_record_and_is_not_ready() {
        let ready_at = |generation: i64| {
            let mut object = peer_object("vpn");
            let status = json!({"status": "ready", "observedGeneration": generation});
            json_patch::merge(
                &mut object,
                &json!({"metadata": {"generation": 2}, "status": status}),
            );
            Change::Peer(written("laptop", object))
        };
        let mut cache = synced([]);
        assert!(cache.take_report_awaited(), "a listing has ended");
        for (change, is_awaited) in [
            (Change::Peer(written("laptop", json!({}))), false),
            (provisional_peer("laptop", 1), true),
            (ready_at(2), false),
            (ready_at(1), true),
        ] {
            cache.apply(change);
            assert_eq!(cache.take_report_awaited(), is_awaited);
        }
    }

    #[test]
    fn a_changed_peer_is_work_for_that_peer_alone() {
        let mut cache = synced([network("vpn", NODE), peer("other", "vpn")]);
        assert_eq!(work_after(&mut cache, peer("laptop", "vpn")), ["+vpn/laptop"]);
        assert!(work_after(&mut cache, peer("laptop", "vpn")).is_empty(), "nothing differs");
        assert_eq!(work_after(&mut cache, peer("laptop", "lab")), ["+lab/laptop", "-vpn/laptop"]);
        assert_eq!(work_after(&mut cache, Change::Peer(deleted("laptop"))), ["-lab/laptop"]);
    }

    #[test]
    fn a_finalizer_does_not_keep_a_deleted_peer() {
        let (mut cache, mut object) = (synced([peer("laptop", "vpn")]), peer_object("vpn"));
        object["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z");
        assert_eq!(
            work_after(&mut cache, Change::Peer(written("laptop", object))),
            ["-vpn/laptop"]
        );
        assert!(cache.peers_of(&id("vpn")).is_empty());
    }

    #[test]
    fn a_full_pass_includes_the_peers_that_change_before_and_after_its_cause() {
        let mut cache = synced([]);
        cache.apply(peer("before", "vpn"));
        cache.apply(network("vpn", NODE));
        assert_eq!(work_after(&mut cache, peer("after", "vpn")), ["everything"]);
        assert!(work(&mut cache).is_empty());
        assert_eq!(
            work_after(&mut cache, Change::Keys(written("keys", json!({})))),
            ["everything"]
        );
    }

    #[test]
    fn nodes_and_services_cause_work_only_when_their_addresses_change() {
        let changes = |address: &str, label: &str| {
            let metadata = json!({"labels": {"noise": label}});
            let status = json!({"addresses": [{"type": "InternalIP", "address": address}]});
            let (spec, endpoints) =
                (json!({"clusterIPs": [address]}), json!([{"addresses": [address]}]));
            let slice =
                json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints});
            [
                Change::Node(written("two", json!({"metadata": metadata, "status": status}))),
                Change::Service(written("db", json!({"metadata": metadata, "spec": spec}))),
                Change::ApiServers(written("kubernetes", slice)),
            ]
        };
        let mut cache = synced(changes("10.0.0.1", "a"));
        for change in changes("10.0.0.1", "b") {
            assert!(work_after(&mut cache, change).is_empty());
        }
        for change in changes("10.0.0.2", "b") {
            assert_eq!(work_after(&mut cache, change), ["everything"]);
        }
    }

    #[test]
    fn a_node_without_the_label_is_programmed_only_to_finish_its_handover() {
        let mut cache = synced([network("vpn", NODE), own_node(false)]);
        assert!(cache.has_lost_label() && !cache.may_program(false) && cache.may_program(true));
        assert!(!cache.has_handed_over());
        cache.apply(network("vpn", "two"));
        assert!(cache.has_handed_over());
    }

    #[test]
    fn an_agent_without_a_daemon_set_needs_the_label_only_once_its_node_has_had_it() {
        let mut cache = AgentCache::new(NODE, false);
        for (is_gateway, has_lost_label) in [(false, false), (true, false), (false, true)] {
            cache.apply(own_node(is_gateway));
            assert_eq!(cache.has_lost_label(), has_lost_label);
        }
    }

    #[test]
    fn a_deleted_node_object_does_not_stop_the_gateway() {
        let cache = synced([Change::Node(deleted(NODE))]);
        assert!(cache.may_program(true) && !cache.has_lost_label());
    }

    #[test]
    fn the_daemon_set_is_lost_once_it_is_being_deleted() {
        let mut cache = synced([]);
        assert!(!cache.has_lost_daemon_set(), "it has not been listed yet");
        cache.apply(Change::DaemonSet(written("agent", json!({}))));
        cache.apply(Change::DaemonSet(Box::new(Event::InitDone)));
        assert!(!cache.has_lost_daemon_set());
        let going = json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}});
        assert!(work_after(&mut cache, Change::DaemonSet(written("agent", going))).is_empty());
        assert!(cache.has_lost_daemon_set());
    }

    #[test]
    fn a_peer_is_outdated_until_its_condition_clears() {
        let mut cache = synced([outdated_peer("laptop", "vpn")]);
        assert_eq!(cache.outdated_peers(&id("vpn")).count(), 1);
        assert_eq!(cache.outdated_peers(&id("lab")).count(), 0);
        cache.apply(peer("laptop", "vpn"));
        assert_eq!(cache.outdated_peers(&id("vpn")).count(), 0);
    }
}
