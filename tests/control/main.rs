//! The controller and native agents against a real API server, under the RBAC of `deploy/`.

mod adoption;
mod basics;
mod configs;
mod gateways;
mod lost_keys;
mod migration;
mod peers;
mod quiet;
mod races;
mod rotation;
mod schema;
mod services;
mod site;
mod status;
