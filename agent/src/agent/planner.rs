//! Turns the agent's cache into the inputs of [`wgnode_core::assemble`], and the result of
//! programming them into the report for the controller. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use wgnode_api::{ObjectId, Wireguard};
use wgnode_core::assemble::{
    ClusterFacts, GatewayNode, Inputs, LastGood, NetworkInput, Placement, Role,
};
use wgnode_core::cluster_routes::{ClusterRoutes, RoutedNetwork};
use wgnode_core::keys::PublicKey;
use wgnode_core::policy::Services;
use wgnode_core::pool::Family;

use super::cache::AgentCache;
use crate::failover::Standing;
use crate::kube::conditions::{is_accepted, is_unmanaged};
use crate::kube::names;
use crate::kube::policies::PolicyCache;
use crate::kube::report::{
    Floating, GatewayReport, MOST_NAMED, ServedNetwork, generation, record_hash,
};
use crate::node::Report;

#[derive(Default)]
pub struct NodePlanner {
    /// The install namespace, which has the gateway Secrets.
    namespace: String,
    /// The address at which this process reaches the API server.
    pub api_server: Option<IpAddr>,
    /// The cluster's Service ranges. `None` until the API server has answered.
    pub service_ranges: Option<Vec<IpNetwork>>,
    /// This machine's main address, reported if the Node object lists no address.
    pub main_address: Option<IpAddr>,
    /// Where Services should send clients, as of the last plan.
    addresses: Vec<IpAddr>,
    /// For each network of the last plan, the part of its report that says what was applied.
    versions: BTreeMap<ObjectId, ServedNetwork>,
    /// The networks whose clients may have WireGuard sessions on this node.
    has_clients: BTreeSet<ObjectId>,
}

pub struct Plan {
    pub inputs: Inputs,
    /// Networks whose clients have moved to another gateway since the last plan. Their sessions on
    /// this node must be ended.
    pub demoted: Vec<ObjectId>,
}

impl NodePlanner {
    /// `last_report` is that of the previous agent on this node, whose sessions the kernel still has.
    pub fn new(namespace: &str, last_report: GatewayReport) -> Self {
        let networks = last_report.networks.into_iter();
        let has_clients = networks.filter(|(_, served)| served.has_clients).map(|(id, _)| id);
        let has_clients = has_clients.collect();
        Self { namespace: namespace.to_owned(), has_clients, ..Self::default() }
    }

    pub fn plan(&mut self, cache: &AgentCache, last_good: &mut LastGood) -> Plan {
        let node = cache.node.clone().unwrap_or_default();
        let gateway = GatewayNode { name: cache.node_name().to_owned(), labels: node.labels };
        self.addresses = self.one_per_family(&node.facts.addresses);
        self.versions.clear();

        let (mut networks, mut demoted) = (Vec::new(), Vec::new());
        for (id, wireguard) in cache.wireguards.iter() {
            let mut input = network_input(wireguard.clone(), last_good);
            cache.gateway_of(wireguard).clone_into(&mut input.wireguard.status.gateway);
            // Only served networks get their peers, so the others cost this node no memory.
            let Placement::Served(role) = input.placement(Some(&gateway)) else { continue };
            let secret = ObjectId::new(&self.namespace, names::gateway_secret(id));
            let (version, keys) = cache.keys.get(&secret).cloned().flatten().unzip();
            (input.keys, input.peers) = (keys, cache.peers_of(id));
            let status = &input.wireguard.status;
            let applied = ServedNetwork {
                record: status.accepted.as_ref().map(record_hash).unwrap_or_default(),
                generation: Some(generation(wireguard, status.observed_generation)),
                keys_version: version.unwrap_or(0),
                policies: Some(match cache.policies.error {
                    Some(_) => String::new(),
                    None => cache.policies.digest(id),
                }),
                ..ServedNetwork::default()
            };
            self.versions.insert(id.clone(), applied);
            // While no gateway is chosen, the clients have nowhere else to go.
            if role != Role::Standby {
                self.has_clients.insert(id.clone());
            } else if !status.gateway.is_empty() && self.has_clients.contains(id) {
                demoted.push(id.clone());
            }
            networks.push(input);
        }
        let mut inputs = Inputs {
            networks,
            services: Arc::new(services(cache)),
            gateway: Some(gateway),
            cluster: self.cluster_facts(cache),
            cluster_routes: cluster_routes(cache),
            ..policies(cache)
        };
        last_good.restrict(&mut inputs);
        for input in inputs.networks.iter().filter(|input| input.restrictions.lacks_policies) {
            self.versions.entry(input.wireguard.id()).and_modify(|applied| applied.policies = None);
        }
        Plan { inputs, demoted }
    }

