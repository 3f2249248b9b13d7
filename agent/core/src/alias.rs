//! Every `Wireguard` defaults to the same pool, and two of them must be able to share a node. The
//! later one gets an alias: a range of the same size, under which the rest of the node knows it.

use std::net::{IpAddr, Ipv4Addr};

use ipnetwork::IpNetwork;

use crate::guard::{ReservedPrefix, conflict};
use crate::pool::Pool;

/// Where aliases come from unless the install settings say otherwise. Reserved for future use by
/// RFC 1112, and so in no one's way. An alias never leaves the node.
pub const DEFAULT_BLOCK: &str = "250.0.0.0/7";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alias {
    /// As peers know it.
    pub pool: Pool,
    /// As the node knows it.
    pub range: Pool,
}

impl Alias {
    /// The first free range of the block.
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

    /// `address` as peers know it.
    pub fn in_tunnel(self, address: IpAddr) -> IpAddr {
        Self { pool: self.range, range: self.pool }.on_node(address)
    }

    /// `address` as the node knows it.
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
