//! Which changes of status deserve a Kubernetes Event.

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::Resource;
use kube::runtime::events::EventType;
use wgnode_api::{CONFIG_OUTDATED, Object, Spec, Wireguard, WireguardSpec};

use crate::kube::conditions::{DEGRADED, MANAGED, READY, STALLED};

#[derive(Debug)]
pub struct Event {
    pub object: ObjectReference,
    pub type_: EventType,
    pub reason: String,
    pub message: String,
}

impl Event {
    fn new<S: Spec>(object: &Object<S>, type_: EventType, reason: &str, message: &str) -> Self {
        let (reason, message) = (reason.to_owned(), message.to_owned());
        Self { object: object.object_ref(&()), type_, reason, message }
    }
}

/// The Events for the conditions in `after` whose status or reason is new.
pub fn for_conditions<S: Spec>(
    object: &Object<S>,
    before: &[Condition],
    after: &[Condition],
) -> Vec<Event> {
    let is_new = |now: &&Condition| {
        !before.iter().any(|then| {
            (&then.type_, &then.status, &then.reason) == (&now.type_, &now.status, &now.reason)
        })
    };
    let mut events: Vec<Event> = Vec::new();
    for Condition { type_, status, reason, message, .. } in after.iter().filter(is_new) {
        let type_ = match (type_.as_str(), status == "True") {
            (STALLED | DEGRADED | CONFIG_OUTDATED, true) | (MANAGED, false) => EventType::Warning,
            // A peer gets no Event for becoming ready, since thousands may do so at once.
            (READY, true) if S::KIND == WireguardSpec::KIND => EventType::Normal,
            _ => continue,
        };
        // An invalid network is both stalled and degraded, with the same message.
        if events.iter().all(|event| event.message != *message) {
            events.push(Event::new(object, type_, reason, message));
        }
    }
    events
}

/// The Event for a change of `status.gateway` from one node to another.
pub fn for_failover(wireguard: &Wireguard, to: &str) -> Option<Event> {
    let from = &wireguard.status.gateway;
    let message = format!("its clients are now sent to {to}, and no longer to {from}");
    (!from.is_empty() && !to.is_empty() && from != to)
        .then(|| Event::new(wireguard, EventType::Warning, "GatewayChanged", &message))
}
