//! What a person runs against a cluster, with their own kubeconfig and rights.

pub mod checks;
pub mod lookup;
pub mod migrate;
pub mod remote;
