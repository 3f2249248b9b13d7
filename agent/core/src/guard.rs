//! Keeps a pool or a peer's address from capturing traffic that the node needs.

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use crate::pool::{covers, overlaps};

/// Cloud metadata services. A node reaches them by its default route, so its routing table does not
/// show them. The eBPF programs drop peers' packets to the same addresses: see
/// `wgnode_abi::Address::is_link_local_or_metadata`.
const METADATA: [&str; 4] = ["169.254.0.0/16", "168.63.129.16", "fd00:ec2::/32", "fd20:ce::254"];
/// Alibaba Cloud's metadata service. Only peers' prefixes are checked against it, because pools in
/// 100.64.0.0/10 are too common to refuse.
const ALIBABA: &str = "100.100.100.200";

/// A prefix that the node or the cluster already uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReservedPrefix {
    pub prefix: IpNetwork,
    pub kind: ReservedKind,
    /// Completes the sentence "it overlaps PREFIX, ...".
    pub description: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReservedKind {
    /// An address of the node or of a router, the API server, or a pod or Service range.
    Vital,
    /// A pool or a route of another `Wireguard` on the node.
    Network,
    /// A subnet that the node is on.
    OnLink,
    /// A route through a router. One that merely covers a pool is no conflict.
    Route,
}

#[deprecated = "renamed to `ReservedPrefix`"]
pub type Landmark = ReservedPrefix;
#[deprecated = "renamed to `ReservedKind`"]
pub use ReservedKind as LandmarkKind;

/// Why the node cannot route the pool `prefix` into a tunnel, if there is a reason.
pub fn conflict(prefix: IpNetwork, reserved: &[ReservedPrefix]) -> Option<String> {
    first_clash(prefix, reserved, false)
}

/// Like [`conflict`], for a peer's route or address. It also refuses any part of a subnet that the
/// node is on, because those addresses belong to the node's neighbours.
pub fn peer_conflict(prefix: IpNetwork, reserved: &[ReservedPrefix]) -> Option<String> {
    metadata_clash(prefix, &[ALIBABA]).or_else(|| first_clash(prefix, reserved, true))
}

fn metadata_clash(prefix: IpNetwork, services: &[&str]) -> Option<String> {
    let mut services = services.iter().filter_map(|service| service.parse().ok());
    let service: IpNetwork = services.find(|service| overlaps(prefix, *service))?;
    Some(format!("{prefix} overlaps {service}, where a cloud's nodes get their credentials"))
}

fn first_clash(
    prefix: IpNetwork,
    reserved: &[ReservedPrefix],
    refuses_subnet_parts: bool,
) -> Option<String> {
    let clashes = |other: &&ReservedPrefix| match other.kind {
        ReservedKind::Vital | ReservedKind::Network => overlaps(prefix, other.prefix),
        ReservedKind::OnLink if refuses_subnet_parts && other.prefix.prefix() > 0 => {
            overlaps(prefix, other.prefix)
        }
        ReservedKind::OnLink | ReservedKind::Route => covers(prefix, other.prefix),
    };
    metadata_clash(prefix, &METADATA).or_else(|| {
        let ReservedPrefix { prefix: other, description, .. } = reserved.iter().find(clashes)?;
        Some(format!("{prefix} overlaps {other}, {description}"))
    })
}

#[cfg(test)]
mod tests {
    use super::ReservedKind::*;
    use super::*;

    #[test]
    fn a_covering_route_is_no_conflict_but_a_captured_one_is() {
        for (prefix, other, kind, clash) in [
            ("10.8.0.0/24", "0.0.0.0/0", Route, false),
            ("10.8.0.0/24", "10.0.0.0/8", Route, false),
            ("10.8.0.0/24", "10.0.0.0/8", OnLink, false),
            ("10.8.0.0/24", "10.8.0.0/24", Route, true),
            ("10.8.0.0/24", "10.8.0.128/25", OnLink, true),
            ("10.8.0.0/24", "10.0.0.0/12", Vital, true),
            ("10.8.0.0/24", "10.8.0.9/32", Vital, true),
            ("10.8.0.0/24", "fd00::/8", Vital, false),
            ("192.0.2.128/25", "192.0.2.0/24", OnLink, true),
            ("192.0.2.7/32", "192.0.2.0/24", Route, false),
            ("169.252.0.0/14", "0.0.0.0/0", Route, true),
            ("168.63.129.16/32", "0.0.0.0/0", Route, true),
            ("100.100.100.0/24", "0.0.0.0/0", Route, true),
            ("fd00:ec2::/32", "::/0", Route, true),
            ("fd00:ec2::23/128", "::/0", Route, true),
            ("fd20::/16", "::/0", Route, true),
        ] {
            let reserved =
                [ReservedPrefix { prefix: other.parse().unwrap(), kind, description: "x".into() }];
            let check = if prefix.starts_with("10.8") { conflict } else { peer_conflict };
            let found = check(prefix.parse().unwrap(), &reserved);
            assert_eq!(found.is_some(), clash, "{prefix} and {other}, {kind:?}");
        }
    }
}
