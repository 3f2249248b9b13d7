//! The policies as a gateway last saw them, for when one turns invalid or none can be listed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wgnode_api::{ObjectId, PolicyRecord, Problem, WireguardPolicy};

use crate::policy::{Form, Policy};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownPolicies(BTreeMap<ObjectId, Known>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Known {
    uid: Option<String>,
    record: PolicyRecord,
    /// Whether the policy never was valid. The record then has its invalid spec.
    is_closed: bool,
    is_being_deleted: bool,
}

impl KnownPolicies {
    /// Gives each policy the newest good form that is known, and remembers them. With `lacks_list`,
    /// they are replaced by those that were remembered.
    pub fn restore(&mut self, policies: &mut Vec<WireguardPolicy>, lacks_list: bool) {
        if lacks_list {
            *policies = self.0.iter().map(|(id, known)| known.object(id)).collect();
            return;
        }
        let mut before = std::mem::take(&mut self.0);
        for object in policies {
            // The controller may have missed a valid edit that this gateway saw, or the other way round.
            let (uid, accepted) = (object.metadata.uid.clone(), &object.status.accepted);
            let is_newer = |known: &Known| {
                accepted.as_ref().is_none_or(|other| other.generation <= known.record.generation)
            };
            let known = before.remove(&object.id()).filter(|one| one.uid == uid && !one.is_closed);
            if let Some(known) = known.filter(is_newer) {
                object.status.accepted = Some(known.record);
            }
            let policy = Policy::of(object);
            let invalid = || PolicyRecord { generation: None, spec: object.spec.clone() };
            let known = Known {
                uid,
                record: policy.record(object).unwrap_or_else(invalid),
                is_closed: matches!(policy.form, Form::Closed(_)),
                is_being_deleted: object.metadata.deletion_timestamp.is_some(),
            };
            self.0.insert(object.id(), known);
        }
    }
}

impl Known {
    fn object(&self, id: &ObjectId) -> WireguardPolicy {
        let mut object = WireguardPolicy::named(id);
        object.spec = self.record.spec.clone();
        object.fault =
            self.is_closed.then(|| Problem::new("spec", "invalid when it was last read"));
        if self.is_being_deleted {
            object.mark_deleted();
        }
        object
    }
}
