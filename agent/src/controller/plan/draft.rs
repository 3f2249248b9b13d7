//! A network's plan while it is being made.

use wgnode_api::ObjectId;

use crate::controller::cache::{ControllerCache, Needs};
use crate::controller::clock::Now;
use crate::controller::request::{Kind, Request};
use crate::controller::write::{PlanBuilder, Progress, Write};

pub struct Draft<'a> {
    pub cache: &'a ControllerCache,
    pub now: Now,
    pub plan: PlanBuilder<'a>,
    pub needs: Needs,
    /// Why one of the network's own objects cannot be written. It goes into the network's status.
    pub refusal: Option<String>,
}

impl Draft<'_> {
    /// Notes that the plan uses the Secret, and plans its read if the cache does not have it.
    /// Returns whether the cache has it, or knows that it is absent.
    pub fn use_secret(&mut self, id: ObjectId) -> bool {
        let is_known = self.cache.secrets.is_known(&id);
        if !is_known {
            self.plan.add(Request::get(Kind::Secret.named(id.clone())));
        }
        self.needs.secrets.insert(id);
        is_known
    }

    /// Adds a write to one of the network's own objects, and notes its refusal for the status.
    pub fn add_reported(&mut self, write: impl Into<Write>) -> Progress {
        let progress = self.plan.add(write);
        if let Progress::Refused(message) = &progress {
            self.refusal = Some(message.clone());
        }
        progress
    }
}
