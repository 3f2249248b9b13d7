//! A simulated cluster, and what a test does to it as a user would.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use wgnode_api::ObjectId;

use super::agent::Agent;
use super::process::Process;
use super::server::{Fault, Server};
use crate::controller::cache::ControllerCache;
use crate::controller::cache::watches::TICK;
use crate::controller::failover::Failover;
use crate::controller::options::Options;
use crate::controller::request::{Kind, secret_value};
use crate::kube::clock::Now;
use crate::kube::names::DEFAULT_NAMESPACE;

pub const NETWORK: &str = "Wireguard";
pub const PEER: &str = "WireguardPeer";
pub const POLICY: &str = "WireguardPolicy";

const NETWORK_KINDS: [&str; 5] = [NETWORK, "Service", "EndpointSlice", "Deployment", "Lease"];
const OTHER_KINDS: [&str; 6] = [PEER, POLICY, "cluster-ips", "Secret", "Node", "kube-dns"];
const STEPS_IN_A_TICK: u32 = 2;

pub struct Cluster {
    pub server: Server,
    pub agents: BTreeMap<&'static str, Agent>,
    pub now: Now,
    /// `None` while the main loop does not run.
    pub main: Option<Process<ControllerCache>>,
    failover: Process<Failover>,
    steps: u32,
}

/// `name` in the namespace `default`, or `namespace/name`.
fn id(name: &str) -> ObjectId {
    name.to_owned().try_into().unwrap_or_else(|_| ObjectId::new("default", name))
}

impl Cluster {
    pub fn new(seed: u64) -> Self {
        let (main, failover) = start_controller();
        let now = Now { time: "2030-01-01T00:00:00Z".parse().unwrap(), ..Now::read() };
        Self { server: Server::new(seed), agents: BTreeMap::new(), now, main, failover, steps: 0 }
    }

    /// With the gateway `one`, and the network `vpn` with these peers, all ready.
    pub fn serving(spec: Value, peers: &[&str]) -> Self {
        let mut cluster = Self::new(0);
        cluster.start_gateway("one");
        cluster.add_network("vpn", spec);
        peers.iter().for_each(|name| cluster.add_peer(name, json!({})));
        cluster.settle();
        peers.iter().for_each(|name| assert_eq!(cluster.reason(PEER, name), "Programmed"));
        cluster
    }

    /// The gateways `one`, `two` and `three` are at 172.30.0.1, .2 and .3.
    pub fn start_gateway(&mut self, node: &'static str) {
        let number = ["one", "two", "three"].iter().position(|name| *name == node).unwrap() + 1;
        self.agents.insert(node, Agent::new(format!("172.30.0.{number}").parse().unwrap()));
    }

    /// A request that the old controller has sent may still be applied.
    pub fn restart_controller(&mut self) {
        let sent = self.main.iter().flat_map(|main| &main.sent).chain(&self.failover.sent);
        sent.for_each(|request| _ = self.server.serve(request));
        (self.main, self.failover) = start_controller();
    }

    pub fn fault(&mut self, kind: Kind, prefix: &'static str, fault: Fault) {
        self.server.faults.push((kind, prefix, fault));
    }

    pub fn step(&mut self) {
        // During chaos, time passes while requests are in flight.
        for round in 0..if self.server.is_chaotic { 3 } else { usize::MAX } {
            assert!(round < 2000, "a busy loop: {:?}", self.server.requests.rchunks(8).next());
            for (node, agent) in &mut self.agents {
                agent.step(node, &mut self.server.store, self.now);
            }
            let main = self.main.as_mut().is_some_and(|main| main.step(&mut self.server, self.now));
            if !(self.failover.step(&mut self.server, self.now) || main) {
                break;
            }
        }
        (self.now, self.steps) = (self.now.after(TICK / STEPS_IN_A_TICK), self.steps + 1);
        if self.steps.is_multiple_of(STEPS_IN_A_TICK) {
            self.main.iter_mut().for_each(|main| main.tick(self.now));
            self.failover.tick(self.now);
        }
    }

    /// Returns the requests that were served meanwhile.
    pub fn run(&mut self, seconds: u64) -> Vec<String> {
        let (first, end) =
            (self.server.requests.len(), self.now.after(Duration::from_secs(seconds)));
        while self.now.instant < end.instant {
            self.step();
        }
        self.server.requests[first..].to_vec()
    }

    /// Long enough for all that follows from a change, and too short for a Lease to expire.
    pub fn settle(&mut self) -> Vec<String> {
        self.run(2)
    }

