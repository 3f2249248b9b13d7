//! `wgnode portal`: the web page on which people sign in and enrol their devices.
//!
//! It keeps nothing of its own: a session is a signed cookie, and a device is a `WireguardPeer`.
//! `config`, `claims`, `enrolment` and `search` decide. `routes` has the handlers, which read `cache` and
//! ask `gateways` for live data. The page's own files are in `agent/web`.

mod cache;
mod claims;
mod config;
mod cookies;
mod device;
mod enrolment;
mod gateways;
mod limits;
mod oidc;
mod refusal;
mod routes;
mod run;
mod search;
mod state;

pub use self::run::{Options, run};
