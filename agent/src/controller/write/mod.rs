//! Sends the requests of plans. `scheduler` decides what to send and when, without I/O; `run` and
//! `api` do the I/O.

mod api;
mod attempts;
mod plan;
mod run;
mod scheduler;

pub use self::attempts::Attempts;
pub use self::plan::{Plan, PlanBuilder, Progress, Write};
pub use self::run::run;
pub use self::scheduler::Reconciler;
#[cfg(test)]
pub use self::scheduler::{Effect, Scheduler};
