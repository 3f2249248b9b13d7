//! Address pools.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn bits(self) -> u8 {
        match self {
            Self::V4 => 32,
            Self::V6 => 128,
        }
    }

    /// The default route.
    pub fn everything(self) -> &'static str {
        match self {
            Self::V4 => "0.0.0.0/0",
            Self::V6 => "::/0",
        }
    }

    /// The field of a peer that holds its address of this family.
    pub fn address_field(self) -> &'static str {
        match self {
            Self::V4 => "spec.address",
            Self::V6 => "spec.addressV6",
        }
    }

    /// The field of a peer that holds its routes of this family.
    pub fn routes_field(self) -> &'static str {
        match self {
            Self::V4 => "spec.routes",
            Self::V6 => "spec.routesV6",
        }
    }

    /// The field of a network that holds its pool of this family.
    pub fn pool_field(self) -> &'static str {
        match self {
            Self::V4 => "spec.peerCIDR",
            Self::V6 => "spec.peerCIDRv6",
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

/// A prefix with room for the gateway, which takes the first host, and for at least one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "IpNetwork")]
pub struct Pool(IpNetwork);

impl TryFrom<IpNetwork> for Pool {
    type Error = String;

    fn try_from(prefix: IpNetwork) -> Result<Self, String> {
        Self::new(prefix)
    }
}

impl Pool {
    pub fn new(prefix: IpNetwork) -> Result<Self, String> {
        let prefix = canonical(prefix);
        let longest = Family::of(prefix.ip()).bits() - 2;
        if !(8..=longest).contains(&prefix.prefix()) {
            return Err(format!("{prefix} must have a prefix length from /8 to /{longest}"));
        }
        let pool = Self(prefix);
        if !is_unicast(pool.gateway()) || !is_unicast(pool.nth(pool.last_host())) {
            return Err(format!("{prefix} is not a range of ordinary unicast addresses"));
        }
        Ok(pool)
    }

    pub fn prefix(self) -> IpNetwork {
        self.0
    }

    pub fn family(self) -> Family {
        Family::of(self.0.ip())
    }

    /// The gateway's address, unless its network names another.
    pub fn gateway(self) -> IpAddr {
        self.nth(1)
    }

    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(address)
    }

    /// The addresses that no peer may hold: the network address, the gateway's, and for IPv4 the
    /// broadcast address.
    pub fn reserved(self) -> impl Iterator<Item = IpAddr> {
        self.reserved_with(self.gateway())
    }

    /// Like [`Self::reserved`], where the gateway has another address.
    pub fn reserved_with(self, gateway: IpAddr) -> impl Iterator<Item = IpAddr> {
        let broadcast = self.0.is_ipv4().then(|| self.0.broadcast());
        [self.nth(0), gateway].into_iter().chain(broadcast)
    }

    pub fn reserves(self, address: IpAddr) -> bool {
        self.reserved().any(|reserved| reserved == address)
    }

    /// The addresses that peers may hold, lowest first.
    pub fn hosts(self) -> impl Iterator<Item = IpAddr> {
        self.hosts_beside(self.gateway())
    }

    /// Like [`Self::hosts`], where the gateway has another address.
    pub fn hosts_beside(self, gateway: IpAddr) -> impl Iterator<Item = IpAddr> {
        (1..=self.last_host())
            .map(move |offset| self.nth(offset))
            .filter(move |one| *one != gateway)
    }

    fn last_host(self) -> u128 {
        let last = (1u128 << (self.family().bits() - self.0.prefix())) - 1;
        if self.family() == Family::V4 { last - 1 } else { last }
    }

    fn nth(self, offset: u128) -> IpAddr {
        match self.0.ip() {
            IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits() + offset as u32).into(),
            IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits() + offset).into(),
        }
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The prefix with its host bits cleared, as the kernel stores it.
pub fn canonical(prefix: IpNetwork) -> IpNetwork {
    IpNetwork::new(prefix.network(), prefix.prefix()).unwrap_or(prefix)
}

/// Whether the prefix is a /32 or a /128.
pub fn is_single_address(prefix: IpNetwork) -> bool {
    prefix == IpNetwork::from(prefix.ip())
}

/// Whether every address of `inner` is in `outer`.
pub fn covers(outer: IpNetwork, inner: IpNetwork) -> bool {
    outer.prefix() <= inner.prefix() && outer.contains(inner.ip())
}

pub fn overlaps(one: IpNetwork, other: IpNetwork) -> bool {
    covers(one, other) || covers(other, one)
}

/// Whether a host behind a router can have this address.
pub(crate) fn is_unicast(address: IpAddr) -> bool {
    let special = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast() || v4.octets()[0] == 0,
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.segments()[0] == 0,
    };
    !(special || address.is_loopback() || address.is_multicast())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(text: &str) -> Result<Pool, String> {
        Pool::new(text.parse().unwrap())
    }

    #[test]
    fn peers_get_the_hosts_after_the_gateway_and_never_the_broadcast_address() {
        let pool = pool("10.8.0.5/29").unwrap();
        let hosts: Vec<_> = pool.hosts().map(|host| host.to_string()).collect();
        assert_eq!(pool.gateway().to_string(), "10.8.0.1");
        assert_eq!(hosts, ["10.8.0.2", "10.8.0.3", "10.8.0.4", "10.8.0.5", "10.8.0.6"]);
        for (address, reserved) in [(0, true), (1, true), (2, false), (7, true), (8, false)] {
            assert_eq!(pool.reserves([10, 8, 0, address].into()), reserved, "{address}");
        }
    }

    #[test]
    fn a_pool_that_no_peer_could_use_is_refused() {
        for text in ["10.8.0.0/31", "0.0.0.0/0", "127.0.0.0/24", "224.0.0.0/8", "fe80::/64", "::/0"]
        {
            assert!(pool(text).is_err(), "{text}");
        }
        assert_eq!(pool("fd00::/8").unwrap().hosts().next().unwrap().to_string(), "fd00::2");
    }
}
