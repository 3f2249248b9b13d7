//! Answers the troubleshooting commands and the metrics scrape, inside the process that serves the
//! node.
//!
//! A command sends one JSON [`Question`] over the control socket and gets one JSON answer. No answer
//! type has a field for a private or a preshared key.

mod access;
mod doctor;
mod drops;
#[cfg(test)]
pub mod fixtures;
mod flows;
mod history;
mod inspection;
mod metrics;
pub mod model;
mod outline;
mod peer_metrics;
pub mod portal_endpoint;
mod question;
mod server;
mod services;
mod socket;
mod status;
mod system;
mod trace;
mod tuples;
mod view;

pub use self::access::{Access, AccessChange};
pub use self::doctor::{Checks, check_before_install};
pub use self::history::MOST_RECORDS;
pub use self::outline::{Change, Outline};
pub use self::question::{PeerName, Question, Transport};
pub use self::server::{DEFAULT_STATE_DIR, Paths, serve};
pub use self::socket::Socket;
pub use self::system::describe as describe_system;
