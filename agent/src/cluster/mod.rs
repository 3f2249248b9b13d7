//! The two roles in a cluster. The controller accepts and the agents program; they speak only through
//! the API server, as docs/kubernetes.md describes.

pub mod agent;
pub mod checks;
mod client;
pub mod controller;
pub mod lookup;
pub mod migrate;
mod mirror;
pub mod names;
mod nodes;
mod pulse;
pub mod remote;
mod report;
