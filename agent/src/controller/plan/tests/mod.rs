//! The plan's decisions, as scenarios in a simulated cluster.

mod keys;
mod migration;
mod peers;
mod services;
