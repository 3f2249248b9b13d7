//! A plan: one network's requests as data, each with what it depends on.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;
use wgnode_api::ObjectId;

use super::attempts::Attempts;
use crate::controller::cache::labelled::{Found, LabelledCache};
use crate::controller::events::Event;
use crate::controller::request::{Request, Target, Verb};

/// How often a plan is made again while another network has a request in flight for its object.
const RECHECK: Duration = Duration::from_secs(1);
/// A request that has had no answer for this long counts as failing, long before its deadline.
const FAILING_AFTER: Duration = Duration::from_secs(3);

pub struct Write {
    pub request: Request,
    /// The objects whose writes in this plan must succeed first.
    pub after: Vec<Target>,
    /// Published once the request has succeeded.
    pub events: Vec<Event>,
}

impl From<Request> for Write {
    fn from(request: Request) -> Self {
        Self { request, after: Vec::new(), events: Vec::new() }
    }
}

#[derive(Default)]
pub struct Plan {
    /// At most one for each object. A write comes after those that it depends on.
    pub writes: Vec<Write>,
    /// The targets of `writes`, and of the writes that were left out because they must wait.
    pub targets: BTreeSet<Target>,
    /// When to plan again, if nothing changes before.
    pub again_at: Option<Instant>,
}

/// What is known about a request from earlier attempts to send it.
#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    /// It has yet to be answered.
    Pending,
    /// Requests for its object hang, or fail in a way that trying again may cure.
    Failing,
    /// The API server refused it with this message, which belongs in a status.
    Refused(String),
    /// It has just succeeded, and the cache shows no effect.
    Done,
}

pub struct PlanBuilder<'a> {
    network: &'a ObjectId,
    attempts: &'a Attempts,
    now: Instant,
    plan: Plan,
    /// The objects that will not be as wanted by the end of this plan. Their dependants wait.
    held: BTreeSet<Target>,
    released: BTreeSet<Target>,
}

impl<'a> PlanBuilder<'a> {
    pub fn new(network: &'a ObjectId, attempts: &'a Attempts, now: Instant) -> Self {
        Self {
            network,
            attempts,
            now,
            plan: Plan::default(),
            held: BTreeSet::new(),
            released: BTreeSet::new(),
        }
    }

    pub fn finish(self) -> Plan {
        self.plan
    }

    /// How many requests the plan will send.
    pub fn count(&self) -> usize {
        self.plan.writes.len()
    }

    /// Adds a write, unless it must wait for a later plan: because its object has a request in
    /// flight or in this plan already, because it failed a moment ago, or because one that it
    /// depends on must wait. Add a write before those that depend on it.
    pub fn add(&mut self, write: impl Into<Write>) -> Progress {
        let mut write: Write = write.into();
        let target = write.request.target.clone();
        let backoff = self.attempts.backoff_of(&write.request);
        let retry_at = backoff.map(|backoff| backoff.until).filter(|until| *until > self.now);
        let hangs_from = self.attempts.sent_at(&target).map(|at| at + FAILING_AFTER);
        let is_failing = hangs_from.is_some_and(|from| from <= self.now)
            || self.attempts.failure_of(&target).is_some_and(|failure| !failure.is_refusal());
        let progress = match backoff.map(|backoff| backoff.failure.as_ref()) {
            Some(None) => Progress::Done,
            Some(Some(failure)) if failure.is_refusal() => {
                Progress::Refused(failure.message.clone())
            }
            _ if is_failing => Progress::Failing,
            _ => Progress::Pending,
        };
        let hangs_from = hangs_from.filter(|from| *from > self.now);
        retry_at.into_iter().chain(hangs_from).for_each(|at| self.again_at(at));
        let sender = self.attempts.sender_of(&target);
        if sender.is_some_and(|sender| sender != self.network) {
            self.again_after(RECHECK);
        }

        let is_first = self.plan.targets.insert(target.clone());
        let must_wait = !is_first
            || self.held.contains(&target)
            || retry_at.is_some()
            || sender.is_some()
            || write.after.iter().any(|other| self.held.contains(other));
        // What a read finds may call for a write, which only the next plan can tell.
        if must_wait && progress != Progress::Done || write.request.verb == Verb::Get {
            self.held.insert(target);
        }
        if !must_wait {
            write.after.retain(|other| {
                self.plan.targets.contains(other) && !self.released.contains(other)
            });
            self.plan.writes.push(write);
        }
        progress
    }

    /// Whether a request for the object would be a retry.
    pub fn has_failed(&self, target: &Target) -> bool {
        self.attempts.failure_of(target).is_some()
    }

    /// Whether the last request for the object failed in any way, or changed nothing.
    pub fn was_in_vain(&self, target: &Target) -> bool {
        self.attempts.has_backoff(target)
    }

    /// Leaves an object's write, and so its dependants, to a later plan.
    pub fn hold(&mut self, target: Target) {
        self.held.insert(target);
    }

    /// Lets the writes that are added from now on go ahead, whatever becomes of the object's.
    pub fn release(&mut self, target: &Target) {
        self.held.remove(target);
        self.released.insert(target.clone());
    }

    /// Finds an object, and plans its lookup if the watch does not show it.
    pub fn find<'c, V>(&mut self, cache: &'c LabelledCache<V>, target: &Target) -> Found<'c, V> {
        let (found, needs_lookup) = cache.find(&target.id, self.now);
        if needs_lookup {
            self.add(Request::get(target.clone()));
        }
        found
    }

    pub fn again_after(&mut self, wait: Duration) {
        self.again_at(self.now + wait);
    }

    pub fn again_at(&mut self, at: Instant) {
        self.plan.again_at = Some(self.plan.again_at.map_or(at, |earlier| earlier.min(at)));
    }
}
