//! Keeps a pool or a peer's address from capturing traffic that the node needs.

use ipnetwork::IpNetwork;

use crate::pool::{covers, overlaps};

/// A node reaches these by its default route, so none of its own routes shows them. The programs
/// close the same addresses to peers' packets, in `wgnode_abi::Address::is_link_local_or_metadata`.
const METADATA: [&str; 4] = ["169.254.0.0/16", "168.63.129.16", "fd00:ec2::/32", "fd20:ce::254"];
/// Pools in 100.64.0.0/10 are too common to refuse for this one.
const ALIBABA: &str = "100.100.100.200";

/// Addresses that mean something on the node already.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReservedPrefix {
    pub prefix: IpNetwork,
    pub kind: ReservedKind,
    /// Completes the sentence "it overlaps PREFIX, ...".
    pub description: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReservedKind {
    /// An address of the node or of a router, the API server, or a pod or Service range.
    Vital,
    /// What another network has on the node.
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

/// The same for a peer's own prefix. A part of the node's subnet can only be a neighbour's.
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
    guards_subnets: bool,
) -> Option<String> {
    let clashes = |landmark: &&ReservedPrefix| match landmark.kind {
        ReservedKind::Vital | ReservedKind::Network => overlaps(prefix, landmark.prefix),
        ReservedKind::OnLink if guards_subnets && landmark.prefix.prefix() > 0 => {
            overlaps(prefix, landmark.prefix)
        }
        ReservedKind::OnLink | ReservedKind::Route => covers(prefix, landmark.prefix),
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
        for (prefix, landmark, kind, clash) in [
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
            let reserved = [ReservedPrefix {
                prefix: landmark.parse().unwrap(),
                kind,
                description: "x".into(),
            }];
            let check = if prefix.starts_with("10.8") { conflict } else { peer_conflict };
            let found = check(prefix.parse().unwrap(), &reserved);
            assert_eq!(found.is_some(), clash, "{prefix} and {landmark}, {kind:?}");
        }
    }
}
