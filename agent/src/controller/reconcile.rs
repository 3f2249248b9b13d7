//! The main loop: the controller's cache, planned by `plan`.

use std::time::Duration;

use tokio::time::Instant;
use wgnode_api::ObjectId;

use super::cache::ControllerCache;
use super::cache::watches::Change;
use super::plan;
use super::request::{Object, Request, Target};
use super::write::{Attempts, Plan, Reconciler};
use crate::kube::clock::Now;
use crate::kube::conditions::Phase;
use crate::telemetry::{self, Pass};

impl Reconciler for ControllerCache {
    /// No watch shows that a quota was raised or an admission policy changed, so this is also how
    /// long such a fix may go unnoticed.
    const LONGEST_RETRY: Duration = Duration::from_secs(10);
    const SYNCED_MESSAGE: &str = "ready: every resource is listed";

    fn has_synced(&self) -> bool {
        self.has_synced()
    }

    fn observe(&mut self, change: Change, now: Now) -> Vec<ObjectId> {
        self.apply(change, now)
    }

    fn record(&mut self, request: &Request, object: Option<Object>, now: Now) -> Vec<ObjectId> {
        self.store_answer(request, object, now)
    }

    fn invalidate(&mut self, target: &Target) {
        self.networks.forget_lookup(target);
    }

    fn plan(&mut self, network: &ObjectId, attempts: &Attempts, now: Now) -> Plan {
        let (plan, needs) = plan::plan(self, network, attempts, now);
        self.store_needs(network, needs);
        plan
    }

    fn export_pass(&self, started: Instant, has_succeeded: bool) {
        telemetry::note_pass(Pass::Network, started.into_std(), has_succeeded);
        let networks = self.networks.wireguards.iter().map(|(id, wireguard)| {
            (id.to_string(), wireguard.status.status == Phase::Ready.name())
        });
        telemetry::note_networks(networks.collect());
    }
}
