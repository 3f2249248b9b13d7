//! Decides which network to plan next, and which of the plans' requests to send. It does no I/O and
//! reads no clock, so tests drive it against an in-memory store.
//!
//! `kube::runtime::Controller` does not fit here. It awaits a whole reconcile and backs off a whole
//! object, so one peer's hanging or failing write would delay every other peer of its network.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use wgnode_api::ObjectId;

use super::attempts::{Attempts, InFlight};
use super::plan::{Plan, Write};
use crate::controller::cache::watches::Change;
use crate::controller::events::Event;
use crate::controller::request::{Answer, Failure, Kind, Object, Request, Target, Verb};
use crate::kube::clock::Now;
use crate::kube::install::OUTDATED_CRD;
use crate::kube::secrets::REQUESTS_AT_ONCE;

/// The bound on requests in flight. One network has at most [`REQUESTS_AT_ONCE`] of them, so that
/// a webhook that hangs for its namespace leaves room for the others.
const MOST_IN_FLIGHT: usize = 4 * REQUESTS_AT_ONCE;
/// Overdue requests count against those bounds only this many times larger, so that a webhook that
/// hangs for some objects leaves room for the rest. Retries get none of that room.
const OVERDUE_FACTOR: usize = 8;
/// A network is planned again when its last plan's requests are answered, or when none has been
/// for this long. Planning after every answer would resolve 10,000 peers for each write.
const STALLED_AFTER: Duration = Duration::from_secs(1);

/// A cache, and the plan that is made from it. The methods that return networks return those that
/// need a new plan.
pub trait Reconciler {
    /// The longest wait before a failed request is sent again.
    const LONGEST_RETRY: Duration;
    /// Logged when the cache is first complete.
    const SYNCED_MESSAGE: &str;

    fn has_synced(&self) -> bool;
    fn observe(&mut self, change: Change, now: Now) -> Vec<ObjectId>;
    /// Takes in the object as a successful request left it.
    fn record(&mut self, request: &Request, object: Option<Object>, now: Now) -> Vec<ObjectId>;
    /// A conflict has shown that what the cache has of the target is stale.
    fn invalidate(&mut self, target: &Target);
    fn plan(&mut self, network: &ObjectId, attempts: &Attempts, now: Now) -> Plan;
    /// Updates the metrics for a pass that has ended.
    fn export_pass(&self, started: Instant, has_succeeded: bool);
}

pub enum Effect {
    /// Send this, and give the result to [`Scheduler::answer`].
    Send(Arc<Request>),
    Publish(Box<Event>),
    PassEnded {
        started: Instant,
        has_succeeded: bool,
    },
}

/// Which further request may be sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Room {
    None,
    FirstAttempt,
    Any,
}

impl Room {
    fn among<'a>(sent: impl Iterator<Item = &'a InFlight> + Clone, bound: usize) -> Self {
        let timely = sent.clone().filter(|sent| !sent.is_overdue).count();
        match sent.count() {
            all if all < bound => Self::Any,
            all if timely < bound && all < OVERDUE_FACTOR * bound => Self::FirstAttempt,
            _ => Self::None,
        }
    }
}

/// One plan, while its requests are being sent.
struct Pass {
    started: Instant,
    last_answer: Instant,
    unsent: VecDeque<Write>,
    /// The targets of the requests that are unsent or in flight.
    unanswered: BTreeSet<Target>,
    has_succeeded: bool,
}

impl Pass {
    /// Drops the writes that depend on a failed one, directly or not.
    fn drop_dependants(&mut self, failed: &Target) {
        let mut dropped = BTreeSet::from([failed.clone()]);
        self.unsent.retain(|write| {
            let is_dependant = write.after.iter().any(|other| dropped.contains(other));
            dropped.extend(is_dependant.then(|| write.request.target.clone()));
            !is_dependant
        });
        dropped.iter().for_each(|target| _ = self.unanswered.remove(target));
    }

    fn take_sendable(&mut self, network: &ObjectId, attempts: &Attempts) -> Option<Write> {
        let own = attempts.in_flight().filter(|sent| sent.network == *network);
        let room = Room::among(own, REQUESTS_AT_ONCE)
            .min(Room::among(attempts.in_flight(), MOST_IN_FLIGHT));
        if room == Room::None {
            return None;
        }
        let place = self.unsent.iter().position(|write| {
            attempts.sender_of(&write.request.target).is_none()
                && (room == Room::Any || attempts.failure_of(&write.request.target).is_none())
                && !write.after.iter().any(|other| self.unanswered.contains(other))
        })?;
        self.unsent.remove(place)
    }

    fn ended(&self) -> Effect {
        Effect::PassEnded { started: self.started, has_succeeded: self.has_succeeded }
    }
}

pub struct Scheduler<R> {
    pub reconciler: R,
    attempts: Attempts,
    /// When each network needs its next plan.
    due: BTreeMap<ObjectId, Instant>,
    passes: BTreeMap<ObjectId, Pass>,
    effects: Vec<Effect>,
    /// The kinds whose CRD has been reported as too old.
    outdated_kinds: BTreeSet<Kind>,
}

