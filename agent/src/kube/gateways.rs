//! The gateways, as their Leases show them.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::runtime::watcher::Event;
use tokio::time::Instant;
use wgnode_api::{ObjectId, Wireguard};
use wgnode_core::settings::rejects_by_default;

use crate::kube::cache::Cache;
use crate::kube::clock::Now;
use crate::kube::lease_health::LeaseHealth;
use crate::kube::report::{Floating, GatewayReport, ServedNetwork};

/// A Lease from a listing is judged by its own `renewTime`, allowing this much for a wrong clock.
const CLOCK_SKEW: Duration = Duration::from_secs(30);

pub struct GatewayHealth {
    pub node: String,
    pub report: GatewayReport,
    lease: LeaseHealth,
}

impl GatewayHealth {
    pub fn is_alive(&self, now: Instant) -> bool {
        self.lease.is_alive(now)
    }

    /// Whether its renewals have been steady, which shows that the API server was working while
    /// another gateway fell silent.
    pub fn can_take_over(&self, now: Instant) -> bool {
        self.lease.is_steady(now)
    }

    pub fn network(&self, id: &ObjectId) -> Option<&ServedNetwork> {
        self.report.networks.get(id)
    }

    pub fn serves(&self, id: &ObjectId) -> bool {
        self.network(id).is_some_and(|network| network.implementation.is_some())
    }

    /// Whether it cannot hold floating addresses that `other` can.
    fn is_less_able_than(&self, other: &Self, id: &ObjectId) -> bool {
        self.network(id).zip(other.network(id)).is_some_and(|(own, others)| {
            let is_unable = own.floating == Some(Floating::Unable) && own.record == others.record;
            matches!(others.floating, Some(Floating::Able | Floating::Holding))
                && (is_unable || !self.report.follows_leases)
        })
    }

    /// `is_renewal` is true for a Lease from the watch, which was written just now.
    fn of(lease: &Lease, before: Option<LeaseHealth>, is_renewal: bool, now: Now) -> Self {
        let spec = lease.spec.clone().unwrap_or_default();
        let valid_for =
            Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
        let age = (spec.renew_time)
            .map(|time| Duration::try_from(now.time.duration_since(time.0)).unwrap_or_default());
        // A new leader counts up to half of a Lease's age. Otherwise a gateway that died together
        // with the last leader would get a whole period more.
        let most_counted = if before.is_none() { valid_for / 2 } else { Duration::ZERO };
        let listed_at = age
            .filter(|age| *age < valid_for + CLOCK_SKEW)
            .and_then(|age| now.instant.checked_sub(age.min(most_counted)));
        let seen_at = if is_renewal { Some(now.instant) } else { listed_at };
        Self {
            node: spec.holder_identity.unwrap_or_default(),
            report: GatewayReport::of(lease),
            lease: LeaseHealth::after(before, valid_for, seen_at, now.instant),
        }
    }
}

#[derive(Default)]
pub struct Gateways {
    leases: Cache<GatewayHealth>,
    /// At the last tick: whether each gateway was alive, and whether it could take over.
    last_health: Vec<(bool, bool)>,
    /// The networks that only a gateway which enforces policies may serve.
    needing_policy: BTreeSet<ObjectId>,
}

impl Gateways {
    pub fn has_listed(&self) -> bool {
        self.leases.has_listed()
    }

    pub fn all(&self) -> impl Iterator<Item = &GatewayHealth> {
        self.leases.values()
    }

    pub fn serving<'a>(&'a self, network: &ObjectId) -> impl Iterator<Item = &'a GatewayHealth> {
        self.all().filter(move |gateway| {
            gateway.serves(network) && !self.would_not_enforce(gateway, network)
        })
    }

    /// Whether the gateway has the network, and would ignore its policies or its `defaultAction`.
    pub fn would_not_enforce(&self, gateway: &GatewayHealth, network: &ObjectId) -> bool {
        self.needing_policy.contains(network)
            && gateway.network(network).is_some_and(|served| served.policies.is_none())
    }

    /// `wireguard` is `None` for a network that is gone.
    pub fn note_network(&mut self, id: &ObjectId, wireguard: Option<&Wireguard>) {
        let needs_policy = wireguard.is_some_and(|Wireguard { spec, status, .. }| {
            status.policies > 0
                || rejects_by_default(spec) != Ok(false)
                || status.accepted.as_ref().is_some_and(|record| record.rejects_by_default)
        });
        self.needing_policy.remove(id);
        self.needing_policy.extend(needs_policy.then(|| id.clone()));
    }

    /// Those that may be the network's gateway. One that cannot hold its floating addresses may be so
    /// only while no live one can.
    pub fn eligible<'a>(
        &'a self,
        network: &ObjectId,
        now: Instant,
    ) -> impl Iterator<Item = &'a GatewayHealth> {
        self.serving(network).filter(move |gateway| {
            !(self.serving(network))
                .any(|other| other.is_alive(now) && gateway.is_less_able_than(other, network))
        })
    }

    /// Returns the networks whose part of a gateway's report has changed.
    pub fn apply(&mut self, event: Event<Lease>, now: Now) -> Vec<ObjectId> {
        let before = match &event {
            Event::Apply(lease) | Event::InitApply(lease) => {
                self.leases.get(&ObjectId::of(&lease.metadata)).map(|gateway| gateway.lease)
            }
            _ => None,
        };
        let is_renewal = matches!(event, Event::Apply(_));
        let empty = GatewayReport::default();
        let mut affected = Vec::new();
        for (id, old) in
            self.leases.apply(event, |lease| GatewayHealth::of(&lease, before, is_renewal, now))
        {
            let old = old.as_ref().map_or(&empty, |gateway| &gateway.report);
            let new = self.leases.get(&id).map_or(&empty, |gateway| &gateway.report);
            let differs = |id: &&ObjectId| {
                (&old.addresses, &old.policy_error) != (&new.addresses, &new.policy_error)
                    || old.networks.get(id) != new.networks.get(id)
            };
            affected
                .extend(old.networks.keys().chain(new.networks.keys()).filter(differs).cloned());
        }
        affected
    }

    /// Returns whether some gateway's health has changed since the last tick.
    pub fn tick(&mut self, now: Instant) -> bool {
        let health = self.all().map(|gateway| (gateway.is_alive(now), gateway.can_take_over(now)));
        let health = health.collect();
        std::mem::replace(&mut self.last_health, health) != self.last_health
    }
}
