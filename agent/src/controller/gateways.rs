//! The gateways as their Leases show them, and which of them clients are sent to.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::runtime::watcher::Event;
use tokio::time::Instant;
use wgnode_api::ObjectId;

use crate::kube::cache::Cache;
use crate::kube::lease_health::LeaseHealth;
use crate::kube::report::{GatewayReport, ServedNetwork};

/// A Lease seen for the first time is judged by its own time, with this much room for a wrong clock.
const CLOCK_SKEW: Duration = Duration::from_secs(30);

/// How long a new network waits for less busy gateways to say whether they serve it.
const PLACEMENT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct GatewayHealth {
    pub node: String,
    pub report: GatewayReport,
    pulse: LeaseHealth,
}

impl GatewayHealth {
    pub fn is_alive(&self) -> bool {
        self.pulse.is_alive(Instant::now())
    }

    fn can_take_over(&self) -> bool {
        self.pulse.is_steady(Instant::now())
    }

    pub fn network(&self, id: &ObjectId) -> Option<&ServedNetwork> {
        self.report.networks.get(id)
    }

    pub fn serves(&self, id: &ObjectId) -> bool {
        self.network(id).is_some_and(|network| network.implementation.is_some())
    }
}

#[derive(Default)]
pub struct Gateways {
    leases: Cache<GatewayHealth>,
    judged: Vec<(bool, bool)>,
    /// Since when each network has waited for that.
    placing: BTreeMap<ObjectId, Instant>,
}

impl Gateways {
    pub fn has_synced(&self) -> bool {
        self.leases.has_synced()
    }

    pub fn all(&self) -> impl Iterator<Item = &GatewayHealth> {
        self.leases.values()
    }

    /// Returns the networks about which a gateway now says something else.
    pub fn apply(&mut self, event: Event<Lease>) -> Vec<ObjectId> {
        let before = match &event {
            Event::Apply(lease) | Event::InitApply(lease) => {
                self.leases.get(&ObjectId::of(&lease.metadata)).cloned()
            }
            _ => None,
        };
        let is_renewal = matches!(event, Event::Apply(_));
        let nothing = GatewayReport::default();
        let mut concerned = Vec::new();
        for (id, old) in
            self.leases.apply(event, |lease| gateway(&lease, before.as_ref(), is_renewal))
        {
            let old = old.as_ref().map_or(&nothing, |gateway| &gateway.report);
            let new = self.leases.get(&id).map_or(&nothing, |gateway| &gateway.report);
            let differs = |id: &&ObjectId| {
                old.addresses != new.addresses || old.networks.get(id) != new.networks.get(id)
            };
            concerned
                .extend(old.networks.keys().chain(new.networks.keys()).filter(differs).cloned());
        }
        concerned
    }

    /// Returns whether time alone, or a renewal, has changed what some gateway counts for.
    pub fn judge(&mut self) -> bool {
        let now = self.all().map(|gateway| (gateway.is_alive(), gateway.can_take_over())).collect();
        std::mem::replace(&mut self.judged, now) != self.judged
    }

    pub fn being_placed(&mut self) -> Vec<ObjectId> {
        self.placing.retain(|_, since| since.elapsed() < 10 * PLACEMENT);
        self.placing.keys().cloned().collect()
    }

    /// Like [`Self::choose`], but the first gateway to report does not get every new network.
    pub fn place(
        &mut self,
        id: &ObjectId,
        current: &str,
        load: &BTreeMap<&str, usize>,
    ) -> Option<GatewayHealth> {
        let chosen = self.choose(id, current, load).cloned()?;
        let may_be_better = |other: &GatewayHealth| {
            other.is_alive()
                && other.network(id).is_none()
                && load.get(other.node.as_str()) < load.get(chosen.node.as_str())
        };
        if current.is_empty()
            && self.all().any(may_be_better)
            && self.placing.entry(id.clone()).or_insert_with(Instant::now).elapsed() < PLACEMENT
        {
            return None;
        }
        self.placing.remove(id);
        Some(chosen)
    }

    /// The gateways for the clients of an ActiveActive network. One that has fallen silent stays in
    /// `current` until another is fit, as it does for [`Self::choose`].
    pub fn choose_all(&self, id: &ObjectId, current: &[String]) -> Vec<GatewayHealth> {
        let serving = || self.all().filter(|gateway| gateway.serves(id));
        let has_successor = serving().any(GatewayHealth::can_take_over);
        serving()
            .filter(|gateway| {
                gateway.is_alive() || !has_successor && current.contains(&gateway.node)
            })
            .cloned()
            .collect()
    }

    /// The gateway for the network's clients. `current` stays unless it has failed and another is
    /// fit, so there is no failing back. `load` counts each node's networks.
    fn choose(
        &self,
        id: &ObjectId,
        current: &str,
        load: &BTreeMap<&str, usize>,
    ) -> Option<&GatewayHealth> {
        let serving = || self.all().filter(|gateway| gateway.serves(id));
        let least_loaded = |is_fit: fn(&GatewayHealth) -> bool| {
            serving()
                .filter(|gateway| is_fit(gateway))
                .min_by_key(|gateway| load.get(gateway.node.as_str()))
        };
        match serving().find(|gateway| gateway.node == current) {
            Some(current) if current.is_alive() => Some(current),
            Some(current) => least_loaded(GatewayHealth::can_take_over).or(Some(current)),
            None => least_loaded(GatewayHealth::is_alive),
        }
    }
}

fn gateway(lease: &Lease, before: Option<&GatewayHealth>, is_renewal: bool) -> GatewayHealth {
    let spec = lease.spec.clone().unwrap_or_default();
    let valid_for =
        Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
    let age = spec.renew_time.map(|time| {
        Duration::try_from(Timestamp::now().duration_since(time.0)).unwrap_or_default()
    });
    let now = Instant::now();
    // A new leader must not give a gateway that died with the last one a whole period more.
    let most_counted = if before.is_none() { valid_for / 2 } else { Duration::ZERO };
    let first_seen_at = age
        .filter(|age| *age < valid_for + CLOCK_SKEW)
        .and_then(|age| now.checked_sub(age.min(most_counted)));
    let seen_at = if is_renewal { Some(now) } else { first_seen_at };
    GatewayHealth {
        node: spec.holder_identity.unwrap_or_default(),
        report: GatewayReport::of(lease),
        pulse: LeaseHealth::after(before.map(|before| before.pulse), valid_for, seen_at, now),
    }
}
