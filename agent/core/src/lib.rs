//! Everything that wgnode decides, with no I/O: the same for a cluster and for manifest files.
//!
//! A peer goes through [`resolve`] (its key and addresses), [`assemble`] (what one node should
//! serve, in the types of [`desired`]) and [`diff`] (what to write to the device), in that order.

pub mod alias;
pub mod assemble;
pub mod bounds;
pub mod cluster_routes;
pub mod config;
pub mod desired;
pub mod diff;
pub mod endpoint;
mod fields;
pub mod floating;
pub mod guard;
pub mod keys;
pub mod policy;
pub mod pool;
pub mod resolve;
pub mod settings;
pub mod site;

pub use fields::{Host, prefix as parse_prefix};
