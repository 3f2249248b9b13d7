//! The failover's loop. `state` is what it keeps, `events` takes in what happens, `step` acts on that,
//! and `report` describes the result.

mod events;
mod report;
mod state;
mod step;

pub use self::state::{Coordinator, Setup};