    /// Creates the object, or merges `body` into it.
    pub fn apply(&mut self, kind: &str, name: &str, body: Value) {
        let (store, id) = (&mut self.server.store, id(name));
        match store.patch(kind, &id, &body, false) {
            Ok(_) => store.patch(kind, &id, &body, true).unwrap(),
            Err(_) => store.create(kind, &id, &body).unwrap(),
        };
    }

    /// Changes a spec, and returns the requests that follow.
    pub fn edit(&mut self, kind: &str, name: &str, spec: Value) -> Vec<String> {
        self.apply(kind, name, json!({"spec": spec}));
        self.settle()
    }

    pub fn delete(&mut self, kind: &str, name: &str) -> Value {
        self.server.store.delete(kind, &id(name)).unwrap()
    }

    /// Clients reach it at vpn.example.com, unless the spec has an `externalAddress`.
    pub fn add_network(&mut self, name: &str, mut spec: Value) {
        let fields = spec.as_object_mut().unwrap();
        fields.entry("externalAddress").or_insert(json!("vpn.example.com"));
        self.apply(NETWORK, name, json!({"spec": spec}));
    }

    /// It joins `vpn`, unless the spec has a `wireguardRef`.
    pub fn add_peer(&mut self, name: &str, mut spec: Value) {
        spec.as_object_mut().unwrap().entry("wireguardRef").or_insert(json!("vpn"));
        self.apply(PEER, name, json!({"spec": spec}));
    }

    pub fn put_secret(&mut self, name: &str, entries: Value) {
        let entries = entries.as_object().unwrap().iter();
        let data: BTreeMap<_, _> =
            entries.map(|(name, text)| (name, secret_value(text.as_str().unwrap()))).collect();
        self.apply("Secret", name, json!({"data": data}));
    }

    /// A private key and its public key.
    pub fn key_pair(&mut self) -> (String, String) {
        let key = self.server.new_key();
        (key.expose_base64(), key.public_key().to_string())
    }

    /// `Null` if the object does not exist.
    pub fn get(&self, kind: &str, name: &str) -> Value {
        self.server.store.get(kind, &id(name)).cloned().unwrap_or_default()
    }

    pub fn secret(&self, name: &str) -> BTreeMap<String, String> {
        self.server.entries(&id(name))
    }

    /// The peer's config, from the Secret that its status names.
    pub fn config(&self, peer: &str) -> String {
        self.secret(self.get(PEER, peer)["status"]["configSecret"].as_str().unwrap())[peer].clone()
    }

    pub fn condition(&self, kind: &str, name: &str, type_: &str) -> Value {
        let object = self.get(kind, name);
        let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
        all.find(|condition| condition["type"] == type_).cloned().unwrap_or_default()
    }

    pub fn holds(&self, kind: &str, name: &str, type_: &str) -> bool {
        self.condition(kind, name, type_)["status"] == "True"
    }

    /// The reason of `Ready`, or an empty text unless that is about the present spec.
    pub fn reason(&self, kind: &str, name: &str) -> String {
        let ready = self.condition(kind, name, "Ready");
        let is_current =
            ready["observedGeneration"] == self.get(kind, name)["metadata"]["generation"];
        ready["reason"].as_str().filter(|_| is_current).unwrap_or_default().to_owned()
    }

    #[track_caller]
    pub fn assert_status(&self, kind: &str, name: &str, reason: &str, message: &str) {
        let status = &self.get(kind, name)["status"];
        assert_eq!(self.reason(kind, name), reason, "{status}");
        assert!(status["message"].as_str().unwrap().contains(message), "{status}");
    }

    /// The nodes that the Service's UDP slice leads to.
    pub fn nodes_behind(&self, service: &str) -> Vec<String> {
        let slice = self.get("EndpointSlice", &format!("{service}-ipv4"));
        let endpoints = slice["endpoints"].as_array().into_iter().flatten();
        endpoints.map(|endpoint| endpoint["nodeName"].as_str().unwrap().to_owned()).collect()
    }
}

fn start_controller() -> (Option<Process<ControllerCache>>, Process<Failover>) {
    let (namespace, image) = (DEFAULT_NAMESPACE.to_owned(), Some("wgnode:test".to_owned()));
    let cache = ControllerCache::new(Options {
        cluster_route_ranges: Vec::new(),
        namespace,
        image,
        assigns_users: false,
        bounds: Default::default(),
    });
    let main = Process::new(cache, &[&NETWORK_KINDS[..], &OTHER_KINDS].concat());
    (Some(main), Process::new(Failover::new(crate::kube::names::DEFAULT_NAMESPACE), &NETWORK_KINDS))
}
