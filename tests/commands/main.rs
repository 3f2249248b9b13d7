//! The troubleshooting commands and the metrics, against `wgnode up` with real clients.

mod doctor;
mod history;
mod metrics;
mod people;
mod teams;
mod views;
