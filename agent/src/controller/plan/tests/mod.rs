//! The plan's decisions, as scenarios in a simulated cluster.

mod config_change;
mod keys;
mod migration;
mod peers;
mod platforms;
mod policies;
mod provisional;
mod services;
