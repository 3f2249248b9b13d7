//! The requests that are in flight, and those that must wait before they are sent again.
//!
//! Both are kept for each object, so that one object's failing write delays no other's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use wgnode_api::ObjectId;

use crate::controller::cache::watches::Observed;
use crate::controller::events::Event;
use crate::controller::request::{Failure, Request, Target, Verb};

const FIRST_RETRY: Duration = Duration::from_millis(100);
/// Each failing object adds this to the wait, so that thousands of peers beyond a quota cost the
/// API server about a dozen requests a second.
const RETRY_SPACING: Duration = Duration::from_millis(80);
/// A backoff that expired this long ago is of a network that is no longer planned: a deleted one.
const ABANDONED_AFTER: Duration = Duration::from_secs(120);
/// A request that has had no answer for this long gives up its place among those in flight.
const OVERDUE_AFTER: Duration = Duration::from_secs(1);

pub struct InFlight {
    pub network: ObjectId,
    pub sent_at: Instant,
    pub is_overdue: bool,
    pub request: Arc<Request>,
    pub events: Vec<Event>,
    /// The newest version of the target that the watch has shown since the request was sent. An
    /// older answer must not reach the cache, where it would bring a deleted object back.
    pub watched_version: u64,
}

pub struct Backoff {
    network: ObjectId,
    request: Arc<Request>,
    count: u32,
    pub until: Instant,
    /// `None` for a request that succeeded, and that sending again would only repeat.
    pub failure: Option<Failure>,
}

pub struct Attempts {
    in_flight: BTreeMap<Target, InFlight>,
    backoffs: BTreeMap<Target, Backoff>,
    longest_retry: Duration,
}

impl Attempts {
    pub fn new(longest_retry: Duration) -> Self {
        Self { in_flight: BTreeMap::new(), backoffs: BTreeMap::new(), longest_retry }
    }

    /// The network whose request for the target is in flight.
    pub fn sender_of(&self, target: &Target) -> Option<&ObjectId> {
        self.in_flight.get(target).map(|sent| &sent.network)
    }

    pub fn sent_at(&self, target: &Target) -> Option<Instant> {
        self.in_flight.get(target).map(|sent| sent.sent_at)
    }

    pub fn in_flight(&self) -> impl Iterator<Item = &InFlight> + Clone {
        self.in_flight.values()
    }

    pub fn mark_overdue(&mut self, now: Instant) {
        let all = self.in_flight.values_mut();
        all.for_each(|sent| sent.is_overdue = now >= sent.sent_at + OVERDUE_AFTER);
    }

    /// When the next request becomes overdue.
    pub fn next_overdue(&self) -> Option<Instant> {
        let timely = self.in_flight().filter(|sent| !sent.is_overdue);
        timely.map(|sent| sent.sent_at + OVERDUE_AFTER).min()
    }

    /// How the last request for the target failed, whatever it asked for, unless by a conflict.
    pub fn failure_of(&self, target: &Target) -> Option<&Failure> {
        self.backoffs.get(target)?.failure.as_ref().filter(|failure| !failure.is_conflict())
    }

    pub fn has_backoff(&self, target: &Target) -> bool {
        self.backoffs.contains_key(target)
    }

    /// Only the very same request waits. A different one may be the user's fix, and goes at once.
    pub fn backoff_of(&self, request: &Request) -> Option<&Backoff> {
        self.backoffs.get(&request.target).filter(|backoff| *backoff.request == *request)
    }

    pub fn start(
        &mut self,
        network: ObjectId,
        request: Arc<Request>,
        events: Vec<Event>,
        sent_at: Instant,
    ) {
        let target = request.target.clone();
        let sent =
            InFlight { network, sent_at, is_overdue: false, request, events, watched_version: 0 };
        self.in_flight.insert(target, sent);
    }

    pub fn observe(&mut self, observed: Observed) {
        match observed {
            Observed::Version(target, version) => {
                if let Some(sent) = self.in_flight.get_mut(&target) {
                    sent.watched_version = version;
                }
            }
            Observed::Relist(kind) => {
                let stale = self.in_flight.iter_mut().filter(|(target, _)| target.kind == kind);
                stale.for_each(|(_, sent)| sent.watched_version = u64::MAX);
            }
        }
    }

    pub fn finish(&mut self, target: &Target) -> Option<InFlight> {
        self.in_flight.remove(target)
    }

    /// `version` is that of the answer.
    pub fn succeeded(&mut self, sent: &InFlight, version: u64, now: Instant) {
        let request = &sent.request;
        // A patch changes nothing if the CRD is too old for its fields, and no cache shows the
        // deletion of an Endpoints. Either would be planned again at once, for ever.
        if request.verb == Verb::Delete || request.version() == Some(version) {
            self.back_off(sent, None, now);
            return;
        }
        // A read says nothing about whether a write to the same object will work.
        let last = self.backoffs.get(&request.target);
        if request.verb == Verb::Get && last.is_some_and(|last| last.request.verb != Verb::Get) {
            return;
        }
        let last_failure = self.backoffs.remove(&request.target).and_then(|last| last.failure);
        // What refused this request, such as a quota, may have refused the network's others too.
        if last_failure.is_some_and(|failure| failure.is_refusal()) {
            let others = self.backoffs.values_mut().filter(|other| other.network == sent.network);
            others.for_each(|other| other.until = now);
        }
    }

    /// Returns whether the failure differs from the target's last, and so is worth logging.
    pub fn failed(&mut self, sent: &InFlight, failure: &Failure, now: Instant) -> bool {
        let last = self.back_off(sent, Some(failure.clone()), now);
        last.as_ref() != Some(failure)
    }

    /// Forgets the network's expired backoffs, except for the targets that its plan still has.
    pub fn prune(&mut self, network: &ObjectId, planned: &BTreeSet<Target>, now: Instant) {
        self.backoffs.retain(|target, backoff| {
            if backoff.network == *network {
                now < backoff.until || planned.contains(target)
            } else {
                now < backoff.until + ABANDONED_AFTER
            }
        });
    }

    /// Returns the target's last failure.
    fn back_off(
        &mut self,
        sent: &InFlight,
        failure: Option<Failure>,
        now: Instant,
    ) -> Option<Failure> {
        let last = self.backoffs.remove(&sent.request.target);
        let count = last.as_ref().map_or(0, |last| last.count);
        let mut wait = self.longest_retry.min(FIRST_RETRY * 2u32.pow(count.min(16)));
        if failure.as_ref().is_some_and(Failure::is_refusal) {
            let others = self.backoffs.values().filter(|other| other.network == sent.network);
            wait = wait.max(others.map(|_| RETRY_SPACING).sum());
        }
        let (network, request) = (sent.network.clone(), Arc::clone(&sent.request));
        let backoff = Backoff { network, request, count: count + 1, until: now + wait, failure };
        self.backoffs.insert(sent.request.target.clone(), backoff);
        last?.failure
    }
}
