//! Netfilter's connection tracker, which keeps an entry for every flow, offloaded or not.

mod cleanup;
mod client;
mod entry;
mod timeouts;

pub use self::cleanup::ConntrackCleanup;
pub use self::client::Conntrack;
pub use self::timeouts::{CachedTimeouts, Timeouts};
