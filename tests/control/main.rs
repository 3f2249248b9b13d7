//! The controller and native agents against a real API server, under the RBAC of `deploy/`.

mod basics;
mod closed;
mod cloud;
mod cluster_routes;
mod commands;
mod configs;
mod failover;
mod floating;
mod gateways;
mod install;
mod migration;
mod peers;
mod people;
mod platforms;
mod policies;
mod quiet;
mod races;
mod rotation;
mod schema;
mod services;
mod site;
mod sites;
mod status;
mod takeover;
mod tunnel;
