//! The commands that a person runs against a cluster, with their own kubeconfig and RBAC rights.

mod checks;
pub mod failover;
#[cfg(test)]
mod fixtures;
pub mod import;
pub mod lookup;
pub mod migrate;
pub mod peer;
mod platform;
pub mod remote;
pub mod snapshot;
