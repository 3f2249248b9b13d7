//! The two roles in a cluster. The controller accepts and the agents program; they speak only through
//! the API server, as docs/kubernetes.md describes.

pub mod agent;
mod client;
pub mod controller;
mod lookup;
pub mod migrate;
mod mirror;
mod names;
mod report;

pub use self::lookup::client_config;
