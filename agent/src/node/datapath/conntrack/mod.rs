//! Netfilter's connection tracker, which keeps an entry for every flow, offloaded or not.

mod cleanup;
mod client;
mod entry;

pub use self::cleanup::ConntrackCleanup;
pub use self::client::Conntrack;
