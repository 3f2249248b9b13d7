//! Throwaway networks, emulated kernels and clusters for the tests, the demo and the benchmark.
//!
//! Nothing here changes the machine's own network namespace, and nothing outlives the process that
//! made it, however that process ends.

pub mod architecture;
pub mod client;
pub mod cluster;
pub mod disk;
pub mod dns;
pub mod image;
pub mod manifest;
pub mod netns;
pub mod paths;
pub mod plain;
pub mod policy_model;
pub mod portal;
pub mod process;
pub mod root;
pub mod router;
pub mod site;
pub mod standalone;
pub mod tools;
pub mod traffic;
pub mod vm;
pub mod wait;
