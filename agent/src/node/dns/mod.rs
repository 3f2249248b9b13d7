//! DNS on a gateway. With a `peerDomain` it answers the network's peers. Without one it only follows
//! the names in the network's rules.
//!
//! `resolver` decides about a query, from the `zone`, the `cache` or the `upstream` servers. `listen`
//! has the sockets, and `service` keeps one resolver for each network, on a thread of their own.

mod cache;
mod follow;
mod listen;
mod resolver;
mod service;
#[cfg(test)]
mod tests;
mod upstream;
mod zone;

pub use self::resolver::{DnsHealth, Resolver};
pub use self::service::DnsService;
