//! Events and log lines for the changes of status that someone should hear of.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Client, Resource};
use wgnode_api::{CONFIG_OUTDATED, Object, Spec, Wireguard};

use crate::kube::conditions::{DEGRADED, MANAGED, READY, STALLED};
use crate::kube::names::MANAGER;

/// The API server refuses a longer note.
const NOTE_BYTES: usize = 1024;

#[derive(Clone)]
pub struct Events(Recorder);

impl Events {
    pub fn new(client: Client) -> Self {
        Self(Recorder::new(client, MANAGER.into()))
    }

    /// `has_ready_events` is false for peers, thousands of which may become ready at once.
    pub async fn announce<S: Spec>(
        &self,
        object: &Object<S>,
        before: &[Condition],
        after: &[Condition],
        has_ready_events: bool,
    ) {
        let is_new = |now: &&Condition| {
            !before.iter().any(|then| {
                (&then.type_, &then.status, &then.reason) == (&now.type_, &now.status, &now.reason)
            })
        };
        let mut told = Vec::new();
        for condition in after.iter().filter(is_new) {
            let Condition { type_, status, reason, message, .. } = condition;
            let type_ = match (type_.as_str(), status == "True") {
                (STALLED | DEGRADED | CONFIG_OUTDATED, true) | (MANAGED, false) => {
                    EventType::Warning
                }
                (READY, true) if has_ready_events => EventType::Normal,
                _ => continue,
            };
            // An invalid network is both stalled and degraded, for one cause.
            if told.contains(&message) {
                continue;
            }
            told.push(message);
            self.tell(object, type_, reason, message).await;
        }
    }

    pub async fn announce_move(&self, wireguard: &Wireguard, to: &str) {
        let from = &wireguard.status.gateway;
        if !from.is_empty() && !to.is_empty() && from != to {
            let message = format!("its clients are now sent to {to}, and no longer to {from}");
            self.tell(wireguard, EventType::Warning, "GatewayChanged", &message).await;
        }
    }

    async fn tell<S: Spec>(
        &self,
        object: &Object<S>,
        type_: EventType,
        reason: &str,
        message: &str,
    ) {
        match type_ {
            EventType::Warning => tracing::warn!("{} {}: {message}", S::KIND, object.id()),
            EventType::Normal => tracing::info!("{} {}: {message}", S::KIND, object.id()),
        }
        let event = Event {
            type_,
            reason: reason.to_owned(),
            note: Some(message[..message.floor_char_boundary(NOTE_BYTES)].to_owned()),
            action: "Reconcile".to_owned(),
            secondary: None,
        };
        // The status has it all, so an Event that is lost is not tried again.
        self.0.publish(&event, &object.object_ref(&())).await.ok();
    }
}
