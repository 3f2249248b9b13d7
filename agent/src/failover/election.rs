//! Decides who holds one network, and when this gateway claims it, hands it over or takes its
//! floating addresses. It does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::members::Member;
use crate::kube::lease_health::VALID;
use crate::kube::network_lease::Term;

/// The lifetime of a floating address, which is that of a gateway's own Lease.
pub const LIFETIME: Duration = VALID;
/// The kernel removes an address up to this much after its time.
const EXPIRY_DELAY: Duration = Duration::from_millis(800);
/// How long an answer of the API server shows who holds the Lease.
const FRESH: Duration = Duration::from_secs(2);
/// A node whose request has failed may have been cut off itself. It finds the other gateways again up
/// to a second later than the API server, so for this long it takes their silence for no evidence.
const PROBATION: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(500);
/// How long a higher term may be ahead of the watch before the watch counts as broken.
const WATCH_DELAY: Duration = Duration::from_secs(1);

/// What is known besides an [`Election`]'s own state.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub now: Instant,
    pub node: &'a str,
    /// The network's number in heartbeats.
    pub network: u64,
    /// The term in the network's Lease, as last seen.
    pub lease: Option<&'a Term>,
    pub members: &'a BTreeMap<String, Member>,
    /// Whether this node could be the network's gateway.
    pub is_fit: bool,
    pub is_cordoned: bool,
    pub is_leaving: bool,
    /// Whether this gateway's renewals show that the API server has been working.
    pub is_steady: bool,
    /// Whether the network has floating addresses that this node does not have.
    pub lacks_addresses: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    Read,
    /// Compare-and-swap.
    Swap(Term),
}

#[derive(Default)]
pub struct Election {
    /// The highest known term, and since when it is known.
    term: Option<(Term, Instant)>,
    /// When the API server last answered a request for the Lease.
    answered_at: Option<Instant>,
    failed_at: Option<Instant>,
    is_asking: bool,
    /// Since when this node has been the holder, and lacked the addresses.
    waiting_since: Option<Instant>,
    /// The first and the last of the recent notices in which another host has claimed a higher term.
    disputed: Option<(Instant, Instant)>,
}

impl Election {
    pub fn term(&self) -> Option<&Term> {
        self.term.as_ref().map(|(term, _)| term)
    }

    /// Takes in the Lease and the heartbeats. The highest term counts, and of equal ones the Lease's.
    pub fn observe(&mut self, facts: &Facts<'_>) {
        let announced = facts.members.iter().filter_map(|(node, member)| {
            let number = *member.heartbeat.held.get(&facts.network)?;
            Some(Term { number, holder: node.clone() })
        });
        let all = announced.chain(self.term().cloned()).chain(facts.lease.cloned());
        let highest = all.max_by_key(|term| term.number);
        if highest.as_ref() != self.term() {
            (self.term, self.waiting_since) = (highest.map(|term| (term, facts.now)), None);
        }
        self.disputed.take_if(|(_, last)| facts.now >= *last + LIFETIME);
        match self.is_holder(facts) && facts.lacks_addresses {
            true => _ = self.waiting_since.get_or_insert(facts.now),
            false => self.waiting_since = None,
        }
    }

    pub fn note_notice(&mut self, term: i64, now: Instant) {
        if self.term().is_none_or(|known| known.number < term) {
            self.disputed = Some((self.disputed.map_or(now, |(first, _)| first), now));
        }
    }

    pub fn note_answer(&mut self, has_succeeded: bool, now: Instant) {
        self.is_asking = false;
        *(if has_succeeded { &mut self.answered_at } else { &mut self.failed_at }) = Some(now);
    }

    pub fn is_holder(&self, facts: &Facts<'_>) -> bool {
        self.term().is_some_and(|term| term.holder == facts.node) && !self.must_yield(facts.now)
    }

    /// Whether this node is the holder, and has yet to take the addresses.
    pub fn is_waiting(&self) -> bool {
        self.waiting_since.is_some()
    }

    /// Whether another host claims the addresses, and the API server has not said that it is wrong.
    pub fn must_yield(&self, now: Instant) -> bool {
        self.disputed.is_some_and(|(first, _)| now >= first + FRESH)
            && !is_within(self.answered_at, 2 * FRESH, now)
    }

