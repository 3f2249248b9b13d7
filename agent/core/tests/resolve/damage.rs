//! No damage to a gateway's inputs lets a peer reach what the last good state forbade.
//!
//! Users edit, a controller runs now and then, and inputs are dropped, emptied, made invalid and
//! rolled back. After each step, the gateway's verdicts are compared with a model that knows only
//! what the users have written.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use wgnode_api::{ObjectId, Wireguard, WireguardPeer};
use wgnode_core::assemble::{Inputs, LastGood, NetworkInput, NodeFacts, assemble, peer_entry};
use wgnode_core::keys::PublicKey;
use wgnode_core::policy::{Protocol, Services};
use wgnode_core::resolve::Verdict;

use crate::Store;

const PEERS: usize = 2;
const HOSTS: u8 = 3;
const KEYS: u8 = 2;
const TAKEN_PORT: u16 = 51900;

#[derive(Clone, Copy, Debug)]
enum To {
    Host(u8),
    Service,
    Anywhere,
}

/// Each rule's verdict, true for `Accept`, and destination. No rules allow everything.
type Rules = Vec<(bool, To)>;

#[derive(Clone, Copy, Debug)]
enum Mistake {
    Mtu,
    /// Only the controller can tell that this spec is invalid.
    TakenPort,
    Rule,
    WrongType,
}

#[derive(Clone, Debug)]
struct PeerSpec {
    key: u8,
    rules: Rules,
    /// A field that takes the peer off the gateway, or makes it invalid.
    off: Option<Value>,
}

#[derive(Clone, Debug)]
enum Step {
    EditNetwork(Rules, Option<Mistake>),
    /// `None` deletes the peer.
    EditPeer(usize, Option<PeerSpec>),
    MoveService(u8),
    RunController,
    /// With `true` the Service is there and has no address.
    LoseService(bool),
    WipeRecord,
    GarbleRecord,
    /// Puts back every status as it was after an earlier run of the controller.
    RollBackRecords(prop::sample::Index),
    RestartGateway,
}

fn steps() -> impl Strategy<Value = Step> {
    let to = || prop_oneof![(0..HOSTS).prop_map(To::Host), Just(To::Service), Just(To::Anywhere)];
    let rules = move || vec((any::<bool>(), to()), 0..4);
    let mistakes = vec![Mistake::Mtu, Mistake::TakenPort, Mistake::Rule, Mistake::WrongType];
    let off = prop::sample::select(vec![
        json!({"disabled": true}),
        json!({"expiresAt": "2020-01-01T00:00:00Z"}),
        json!({"address": "nowhere"}),
        json!({"disabled": "yes"}),
    ]);
    let own_rules = prop_oneof![Just(Rules::new()), rules()];
    let peer = (0..KEYS, own_rules, option::weighted(0.2, off))
        .prop_map(|(key, rules, off)| PeerSpec { key, rules, off });
    prop_oneof![
        4 => (rules(), option::of(prop::sample::select(mistakes)))
            .prop_map(|(rules, mistake)| Step::EditNetwork(rules, mistake)),
        4 => (0..PEERS, option::weighted(0.9, peer)).prop_map(|(n, spec)| Step::EditPeer(n, spec)),
        2 => (0..HOSTS).prop_map(Step::MoveService),
        4 => Just(Step::RunController),
        1 => any::<bool>().prop_map(Step::LoseService),
        1 => Just(Step::WipeRecord),
        1 => Just(Step::GarbleRecord),
        1 => any::<prop::sample::Index>().prop_map(Step::RollBackRecords),
        1 => Just(Step::RestartGateway),
    ]
}

fn address(host: u8) -> IpAddr {
    [203, 0, 113, host].into()
}

fn key(peer: usize, number: u8) -> PublicKey {
    PublicKey([1 + peer as u8 * KEYS + number; 32])
}

fn written(rules: &Rules) -> Vec<Value> {
    let rule = |(accepts, to): &(bool, To)| {
        let to = match to {
            To::Host(host) => json!({"ip": address(*host)}),
            To::Service => json!({"service": {"name": "db"}}),
            To::Anywhere => json!({}),
        };
        json!({"action": if *accepts { "Accept" } else { "Reject" }, "to": to})
    };
    rules.iter().map(rule).collect()
}

/// What users have written, as far as it was valid.
#[derive(Default)]
struct Model {
    default_rules: Rules,
    peers: BTreeMap<usize, PeerSpec>,
    /// The last address that the Service had.
    service: Option<u8>,
}

impl Model {
    fn allows(&self, peer: usize, public_key: PublicKey, host: u8) -> bool {
        let Some(spec) = self.peers.get(&peer) else { return false };
        let rules = if spec.rules.is_empty() { &self.default_rules } else { &spec.rules };
        let first = rules.iter().find(|(_, to)| match to {
            To::Host(named) => *named == host,
            To::Service => self.service == Some(host),
            To::Anywhere => true,
        });
        spec.off.is_none()
            && key(peer, spec.key) == public_key
            && first.map_or(rules.is_empty(), |(accepts, _)| *accepts)
    }
}

struct System {
    store: Store,
    services: Services,
    is_accepted: bool,
    history: Vec<Store>,
    memory: LastGood,
    model: Model,
}