impl<R: Reconciler> Scheduler<R> {
    pub fn new(reconciler: R) -> Self {
        let (attempts, effects) = (Attempts::new(R::LONGEST_RETRY), Vec::new());
        Self {
            reconciler,
            attempts,
            due: BTreeMap::new(),
            passes: BTreeMap::new(),
            effects,
            outdated_kinds: BTreeSet::new(),
        }
    }

    pub fn observe(&mut self, change: Change, now: Now) {
        change.observed().into_iter().for_each(|observed| self.attempts.observe(observed));
        for network in self.reconciler.observe(change, now) {
            self.schedule(network, now.instant);
        }
    }

    pub fn answer(&mut self, target: &Target, result: Result<Answer, Failure>, now: Now) {
        let Some(sent) = self.attempts.finish(target) else { return };
        let pass = self.passes.get_mut(&sent.network);
        // The answer may be to an earlier plan, which stalled.
        let mut pass = pass.filter(|pass| pass.unanswered.contains(target));
        if let Some(pass) = &mut pass {
            pass.unanswered.remove(target);
            pass.last_answer = now.instant;
        }
        match result {
            Ok(Answer { version, object }) => {
                let Request { target, verb, .. } = &*sent.request;
                let has_no_effect =
                    *verb == Verb::PatchStatus && sent.request.version() == Some(version);
                if has_no_effect && self.outdated_kinds.insert(target.kind) {
                    tracing::error!(
                        "the status of {:?} {} was not stored: {OUTDATED_CRD}",
                        target.kind,
                        target.id
                    );
                }
                self.attempts.succeeded(&sent, version, now.instant);
                if version >= sent.watched_version {
                    for network in self.reconciler.record(&sent.request, object, now) {
                        self.schedule(network, now.instant);
                    }
                }
                self.effects.extend(sent.events.into_iter().map(Box::new).map(Effect::Publish));
            }
            Err(failure) => {
                let is_new = self.attempts.failed(&sent, &failure, now.instant);
                if failure.is_conflict() {
                    self.reconciler.invalidate(target);
                } else if is_new {
                    tracing::warn!("Wireguard {}: {}; trying again", sent.network, failure.message);
                }
                if let Some(pass) = pass {
                    pass.has_succeeded &= failure.is_conflict();
                    pass.drop_dependants(target);
                }
            }
        }
        self.schedule(sent.network, now.instant);
    }

    /// Plans at most one network, so that changes and answers are taken in between two plans.
    pub fn poll(&mut self, now: Now) -> Vec<Effect> {
        self.attempts.mark_overdue(now.instant);
        self.advance_passes(now.instant);
        if let Some((_, network)) = self.next_plan().filter(|(at, _)| *at <= now.instant) {
            self.start_pass(network.clone(), now);
            self.advance_passes(now.instant);
        }
        std::mem::take(&mut self.effects)
    }

    /// When [`Self::poll`] has something to do, if no change and no answer comes first.
    pub fn wake_at(&self) -> Option<Instant> {
        self.next_plan().map(|(at, _)| at).into_iter().chain(self.attempts.next_overdue()).min()
    }

    fn schedule(&mut self, network: ObjectId, at: Instant) {
        self.due.entry(network).and_modify(|due| *due = at.min(*due)).or_insert(at);
    }

    /// The network that has waited longest goes first, so a large one takes turns with the others.
    fn next_plan(&self) -> Option<(Instant, &ObjectId)> {
        let room = Room::among(self.attempts.in_flight(), MOST_IN_FLIGHT);
        if !self.reconciler.has_synced() || room == Room::None {
            return None;
        }
        let times = self.due.iter().map(|(network, due)| match self.passes.get(network) {
            Some(pass) => ((pass.last_answer + STALLED_AFTER).max(*due), network),
            None => (*due, network),
        });
        times.min()
    }

    fn start_pass(&mut self, network: ObjectId, now: Now) {
        self.due.remove(&network);
        let Plan { writes, targets, again_at } =
            self.reconciler.plan(&network, &self.attempts, now);
        self.attempts.prune(&network, &targets, now.instant);
        again_at.into_iter().for_each(|at| self.schedule(network.clone(), at));
        let pass = Pass {
            started: now.instant,
            last_answer: now.instant,
            unanswered: writes.iter().map(|write| write.request.target.clone()).collect(),
            unsent: writes.into(),
            has_succeeded: true,
        };
        let stalled = self.passes.insert(network, pass);
        self.effects.extend(stalled.as_ref().map(Pass::ended));
    }

    /// Sends what there is room for, and ends the passes that are done.
    fn advance_passes(&mut self, now: Instant) {
        // During a listing, the cache could not tell whether an answer is newer than the list.
        let may_send = self.reconciler.has_synced();
        for (network, pass) in self.passes.iter_mut().filter(|_| may_send) {
            while let Some(write) = pass.take_sendable(network, &self.attempts) {
                let request = Arc::new(write.request);
                self.attempts.start(network.clone(), Arc::clone(&request), write.events, now);
                self.effects.push(Effect::Send(request));
            }
        }
        let ended = self.passes.extract_if(.., |_, pass| pass.unanswered.is_empty());
        self.effects.extend(ended.map(|(_, pass)| pass.ended()));
    }
}

#[cfg(test)]
mod tests;
