//! A network's Lease, which names its active gateway. It is never renewed: it changes hands only by
//! compare-and-swap, so of several that want it one wins.

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::{Value, json};
use wgnode_api::ObjectId;

use super::client::version;
use super::names::{self, NETWORK_ANNOTATION, NETWORK_ROLE, ROLE_LABEL};

/// One gateway's time as the holder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Term {
    /// The Lease's `acquireTime` in microseconds. Unlike a counter, it also grows across a deleted
    /// Lease and a restored etcd.
    pub number: i64,
    pub holder: String,
}

impl Term {
    /// A term that is higher than `last`, whatever the clocks say.
    pub fn after(last: Option<&Self>, holder: &str, now: Timestamp) -> Self {
        let least = last.map_or(0, |last| last.number.saturating_add(1));
        Self { number: now.as_microsecond().max(least), holder: holder.to_owned() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkLease {
    pub network: ObjectId,
    pub term: Term,
    pub version: u64,
    transitions: i32,
}

impl NetworkLease {
    /// `None` for any other Lease.
    pub fn of(lease: &Lease) -> Option<Self> {
        let network = lease.metadata.annotations.as_ref()?.get(NETWORK_ANNOTATION)?;
        let network = ObjectId::try_from(network.clone()).ok()?;
        let spec = lease.spec.clone().unwrap_or_default();
        let term = Term {
            number: spec.acquire_time.map_or(0, |time| time.0.as_microsecond()),
            holder: spec.holder_identity.unwrap_or_default(),
        };
        let transitions = spec.lease_transitions.unwrap_or(0);
        (lease.metadata.name == Some(names::network_lease(&network))).then(|| Self {
            network,
            term,
            version: version(lease),
            transitions,
        })
    }

    /// The object for a network's first term.
    pub fn first(network: &ObjectId, term: &Term) -> Value {
        let (labels, annotations) =
            (json!({ROLE_LABEL: NETWORK_ROLE}), json!({NETWORK_ANNOTATION: network}));
        json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec(term, 0)})
    }

    /// The merge patch that starts `term`, if the Lease is still as it is here.
    pub fn swap_to(&self, term: &Term) -> Value {
        let metadata = json!({"resourceVersion": self.version.to_string()});
        json!({"metadata": metadata, "spec": spec(term, self.transitions.saturating_add(1))})
    }
}

fn spec(Term { number, holder }: &Term, transitions: i32) -> Value {
    let time = MicroTime(Timestamp::from_microsecond(*number).unwrap_or(Timestamp::MAX));
    json!({"holderIdentity": holder, "acquireTime": time, "leaseTransitions": transitions})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_term_reads_back_from_its_lease_and_the_next_is_higher_on_a_slow_clock_too() {
        let (network, now) = (ObjectId::new("team", "vpn"), "2030-01-01T00:00:00.1234567Z");
        let first = Term::after(None, "one", now.parse().unwrap());
        let mut object = NetworkLease::first(&network, &first);
        let read =
            |object: &Value| NetworkLease::of(&serde_json::from_value(object.clone()).unwrap());
        assert_eq!(read(&object), None, "it has another name");
        object["metadata"]["name"] = json!(names::network_lease(&network));
        assert_eq!(read(&object).unwrap().term, first);
        assert_eq!(
            Term::after(Some(&first), "two", Timestamp::UNIX_EPOCH).number,
            first.number + 1
        );
    }
}