impl System {
    /// The network's first rule names the Service and decides nothing, so the gateway knows the
    /// Service's address from the start.
    fn new() -> Self {
        let mut store = Store::new(json!({}));
        store.surroundings.ports_taken.insert(TAKEN_PORT);
        let (services, history, memory, model) = Default::default();
        let mut system = Self { store, services, is_accepted: false, history, memory, model };
        let rules = vec![(true, To::Service), (true, To::Anywhere)];
        for step in [Step::MoveService(0), Step::EditNetwork(rules, None), Step::RunController] {
            system.take(step);
        }
        system.verdicts();
        system
    }

    fn take(&mut self, step: Step) {
        let (service, status) = (ObjectId::new("team", "db"), &mut self.store.wireguard.status);
        match step {
            Step::EditNetwork(rules, mistake) => self.edit_network(rules, mistake),
            Step::EditPeer(peer, spec) => self.edit_peer(peer, spec),
            Step::MoveService(host) => {
                self.services.insert(service, vec![address(host)]);
                self.model.service = Some(host);
            }
            Step::RunController => {
                self.is_accepted = self.store.converge().network.verdict == Verdict::Accepted;
                self.history.push(self.store.clone());
            }
            Step::LoseService(true) => _ = self.services.insert(service, Vec::new()),
            Step::LoseService(false) => self.services.clear(),
            Step::WipeRecord => (status.accepted, self.is_accepted) = (None, false),
            Step::GarbleRecord => status.accepted.iter_mut().for_each(|r| r.mtu = Some(1)),
            Step::RollBackRecords(index) => {
                let old = index.get(&self.history);
                (*status, self.is_accepted) = (old.wireguard.status.clone(), false);
                for peer in &mut self.store.peers {
                    let old = old.peers.iter().find(|old| old.name() == peer.name());
                    peer.status = old.map(|old| old.status.clone()).unwrap_or_default();
                }
            }
            Step::RestartGateway => {
                self.memory = serde_json::from_value(json!(self.memory)).unwrap()
            }
        }
    }

    fn edit_network(&mut self, rules: Rules, mistake: Option<Mistake>) {
        let mut spec = json!({"egressNetworkPolicies": written(&rules)});
        match mistake {
            None => self.model.default_rules = rules,
            Some(Mistake::Mtu) => spec["mtu"] = json!("1"),
            Some(Mistake::TakenPort) => spec["agentListenPort"] = json!(TAKEN_PORT),
            Some(Mistake::Rule) => spec["egressNetworkPolicies"] = json!([{"to": {"ip": "db"}}]),
            Some(Mistake::WrongType) => spec["port"] = json!("many"),
        }
        let old = &self.store.wireguard;
        let object = json!({"metadata": old.metadata, "spec": spec, "status": old.status});
        self.store.wireguard = serde_json::from_value::<Wireguard>(object).unwrap();
        self.is_accepted = false;
    }

    fn edit_peer(&mut self, peer: usize, spec: Option<PeerSpec>) {
        let name = peer.to_string();
        let old = self.store.peers.extract_if(.., |old| old.name() == name).next();
        self.model.peers.remove(&peer);
        let Some(spec) = spec else { return };
        let mut fields = spec.off.clone().unwrap_or(json!({}));
        fields["publicKey"] = json!(key(peer, spec.key).to_string());
        fields["egressNetworkPolicies"] = json!(written(&spec.rules));
        self.store.add(&name, 0, fields);
        let new: &mut WireguardPeer = self.store.peers.last_mut().unwrap();
        new.status = old.map(|old| old.status).unwrap_or_default();
        self.model.peers.insert(peer, spec);
    }

    /// The peers, keys and hosts that the gateway lets through.
    fn verdicts(&mut self) -> Vec<(usize, PublicKey, u8)> {
        let peers = self.store.peers.iter();
        let mut input = NetworkInput {
            wireguard: self.store.wireguard.clone(),
            is_accepted: self.is_accepted,
            peers: peers.map(|peer| (peer.name().to_owned(), peer_entry(peer).unwrap())).collect(),
            ..NetworkInput::default()
        };
        self.memory.restore_record(&mut input);
        let services = Arc::new(self.services.clone());
        let mut inputs = Inputs { networks: vec![input], services, ..Inputs::default() };
        self.memory.restrict(&mut inputs);
        let now: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        let network = assemble(&inputs, &NodeFacts::default(), now).networks.remove(0).network;
        let all = network.members().flat_map(|member| (0..HOSTS).map(move |host| (member, host)));
        all.filter(|(member, host)| {
            network.accepts(member, address(*host), Some(Protocol::Tcp), 80)
        })
        .map(|(member, host)| (member.name.parse().unwrap(), member.public_key, host))
        .collect()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(51820),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_damage_opens_anything_and_repairing_it_restores_all_access(steps in vec(steps(), 1..30)) {
        let mut system = System::new();
        for step in steps {
            system.take(step);
            for (peer, key, host) in system.verdicts() {
                prop_assert!(system.model.allows(peer, key, host), "peer {peer} reaches host {host}");
            }
        }

        let (rules, host) = (system.model.default_rules.clone(), system.model.service.unwrap());
        for step in [Step::EditNetwork(rules, None), Step::MoveService(host), Step::RunController] {
            system.take(step);
        }
        let model = &system.model;
        let all = model.peers.iter().flat_map(|(peer, spec)| (0..HOSTS).map(|host| (*peer, key(*peer, spec.key), host)));
        let allowed: Vec<_> = all.filter(|(peer, key, host)| model.allows(*peer, *key, *host)).collect();
        prop_assert_eq!(system.verdicts(), allowed);
    }
}
