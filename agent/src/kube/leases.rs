//! The gateways' Leases and the networks', from one watch, so that neither runs ahead of the other.

use k8s_openapi::api::coordination::v1::Lease;
use kube::runtime::watcher::Event;
use wgnode_api::ObjectId;

use super::cache::Cache;
use super::clock::Now;
use super::gateways::Gateways;
use super::names::{self, GATEWAY_ROLE, NETWORK_ROLE, ROLE_LABEL};
use super::network_lease::NetworkLease;
use super::watch::Selection;

#[derive(Default)]
pub struct Leases {
    /// The install namespace.
    namespace: String,
    pub gateways: Gateways,
    networks: Cache<Option<NetworkLease>>,
}

impl Leases {
    pub fn new(namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..Self::default() }
    }

    /// For a command, which lists the Leases once.
    pub fn listed(namespace: &str, all: Vec<Lease>, now: Now) -> Self {
        let (mut leases, listing) = (Self::new(namespace), all.into_iter().map(Event::InitApply));
        for event in [Event::Init].into_iter().chain(listing).chain([Event::InitDone]) {
            leases.apply(event, now);
        }
        leases
    }

    pub fn selection() -> Selection {
        Selection::labelled(&format!("{ROLE_LABEL} in ({GATEWAY_ROLE},{NETWORK_ROLE})")).urgent()
    }

    pub fn id_for(&self, network: &ObjectId) -> ObjectId {
        ObjectId::new(&self.namespace, names::network_lease(network))
    }

    pub fn of_network(&self, network: &ObjectId) -> Option<&NetworkLease> {
        self.networks.get(&self.id_for(network))?.as_ref()
    }

    /// Returns the networks that the event affects.
    pub fn apply(&mut self, event: Event<Lease>, now: Now) -> Vec<ObjectId> {
        let is_a_networks = match &event {
            Event::Apply(lease) | Event::InitApply(lease) | Event::Delete(lease) => {
                Some(NetworkLease::of(lease).is_some())
            }
            Event::Init | Event::InitDone => None,
        };
        let mut affected = Vec::new();
        if is_a_networks != Some(false) {
            for (id, before) in self.networks.apply(event.clone(), |lease| NetworkLease::of(&lease))
            {
                let both = before.iter().chain(self.networks.get(&id)).flatten();
                affected.extend(both.map(|lease| lease.network.clone()));
            }
        }
        if is_a_networks != Some(true) {
            affected.extend(self.gateways.apply(event, now));
        }
        affected
    }

    /// Takes in a network's Lease from the answer to a request.
    pub fn remember(&mut self, lease: Lease) {
        self.networks.remember(lease, |lease| NetworkLease::of(&lease));
    }

    pub fn forget(&mut self, id: ObjectId) {
        self.networks.remove(id);
    }
}
