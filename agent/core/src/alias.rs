//! Every `Wireguard` defaults to the same pool, and two of them must be able to share a node. The
//! later one gets an alias: a free range of the same size. The eBPF programs translate between the
//! two at the WireGuard device, so the node's routes and conntrack see only the alias.

use std::net::{IpAddr, Ipv4Addr};

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use crate::guard::{ReservedPrefix, conflict};
use crate::pool::Pool;

/// Where aliases come from unless the install settings say otherwise. RFC 1112 reserves this
/// block, so real hosts do not use it. An alias address never leaves the node.
pub const DEFAULT_BLOCK: &str = "250.0.0.0/7";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alias {
    /// The addresses that peers use inside the tunnel.
    pub pool: Pool,
    /// The addresses that the node routes in their place.
    pub range: Pool,
}

impl Alias {
    /// The first range of `block` that has the size of `pool` and conflicts with nothing. IPv4 only.
    pub fn choose(pool: Pool, block: IpNetwork, reserved: &[ReservedPrefix]) -> Option<Self> {
        let (IpAddr::V4(first), IpNetwork::V4(prefix)) = (block.ip(), pool.prefix()) else {
            return None;
        };
        let starts = (0..1u32 << prefix.prefix().checked_sub(block.prefix())?)
            .map(|n| first.to_bits() + n * prefix.size());
        let mut ranges = starts.filter_map(|start| {
            Pool::new(IpNetwork::new(Ipv4Addr::from_bits(start).into(), prefix.prefix()).ok()?).ok()
        });
        ranges
            .find(|range| conflict(range.prefix(), reserved).is_none())
            .map(|range| Self { pool, range })
    }

    /// Translates an alias address to the pool. Any other address is returned as it is.
    pub fn in_tunnel(self, address: IpAddr) -> IpAddr {
        Self { pool: self.range, range: self.pool }.on_node(address)
    }

    /// Translates a pool address to the alias. Any other address is returned as it is.
    pub fn on_node(self, address: IpAddr) -> IpAddr {
        match (address, self.pool.prefix().ip(), self.range.prefix().ip()) {
            (IpAddr::V4(host), IpAddr::V4(pool), IpAddr::V4(range))
                if self.pool.contains(address) =>
            {
                Ipv4Addr::from_bits(host.to_bits() - pool.to_bits() + range.to_bits()).into()
            }
            _ => address,
        }
    }
}