    /// Until this is called, each plan names the network as demoted.
    pub fn note_sessions_ended(&mut self, network: &ObjectId) {
        self.has_clients.remove(network);
    }

    pub fn has_clients(&self, network: &ObjectId) -> bool {
        self.has_clients.contains(network)
    }

    /// Whether this gateway knows the network's policies.
    pub fn can_enforce(&self, network: &ObjectId) -> bool {
        self.versions.get(network).is_some_and(|applied| applied.policies.is_some())
    }

    /// The address at which other gateways reach this one.
    pub fn address(&self) -> Option<IpAddr> {
        self.addresses.first().copied()
    }

    fn one_per_family(&self, listed: &[IpAddr]) -> Vec<IpAddr> {
        let known = if listed.is_empty() { self.main_address.as_slice() } else { listed };
        let first_of = |family| known.iter().copied().find(|known| Family::of(*known) == family);
        Family::ALL.into_iter().filter_map(first_of).collect()
    }

    fn cluster_facts(&self, cache: &AgentCache) -> ClusterFacts {
        let api_servers = cache.api_servers.values().flatten().chain(&self.api_server);
        ClusterFacts {
            service_ranges: self.service_ranges.clone().unwrap_or_default(),
            api_servers: api_servers.copied().collect(),
            nodes: cache.nodes.values().map(|node| node.facts.clone()).collect(),
        }
    }

    /// `programmed` is the result of the last pass. `keys_in_use` gives the fingerprint of a peer's
    /// keys once it has completed a handshake with them.
    pub fn report(
        &self,
        cache: &AgentCache,
        programmed: &Report,
        keys_in_use: impl Fn(&ObjectId, PublicKey) -> Option<String>,
    ) -> GatewayReport {
        // The report must fit an annotation. Each network gets an equal share of the refused peers
        // that it can name, so that one network's refusals cannot crowd out another's.
        let refusing = programmed.values().filter(|network| !network.refused.is_empty());
        let share = MOST_NAMED.div_ceil(refusing.count().max(1));
        let mut connected_left = MOST_NAMED;
        let networks = programmed.iter().filter_map(|(id, network)| {
            let applied = self.versions.get(id)?.clone();
            let connected = (cache.outdated_peers(id))
                .filter_map(|peer| Some((peer.name.clone(), keys_in_use(id, peer.public_key)?)));
            let refused = network.refused.iter().map(|(peer, cause)| (peer.clone(), cause.clone()));
            let is_holding =
                cache.failover.networks.get(id) == Some(&Standing::Holder { has_addresses: true });
            let served = ServedNetwork {
                floating: network.can_float.map(|is_able| match (is_able, is_holding) {
                    (false, _) => Floating::Unable,
                    (true, false) => Floating::Able,
                    (true, true) => Floating::Holding,
                }),
                implementation: network.implementation,
                error: network.error.clone(),
                warning: network.warning.clone(),
                warns_of_sites: network.warns_of_sites,
                has_clients: self.has_clients.contains(id),
                refused_more: network.refused.len() > share,
                refused: refused.take(share).collect(),
                connected: connected.take(connected_left).collect(),
                ..applied
            };
            connected_left -= served.connected.len();
            Some((id.clone(), served))
        });
        GatewayReport {
            networks: networks.collect(),
            addresses: self.addresses.clone(),
            peers_version: cache.peers.newest(),
            reads_provisional_records: true,
            follows_leases: true,
            policy_error: cache.policies.error.clone(),
            contact: cache.failover.contact.clone(),
            portal: None,
            is_cordoned: cache.node.as_ref().is_some_and(|node| node.is_cordoned),
        }
    }
}

/// What is known while only the peers are sure to be listed. The networks, policies and Services that cannot
/// be read are taken from `last_good`. That is too little to serve from, but enough to revoke.
pub fn partial_inputs(cache: &AgentCache, last_good: &LastGood) -> Inputs {
    let wireguards: Vec<Wireguard> = match cache.wireguards.has_listed() {
        true => cache.wireguards.values().cloned().collect(),
        false => last_good.networks().collect(),
    };
    let networks = wireguards.into_iter().map(|wireguard| {
        let peers = cache.peers_of(&wireguard.id());
        let input = network_input(wireguard, last_good);
        // A remembered network has no spec, and so none that the controller could have accepted.
        NetworkInput {
            peers,
            is_accepted: input.is_accepted && cache.wireguards.has_listed(),
            ..input
        }
    });
    let services =
        if cache.services.has_listed() { services(cache) } else { last_good.services().clone() };
    let mut inputs =
        Inputs { networks: networks.collect(), services: Arc::new(services), ..policies(cache) };
    last_good.clone().restrict(&mut inputs);
    inputs
}

