//! A gateway as the controller sees it: a Lease that reports whatever the store holds as applied.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::runtime::watcher::Event;
use serde_json::{Value, json};
use tokio::time::Instant;
use wgnode_api::{NetworkRecord, ObjectId, Wireguard};

use super::store::Store;
use crate::kube::clock::Now;
use crate::kube::lease_health::{RENEW_EVERY, VALID};
use crate::kube::names::{self, DEFAULT_NAMESPACE};
use crate::kube::policies::PolicyCache;
use crate::kube::report::{ANNOTATION, GatewayReport, ServedNetwork, generation, record_hash};
use crate::node::Implementation;

pub struct Agent {
    address: IpAddr,
    /// What it reports of every network, besides the record and the keys.
    pub served: ServedNetwork,
    /// While true it renews its Lease, but applies nothing new.
    pub is_stuck: bool,
    pub reads_provisional_records: bool,
    pub follows_leases: bool,
    pub enforces_policies: bool,
    last: Option<(Instant, GatewayReport)>,
}

impl Agent {
    pub fn new(address: IpAddr) -> Self {
        let served =
            ServedNetwork { implementation: Some(Implementation::Kernel), ..Default::default() };
        Self {
            address,
            served,
            is_stuck: false,
            reads_provisional_records: true,
            follows_leases: true,
            enforces_policies: true,
            last: None,
        }
    }

    pub fn step(&mut self, node: &str, store: &mut Store, now: Now) {
        let report = match &self.last {
            Some((_, last)) if self.is_stuck => last.clone(),
            _ => self.report(store),
        };
        let is_current = |(at, last): &(Instant, GatewayReport)| {
            now.instant < *at + RENEW_EVERY && *last == report
        };
        if self.last.as_ref().is_some_and(is_current) {
            return;
        }
        let lease = json!({
            "metadata": {"annotations": {ANNOTATION: json!(report).to_string()}},
            "spec": {"holderIdentity": node, "leaseDurationSeconds": VALID.as_secs(), "renewTime": MicroTime(now.time)},
        });
        let id = ObjectId::new(DEFAULT_NAMESPACE, names::lease(node));
        store
            .patch("Lease", &id, &lease, false)
            .or_else(|_| store.create("Lease", &id, &lease))
            .unwrap();
        self.last = Some((now.instant, report));
    }

    /// Has a stuck agent report one more change of a peer as applied.
    pub fn advance_one_version(&mut self, now: Now) {
        let (at, report) = self.last.as_mut().unwrap();
        report.peers_version += 1;
        *at = now.instant.checked_sub(RENEW_EVERY).unwrap();
    }

    fn report(&self, store: &Store) -> GatewayReport {
        let version = |object: &Value| -> u64 {
            object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
        };
        let mut cache = PolicyCache::default();
        for (_, policy) in store.list("WireguardPolicy") {
            cache.apply(Ok(Event::Apply(serde_json::from_value(policy.clone()).unwrap())));
        }
        let networks = store.list("Wireguard").filter_map(|(id, wireguard)| {
            let record: NetworkRecord =
                serde_json::from_value(wireguard["status"]["accepted"].clone()).ok()?;
            let keys = ObjectId::new(DEFAULT_NAMESPACE, names::gateway_secret(id));
            let keys_version = version(store.get("Secret", &keys)?);
            let record = record_hash(&record);
            let wireguard: Wireguard = serde_json::from_value(wireguard.clone()).ok()?;
            let generation = Some(generation(&wireguard, wireguard.status.observed_generation));
            let policies = self.enforces_policies.then(|| cache.digest(id));
            let served = ServedNetwork { policies, ..self.served.clone() };
            Some((id.clone(), ServedNetwork { record, generation, keys_version, ..served }))
        });
        let peers = store.list("WireguardPeer").map(|(_, peer)| version(peer));
        GatewayReport {
            addresses: vec![self.address],
            peers_version: peers.max().unwrap_or(0),
            reads_provisional_records: self.reads_provisional_records,
            networks: networks.collect(),
            follows_leases: self.follows_leases,
            ..GatewayReport::default()
        }
    }
}
