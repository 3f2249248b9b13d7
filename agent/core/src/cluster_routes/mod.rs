//! `clusterRoutes`: every node routes a network's prefixes to its active gateway.
//!
//! The controller decides which prefixes a network gets (`publish`), and writes them to its status. Each
//! node then decides which of them it can route, and to where (`node`).

mod node;
mod publish;
#[cfg(test)]
mod tests;

pub use self::node::{ClusterRoutes, LocalTunnel, RoutePlan, RoutedNetwork, Target};
pub use self::publish::{MOST_PREFIXES, Published, publish};
