//! What the controller, the agent and the admin commands share about Kubernetes: the client, watches
//! and caches, and the objects through which the roles talk to each other.

pub mod cache;
pub mod client;
pub mod clock;
pub mod cluster_addresses;
pub mod conditions;
pub mod config_checksums;
pub mod endpoint;
pub mod gateways;
pub mod install;
pub mod lease_health;
pub mod leases;
pub mod names;
pub mod network_lease;
pub mod nodes;
pub mod people;
pub mod policies;
pub mod provisional;
pub mod report;
pub mod secrets;
pub mod services;
pub mod slices;
pub mod watch;
