//! The controller and native agents against a real API server, under the RBAC of `deploy/`.

mod basics;
mod site;