fn cluster_routes(cache: &AgentCache) -> ClusterRoutes {
    let routed = |wireguard| RoutedNetwork::of(wireguard, cache.gateway_of(wireguard));
    let networks: Vec<_> = cache.wireguards.values().filter_map(routed).collect();
    let nodes = cache.nodes.iter().filter(|_| !networks.is_empty());
    let nodes = nodes.map(|(id, node)| (id.name.clone(), node.facts.clone())).collect();
    ClusterRoutes { node: cache.node_name().to_owned(), nodes, networks }
}

fn policies(cache: &AgentCache) -> Inputs {
    let PolicyCache { objects, error } = &cache.policies;
    let unlisted = (!objects.has_listed()).then(|| "policies are not listed yet".to_owned());
    let (policies, policy_error) =
        (objects.values().cloned().collect(), error.clone().or(unlisted));
    Inputs { policies, policy_error, ..Inputs::default() }
}

fn services(cache: &AgentCache) -> Services {
    cache.services.iter().map(|(id, addresses)| (id.clone(), addresses.clone())).collect()
}

fn network_input(wireguard: Wireguard, last_good: &LastGood) -> NetworkInput {
    let mut input = NetworkInput {
        is_rolled_back: names::is_rolled_back(&wireguard) || is_unmanaged(&wireguard),
        is_accepted: is_accepted(&wireguard),
        wireguard,
        ..NetworkInput::default()
    };
    last_good.restore_record(&mut input);
    input
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use serde_json::json;
    use wgnode_core::assemble::{NodeFacts, assemble};
    use wgnode_core::keys::{GatewayKeys, SecretKey};

    use super::super::cache::Change;
    use super::super::fixtures::*;
    use super::*;
    use crate::node::NetworkReport;

    fn planner() -> NodePlanner {
        NodePlanner::new(INSTALL, GatewayReport::default())
    }

    /// The report after a plan, when each named network has refused that many peers.
    fn report(
        planner: &mut NodePlanner,
        cache: &AgentCache,
        refusals: &[(&str, usize)],
    ) -> GatewayReport {
        planner.plan(cache, &mut LastGood::default());
        let programmed = refusals.iter().map(|(name, count)| {
            let refused = (0..*count).map(|n| (format!("p{n}"), "overlaps".to_owned())).collect();
            (id(name), NetworkReport { refused, ..NetworkReport::default() })
        });
        planner.report(cache, &programmed.collect(), |_, _| Some("keys".to_owned()))
    }

    #[test]
    fn a_network_gets_its_own_peers_and_the_keys_of_its_gateway_secret() {
        let keys = GatewayKeys {
            private_key: SecretKey::from_bytes([7; 32]),
            preshared_keys: BTreeMap::new(),
        };
        let data = json!({names::KEYS_ENTRY: ByteString(serde_json::to_vec(&keys).unwrap())});
        let secret = json!({"metadata": {"namespace": INSTALL}, "data": data});
        let mut foreign = peer_object("vpn");
        foreign["metadata"]["namespace"] = json!("other");
        let cache = synced([
            network("vpn", NODE),
            network("keyless", NODE),
            peer("laptop", "vpn"),
            peer("phone", "keyless"),
            Change::Peer(written("foreign", foreign)),
            Change::Keys(written(&names::gateway_secret(&id("vpn")), secret)),
        ]);
        let [keyless, vpn] = planner()
            .plan(&cache, &mut LastGood::default())
            .inputs
            .desired()
            .networks
            .try_into()
            .unwrap();
        assert!(vpn.peers.keys().eq(["laptop"]) && keyless.peers.keys().eq(["phone"]));
        assert_eq!((vpn.keys.as_deref(), keyless.keys), (Some(&keys), None));

        let networks = report(&mut planner(), &cache, &[("vpn", 0), ("keyless", 0)]).networks;
        assert!(
            networks[&id("vpn")].keys_version > 0 && networks[&id("keyless")].keys_version == 0
        );
        let record = cache.wireguards.get(&id("vpn")).unwrap().status.accepted.as_ref().unwrap();
        assert_eq!(networks[&id("vpn")].record, record_hash(record));
    }

    #[test]
    fn networks_that_this_node_does_not_serve_hold_no_peers_and_are_not_reported() {
        let (mut elsewhere, mut rolled_back) = (network_object("two"), network_object(NODE));
        elsewhere["status"]["accepted"]["nodeSelector"] = json!({"zone": "b"});
        rolled_back["metadata"]["annotations"] = json!({names::MIGRATION: names::ROLLED_BACK});
        let objects = [("elsewhere", elsewhere), ("old", rolled_back), ("restored", json!({}))];
        let cache = synced(objects.into_iter().flat_map(|(name, object)| {
            [Change::Wireguard(written(name, object)), peer(&format!("of-{name}"), name)]
        }));
        let inputs = planner().plan(&cache, &mut LastGood::default()).inputs;
        assert!(inputs.networks.is_empty());
        assert!(report(&mut planner(), &cache, &[("restored", 0)]).networks.is_empty());
    }

    #[test]
    fn peers_are_revoked_with_the_remembered_network_when_its_record_or_its_kind_is_unreadable() {
        let (mut cache, mut last_good) = (synced([network("vpn", NODE)]), LastGood::default());
        let changes = || [peer("kept", "vpn"), peer("gone", "vpn"), Change::Peer(deleted("gone"))];
        planner().plan(&cache, &mut last_good);
        cache.apply(Change::Wireguard(written("vpn", json!({}))));
        changes().into_iter().for_each(|change| cache.apply(change));
        let wiped = planner().plan(&cache, &mut last_good).inputs;

        let mut restarted = AgentCache::new(NODE, true);
        changes().into_iter().for_each(|change| restarted.apply(change));
        for inputs in [wiped, partial_inputs(&restarted, &last_good)] {
            assert!(inputs.desired().networks[0].peers.keys().eq(["kept"]));
        }
    }

    #[test]
    fn a_route_cannot_capture_a_cluster_address_that_the_gateway_has_no_route_to() {
        let status = json!({"addresses": [{"type": "InternalIP", "address": "10.50.0.7"}]});
        let far = json!({"spec": {"podCIDRs": ["10.60.0.0/24"]}, "status": status});
        let slice = json!({"addressType": "IPv4", "endpoints": [{"addresses": ["10.40.0.1"]}]});
        let mut cache = synced([
            network("vpn", NODE),
            Change::Node(written("far", far)),
            Change::ApiServers(written("kubernetes", slice)),
        ]);
        let mut planner = planner();
        planner.api_server = Some([10, 41, 0, 1].into());
        planner.service_ranges = Some(vec!["10.96.0.0/12".parse().unwrap()]);
        for (route, cause) in [
            ("10.50.0.0/24", "a node's address"),
            ("10.60.0.0/16", "a node's pod range"),
            ("10.40.0.0/24", "the API server's address"),
            ("10.41.0.0/24", "the API server's address"),
            ("10.100.0.0/24", "the Service range"),
        ] {
            let mut site = peer_object("vpn");
            site["spec"]["routes"] = json!([route]);
            site["status"]["accepted"]["routes"] = json!([route]);
            cache.apply(Change::Peer(written("site", site)));
            let inputs = planner.plan(&cache, &mut LastGood::default()).inputs;
            let assembly = assemble(&inputs, &NodeFacts::default(), jiff::Timestamp::UNIX_EPOCH);
            assert!(assembly.networks[0].refused["site"].ends_with(cause), "{route}");
        }
    }

    #[test]
    fn a_rule_follows_the_addresses_of_its_service() {
        let mut laptop = peer_object("vpn");
        laptop["spec"]["egressNetworkPolicies"] =
            json!([{"action": "Accept", "to": {"service": {"name": "db"}}}]);
        let mut cache = synced([network("vpn", NODE), Change::Peer(written("laptop", laptop))]);
        let service = |ip| Change::Service(written("db", json!({"spec": {"clusterIPs": [ip]}})));
        for (change, last_rule) in [
            (service("10.96.0.1"), "accept to 10.96.0.1/32"),
            (service("10.96.0.2"), "accept to 10.96.0.2/32"),
            (Change::Service(deleted("db")), "accept ICMP to 10.8.0.1/32"),
        ] {
            cache.apply(change);
            let vpn = planner()
                .plan(&cache, &mut LastGood::default())
                .inputs
                .desired()
                .networks
                .remove(0);
            let rules = vpn.rules_for(vpn.members().next().unwrap()).unwrap();
            assert_eq!(rules.last().unwrap().to_string(), last_rule);
        }
    }

    #[test]
    fn sessions_are_ended_once_and_only_after_clients_have_moved_to_another_gateway() {
        let (mut cache, mut planner) = (synced([]), planner());
        for (gateway, is_demoted, has_clients) in [
            ("two", false, false),
            (NODE, false, true),
            ("", false, true),
            ("two", true, false),
            ("two", false, false),
        ] {
            cache.apply(network("vpn", gateway));
            // The second plan stands for the one after a pass that failed.
            for _ in 0..2 {
                assert_eq!(
                    planner.plan(&cache, &mut LastGood::default()).demoted == [id("vpn")],
                    is_demoted,
                    "{gateway}"
                );
            }
            planner
                .plan(&cache, &mut LastGood::default())
                .demoted
                .iter()
                .for_each(|id| planner.note_sessions_ended(id));
            let served = &report(&mut planner, &cache, &[("vpn", 0)]).networks[&id("vpn")];
            assert_eq!(served.has_clients, has_clients, "{gateway}");
        }
    }

    #[test]
    fn an_active_active_network_keeps_its_sessions_on_every_gateway() {
        let (mut cache, mut planner) = (synced([network("vpn", NODE)]), planner());
        planner.plan(&cache, &mut LastGood::default());
        let mut shared = network_object("two");
        shared["status"]["accepted"]["activeActive"] = json!(true);
        shared["status"]["accepted"]["peerIsolation"] = json!(true);
        cache.apply(Change::Wireguard(written("vpn", shared)));
        let plan = planner.plan(&cache, &mut LastGood::default());
        assert!(plan.demoted.is_empty());
        assert_eq!(plan.inputs.desired().roles[&id("vpn")], Role::Shared);
    }

    #[test]
    fn a_restarted_agent_ends_the_sessions_of_clients_that_moved_while_it_was_down() {
        let before = synced([network("vpn", NODE), network("idle", "two")]);
        let last_report = report(&mut planner(), &before, &[("vpn", 0), ("idle", 0)]);
        let after = synced([network("vpn", "two"), network("idle", "two")]);
        assert_eq!(
            NodePlanner::new(INSTALL, last_report).plan(&after, &mut LastGood::default()).demoted,
            [id("vpn")]
        );
    }

    #[test]
    fn the_report_has_one_address_of_each_family_internal_first_or_else_the_machines_own() {
        let mut planner = planner();
        planner.main_address = Some([192, 0, 2, 1].into());
        let mut cache = synced([]);
        assert_eq!(json!(report(&mut planner, &cache, &[]).addresses), json!(["192.0.2.1"]));

        let addresses = [
            ("ExternalIP", "2001:db8::1"),
            ("ExternalIP", "198.51.100.1"),
            ("InternalIP", "10.0.0.1"),
        ]
        .map(|(kind, address)| json!({"type": kind, "address": address}));
        cache.apply(Change::Node(written(NODE, json!({"status": {"addresses": addresses}}))));
        let reported = report(&mut planner, &cache, &[]).addresses;
        assert_eq!(json!(reported), json!(["10.0.0.1", "2001:db8::1"]));
    }

    #[test]
    fn one_networks_refusals_do_not_crowd_out_anothers() {
        let cache = synced(["a", "b", "c"].map(|name| network(name, NODE)));
        let networks = report(&mut planner(), &cache, &[("a", 1000), ("b", 1), ("c", 0)]).networks;
        let named = |name| (networks[&id(name)].refused.len(), networks[&id(name)].refused_more);
        assert_eq!([named("a"), named("b")], [(MOST_NAMED / 2, true), (1, false)]);
    }

    #[test]
    fn the_report_names_a_bounded_number_of_outdated_peers_that_have_connected_again() {
        let rotated = (0..MOST_NAMED).map(|n| outdated_peer(&format!("p{n}"), "b"));
        let others = [network("a", NODE), network("b", NODE), peer("current", "a")];
        let cache = synced(rotated.chain(others).chain([outdated_peer("laptop", "a")]));
        let mut planner = planner();
        let all = report(&mut planner, &cache, &[("a", 0), ("b", 0)]);
        assert!(all.networks[&id("a")].connected.keys().eq(["laptop"]));
        assert_eq!(all.networks[&id("b")].connected.len(), MOST_NAMED - 1);
        assert!(all.peers_version > 0 && all.peers_version == cache.peers.newest());

        let programmed = [(id("a"), NetworkReport::default())].into();
        let silent = planner.report(&cache, &programmed, |_, _| None);
        assert!(silent.networks[&id("a")].connected.is_empty());
    }
}
