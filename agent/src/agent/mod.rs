//! `wgnode agent`: programs this node from what the controller has accepted.
//!
//! `watches` feeds `cache`, `planner` turns the cache into the core's inputs, the node's gateway
//! assembles and programs them, and `lease` publishes the result. `run` is the loop around these.

mod actors;
mod cache;
mod change_notes;
#[cfg(test)]
mod fixtures;
mod known_peer;
mod lease;
mod options;
mod pace;
mod planner;
mod run;
mod shutdown;
mod watches;

pub use self::cache::{cluster_node, is_labelled};
pub use self::options::Options;
pub use self::run::run;