    /// Whether a higher term has come by heartbeat alone, so that the status will not come either.
    pub fn is_watch_behind(&self, facts: &Facts<'_>) -> bool {
        self.term.as_ref().is_some_and(|(term, since)| {
            facts.lease != Some(term) && facts.now >= *since + WATCH_DELAY
        })
    }

    /// Whether the holder may add addresses that it lacks. It must be sure that the term is still the
    /// latest, since it may have been paused or unplugged, and the last holder must have let go.
    pub fn may_take(&self, facts: &Facts<'_>) -> bool {
        let (Some(since), now) = (self.waiting_since, facts.now) else { return false };
        let is_new = is_within(self.term.as_ref().map(|(_, since)| *since), FRESH, now);
        let is_sure = is_new || is_within(self.answered_at, FRESH, now) || now >= since + PROBATION;
        let has_them = |member: &Member| {
            member.heartbeat.held.contains_key(&facts.network)
                && member.liveness.down_at(now).is_none()
                && member.liveness.silence(now) < Some(LIFETIME + EXPIRY_DELAY)
        };
        is_sure && (!facts.members.values().any(has_them) || now >= since + LIFETIME + EXPIRY_DELAY)
    }

    /// The standby to which this holder should hand over.
    pub fn successor<'a>(&self, facts: &Facts<'a>) -> Option<&'a str> {
        let ready = facts.members.iter().filter(|(_, member)| {
            member.heartbeat.ready.contains(&facts.network)
                && member.liveness.is_heard(facts.now)
                && member.is_renewing
                && (facts.is_leaving || facts.is_cordoned && !member.is_cordoned)
        });
        let best =
            ready.min_by_key(|(_, member)| (member.is_cordoned, member.heartbeat.held.len()));
        best.filter(|_| self.is_holder(facts)).map(|(node, _)| node.as_str())
    }

    /// The request to send now. Its result must come to [`Self::note_answer`].
    pub fn next_request(&mut self, facts: &Facts<'_>, time: Timestamp) -> Option<Request> {
        if self.is_asking || is_within(self.failed_at, RETRY, facts.now) {
            return None;
        }
        let request = match self.term()? {
            term if term.holder == facts.node => self.as_holder(term, facts, time),
            term => self.as_standby(term, facts, time),
        };
        self.is_asking = request.is_some() && facts.lease.is_some();
        request.filter(|_| self.is_asking)
    }

    fn as_holder(&self, term: &Term, facts: &Facts<'_>, time: Timestamp) -> Option<Request> {
        let is_in_doubt =
            self.disputed.is_some() || self.waiting_since.is_some() && !self.may_take(facts);
        match self.successor(facts) {
            Some(node) => Some(Request::Swap(Term::after(Some(term), node, time))),
            // A restored etcd has brought back an earlier term.
            None if facts.lease != Some(term) => Some(Request::Swap(term.clone())),
            None => (is_in_doubt && !is_within(self.answered_at, FRESH / 2, facts.now))
                .then_some(Request::Read),
        }
    }

    /// A holder that was never heard in its term is left to the controller. So two gateways that
    /// cannot hear each other do not take turns.
    fn as_standby(&self, term: &Term, facts: &Facts<'_>, time: Timestamp) -> Option<Request> {
        let Member { liveness, is_renewing, .. } =
            facts.members.get(&term.holder).filter(|holder| {
                facts.is_fit
                    && !facts.is_leaving
                    && holder.heartbeat.held.get(&facts.network) == Some(&term.number)
            })?;
        let (now, claim) = (facts.now, || Request::Swap(Term::after(Some(term), facts.node, time)));
        if !is_renewing && facts.is_steady && liveness.silence(now) >= Some(LIFETIME) {
            return Some(claim());
        }
        // The evidence is a probe that went unanswered after this node had reached the API server.
        let reached_at =
            self.answered_at.filter(|at| Some(*at) > liveness.last_sign() && now < *at + FRESH);
        match (reached_at, liveness.down_at(now)) {
            (None, _) => liveness.is_suspect(now).then_some(Request::Read),
            (Some(reached_at), Some(down_at)) if down_at >= reached_at => {
                (!is_within(self.failed_at, PROBATION, now)).then(claim)
            }
            _ => None,
        }
    }
}

fn is_within(time: Option<Instant>, age: Duration, now: Instant) -> bool {
    time.is_some_and(|time| now < time + age)
}

#[cfg(test)]
mod tests;
