//! A network's plan while it is being made.

use wgnode_api::ObjectId;

use crate::controller::cache::{ControllerCache, Needs};
use crate::controller::request::{Kind, Request, Target};
use crate::controller::write::{PlanBuilder, Progress, Write};
use crate::kube::clock::Now;

pub struct Draft<'a> {
    pub cache: &'a ControllerCache,
    pub now: Now,
    pub plan: PlanBuilder<'a>,
    pub needs: Needs,
    /// Why one of the network's own objects cannot be written. It goes into the network's status.
    pub refusal: Option<String>,
    /// One of the network's own objects whose write keeps failing. The status names it, and does
    /// not wait for it.
    pub failing: Option<Target>,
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

    /// Adds a write to one of the network's own objects, and notes its failure for the status.
    pub fn add_reported(&mut self, write: impl Into<Write>) -> Progress {
        let write: Write = write.into();
        let target = write.request.target.clone();
        let progress = self.plan.add(write);
        match &progress {
            Progress::Refused(message) => self.refusal = Some(message.clone()),
            Progress::Failing => self.failing = Some(target),
            Progress::Pending | Progress::Done => {}
        }
        progress
    }
}
