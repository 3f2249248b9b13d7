//! The rules of leader election on a Lease. Every write is conditional, so two candidates cannot
//! both win.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::kube::client::version;
use crate::kube::clock::Now;

/// How long another candidate's Lease must go unchanged before it may be taken.
const VALID: Duration = Duration::from_secs(10);
/// A leader that cannot renew stops this long after it last did, and so before another may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(8);

pub struct Candidate {
    identity: String,
    /// The Lease's version, and when this candidate first saw it. The Lease's own `renewTime` is
    /// not used, since the holder's clock may be wrong.
    observed: (u64, Instant),
    renewed_at: Instant,
}

impl Candidate {
    pub fn new(identity: String, now: Instant) -> Self {
        Self { identity, observed: (0, now), renewed_at: now }
    }

    /// The spec to write in order to lead, or `None` while another candidate holds the Lease.
    pub fn claim(&mut self, lease: Option<&Lease>, now: Now) -> Option<Value> {
        let time = MicroTime(now.time);
        let mut spec = json!({"holderIdentity": self.identity, "leaseDurationSeconds": VALID.as_secs(), "renewTime": time});
        let Some(lease) = lease else { return Some(spec) };
        if version(lease) != self.observed.0 {
            self.observed = (version(lease), now.instant);
        }
        match holder(lease) {
            Some(holder) if *holder == self.identity => {}
            Some(_) if now.instant < self.observed.1 + VALID => return None,
            _ => spec["acquireTime"] = json!(time),
        }
        Some(spec)
    }

    /// Notes a claim that was written. It counts from when the attempt `started`, since others may
    /// have seen the write long before its answer arrived here.
    pub fn renewed(&mut self, started: Instant) {
        self.renewed_at = started;
    }

    /// When this candidate must stop leading, unless it renews first.
    pub fn deadline(&self) -> Instant {
        self.renewed_at + RENEW_DEADLINE
    }

    /// The spec that lets the next candidate start at once, if this one holds the Lease.
    pub fn release(&self, lease: &Lease) -> Option<Value> {
        (holder(lease) == Some(&self.identity)).then(|| json!({"holderIdentity": null}))
    }
}

fn holder(lease: &Lease) -> Option<&String> {
    lease.spec.as_ref()?.holder_identity.as_ref().filter(|holder| !holder.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease(version: u64, spec: &Value) -> Lease {
        let metadata = json!({"resourceVersion": version.to_string()});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    /// Two candidates, and the Lease that the first has just written.
    fn contest(start: Now) -> (Candidate, Candidate, Lease) {
        let [mut first, second] = ["a", "b"].map(|name| Candidate::new(name.into(), start.instant));
        let held = lease(1, &first.claim(None, start).unwrap());
        first.renewed(start.instant);
        (first, second, held)
    }

    fn seconds(start: Now, seconds: u64) -> Now {
        start.after(Duration::from_secs(seconds))
    }

    #[test]
    fn a_leader_that_cannot_renew_stops_before_another_may_start() {
        let start = Now::read();
        let (first, mut second, held) = contest(start);
        let taken_at = (0..60).find(|n| second.claim(Some(&held), seconds(start, *n)).is_some());
        assert_eq!(taken_at, Some(10));
        assert!(first.deadline() < seconds(start, 10).instant);
    }

    #[test]
    fn a_lease_that_is_renewed_is_never_taken_however_wrong_its_holders_clock_is() {
        let start = Now::read();
        let (mut first, mut second, mut held) = contest(start);
        for round in 1..30 {
            let now = seconds(start, 2 * round);
            let wrong_clock = Now { time: jiff::Timestamp::UNIX_EPOCH, ..now };
            let renewal = first.claim(Some(&held), wrong_clock).unwrap();
            assert!(renewal["acquireTime"].is_null());
            held = lease(round + 1, &renewal);
            assert_eq!(second.claim(Some(&held), now), None);
        }
    }

    #[test]
    fn a_candidate_waits_a_whole_period_from_its_own_first_look() {
        let start = Now::read();
        let (_, mut second, held) = contest(start);
        assert_eq!(second.claim(Some(&held), seconds(start, 100)), None);
        assert_eq!(second.claim(Some(&held), seconds(start, 109)), None);
        let claim = second.claim(Some(&held), seconds(start, 110)).unwrap();
        assert!(claim["holderIdentity"] == "b" && claim["acquireTime"].is_string());
    }

    #[test]
    fn only_the_holder_releases_a_lease_and_then_it_is_taken_at_once() {
        let start = Now::read();
        let (mut first, mut second, held) = contest(start);
        assert_eq!(second.release(&held), None);
        let released = lease(2, &first.release(&held).unwrap());
        let taken = lease(3, &second.claim(Some(&released), start).unwrap());
        assert_eq!(first.claim(Some(&taken), start), None);
    }
}
