//! Conditions, and the summary that each status starts from.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use wgnode_api::Wireguard;

pub const READY: &str = "Ready";
pub const PROGRESSING: &str = "Progressing";
pub const DEGRADED: &str = "Degraded";
/// Flux, through kstatus, stops waiting for an object that has this condition.
pub const STALLED: &str = "Stalled";
/// False while a network is still wireguard-operator's.
pub const MANAGED: &str = "Managed";
/// The reason of `Ready` for a spec that the controller has refused.
pub const INVALID: &str = "Invalid";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Pending,
    Ready,
    Disabled,
    Expired,
    Error,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Ready => "ready",
            Self::Disabled => "disabled",
            Self::Expired => "expired",
            Self::Error => "error",
        }
    }
}

/// An object's phase, with the reason and the message of its `Ready` condition.
#[derive(Clone, Debug)]
pub struct Summary {
    pub phase: Phase,
    pub reason: &'static str,
    pub message: String,
}

impl Summary {
    pub fn new(phase: Phase, reason: &'static str, message: impl ToString) -> Self {
        Self { phase, reason, message: message.to_string() }
    }
}

/// Edits an object's conditions. Other controllers' conditions stay. A condition whose status is
/// unchanged keeps its transition time, so the list compares equal and causes no write.
pub struct Conditions<'a> {
    pub list: &'a mut Vec<Condition>,
    pub generation: Option<i64>,
    pub now: Timestamp,
}

impl Conditions<'_> {
    pub fn set(&mut self, kind: &str, holds: bool, reason: &str, message: &str) {
        let status = if holds { "True" } else { "False" };
        let place = self.list.iter().position(|condition| condition.type_ == kind);
        let unchanged =
            place.map(|place| &self.list[place]).filter(|before| before.status == status);
        let now = Time(Timestamp::from_second(self.now.as_second()).unwrap_or_default());
        let condition = Condition {
            type_: kind.to_owned(),
            status: status.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            observed_generation: self.generation,
            last_transition_time: unchanged
                .map_or(now, |before| before.last_transition_time.clone()),
        };
        match place {
            Some(place) => self.list[place] = condition,
            None => self.list.push(condition),
        }
    }

    /// Sets a condition that is present only while it is true. `cause` is its reason and message.
    pub fn flag(&mut self, kind: &str, cause: Option<(&str, &str)>) {
        match cause {
            Some((reason, message)) => self.set(kind, true, reason, message),
            None => self.list.retain(|condition| condition.type_ != kind),
        }
    }

    /// Moves a condition to the present generation, since `kubectl wait` ignores an older one.
    pub fn confirm(&mut self, kind: &str) {
        let found = self.list.iter_mut().filter(|condition| condition.type_ == kind);
        found.for_each(|condition| condition.observed_generation = self.generation);
    }

    pub fn summarise(&mut self, Summary { phase, reason, message }: &Summary) {
        self.set(READY, *phase == Phase::Ready, reason, message);
        self.flag(STALLED, (*phase == Phase::Error).then_some((reason, message)));
    }
}

pub fn holds(conditions: &[Condition], kind: &str) -> bool {
    conditions.iter().any(|condition| condition.type_ == kind && condition.status == "True")
}

/// Whether the controller has seen the network's present spec, and has not refused it.
pub fn is_accepted(Wireguard { metadata, status, .. }: &Wireguard) -> bool {
    status.observed_generation == metadata.generation
        && !status.conditions.iter().any(|c| c.type_ == READY && c.reason == INVALID)
}

/// Whether the controller leaves the network to wireguard-operator.
pub fn is_unmanaged(Wireguard { status, .. }: &Wireguard) -> bool {
    status.conditions.iter().any(|c| c.type_ == MANAGED && c.status == "False")
}
