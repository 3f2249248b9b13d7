//! `wgnode routes`: keeps the cluster routes on a node that is no gateway. It reads no peer and no key.

mod cache;
mod run;

pub use self::run::{Options, run};
