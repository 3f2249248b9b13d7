//! The failover loop: makes each network's slices and `status.gateway` follow its Lease. It gives the
//! Lease its first holder, and another if that has failed and no standby has claimed it.

pub mod choice;
mod lease;
pub mod slices;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;
use wgnode_api::{ObjectId, Wireguard};

use self::choice::Load;
use super::cache::networks::{NetworkCache, Ownership};
use super::cache::watches::Change;
use super::events;
use super::request::{Kind, Object, Request, Target};
use super::write::{Attempts, Plan, PlanBuilder, Reconciler, Write};
use crate::kube::client::version;
use crate::kube::clock::Now;
use crate::kube::gateways::GatewayHealth;
use crate::kube::names::{self, MANAGER};
use crate::telemetry::{self, Pass};

/// How long a new network waits for less loaded gateways to say whether they serve it. Otherwise
/// the gateway that reports first would get every network.
const PLACEMENT: Duration = Duration::from_secs(1);

pub struct Failover {
    cache: NetworkCache,
    unrecorded: BTreeMap<ObjectId, Unrecorded>,
}

/// What a plan has decided about a network, and its status does not show yet.
enum Unrecorded {
    /// The slice may lead to this node already. If the status cannot be written, this is what keeps
    /// the network from failing back.
    Gateway(String),
    PlacingSince(Instant),
}

impl Failover {
    pub fn new(install_namespace: &str) -> Self {
        Self { cache: NetworkCache::new(install_namespace), unrecorded: BTreeMap::new() }
    }

    /// The node that the network's clients are sent to, or an empty name.
    fn current<'a>(&'a self, network: &ObjectId, wireguard: &'a Wireguard) -> &'a str {
        match (self.cache.leases.of_network(network), self.unrecorded.get(network)) {
            (Some(lease), _) => &lease.term.holder,
            (_, Some(Unrecorded::Gateway(node))) => node,
            _ => &wireguard.status.gateway,
        }
    }

    fn plan_network(
        &self,
        plan: &mut PlanBuilder<'_>,
        network: &ObjectId,
        Now { instant: now, time }: Now,
    ) -> Option<Unrecorded> {
        let leases = &self.cache.leases;
        let (wireguard, owns_service) = match self.cache.ownership(network) {
            Ownership::Nobody => {
                lease::remove(plan, leases, network);
                return None;
            }
            Ownership::OldOperator(_) => {
                lease::remove(plan, leases, network);
                slices::remove(plan, &self.cache, network);
                return None;
            }
            Ownership::Migrating(wireguard) => (wireguard, false),
            Ownership::Wgnode(wireguard) => (wireguard, true),
        };
        let (gateway, placing_since) = self.place(network, wireguard, now);
        placing_since.into_iter().for_each(|since| plan.again_at(since + PLACEMENT));
        if wireguard.status.accepted.as_ref().is_some_and(|record| record.active_active) {
            lease::remove(plan, leases, network);
        } else if gateway.is_some_and(|g| !lease::give_to(plan, leases, network, &g.node, time)) {
            return None;
        }

        let mut slices = Vec::new();
        if let Some(record) = &wireguard.status.accepted {
            let gateways = match record.active_active {
                true => self.all_gateways(network, now),
                false => gateway.into_iter().collect(),
            };
            slices = slices::plan(plan, &self.cache, network, record, &gateways, owns_service);
        }

        let node = gateway.map_or("", |gateway| &gateway.node);
        if node == wireguard.status.gateway {
            return placing_since.map(Unrecorded::PlacingSince);
        }
        // The old gateway ends its sessions when the status names another, so the slices go first.
        let target = Kind::Wireguard.named(network.clone());
        let request = Request::patch_status(target, version(wireguard), json!({"gateway": node}));
        let events = events::for_failover(wireguard, node).into_iter().collect();
        plan.add(Write { request, after: slices, events });
        Some(placing_since.map_or(Unrecorded::Gateway(node.to_owned()), Unrecorded::PlacingSince))
    }

    /// The network's gateway; or none, and since when a new network has waited for a better one.
    fn place(
        &self,
        network: &ObjectId,
        wireguard: &Wireguard,
        now: Instant,
    ) -> (Option<&GatewayHealth>, Option<Instant>) {
        let mut load = Load::new();
        for (id, other) in self.cache.wireguards.iter() {
            *load.entry(self.current(id, other)).or_default() += 1;
        }
        let (gateways, current) = (&self.cache.leases.gateways, self.current(network, wireguard));
        let chosen = choice::choose(gateways, network, current, &load, now);
        let since = match self.unrecorded.get(network) {
            Some(Unrecorded::PlacingSince(since)) => *since,
            _ => now,
        };
        let should_wait = current.is_empty()
            && now < since + PLACEMENT
            && chosen.is_some_and(|g| choice::awaits_less_loaded(gateways, network, g, &load, now));
        if should_wait { (None, Some(since)) } else { (chosen, None) }
    }

    fn all_gateways(&self, network: &ObjectId, now: Instant) -> Vec<&GatewayHealth> {
        let services = [names::service(network), names::tunnel(network)];
        let endpoints = services.iter().flat_map(|id| self.cache.endpoints(id, &[MANAGER]));
        let current: Vec<_> = endpoints.filter_map(|(_, node)| node).collect();
        choice::choose_all(&self.cache.leases.gateways, network, &current, now)
    }
}

impl Reconciler for Failover {
    /// Clients are without a gateway for as long as a slice's write waits.
    const LONGEST_RETRY: Duration = Duration::from_secs(1);
    const SYNCED_MESSAGE: &str = "watching the gateways";

    /// A listing that stalls must not hold up a failover. Every write is conditional, so one that
    /// was planned from a stale object fails.
    fn has_synced(&self) -> bool {
        self.cache.has_listed()
    }

    fn observe(&mut self, change: Change, now: Now) -> Vec<ObjectId> {
        self.cache.apply(change, now)
    }

    fn record(&mut self, request: &Request, object: Option<Object>, now: Now) -> Vec<ObjectId> {
        self.cache.store_answer(request, object, now);
        Vec::new()
    }

    fn invalidate(&mut self, target: &Target) {
        self.cache.forget_lookup(target);
    }

    fn plan(&mut self, network: &ObjectId, attempts: &Attempts, now: Now) -> Plan {
        let mut plan = PlanBuilder::new(network, attempts, now.instant);
        match self.plan_network(&mut plan, network, now) {
            Some(unrecorded) => self.unrecorded.insert(network.clone(), unrecorded),
            None => self.unrecorded.remove(network),
        };
        plan.finish()
    }

    fn export_pass(&self, started: Instant, has_succeeded: bool) {
        telemetry::note_pass(Pass::Failover, started.into_std(), has_succeeded);
    }
}

#[cfg(test)]
mod tests;
