//! Where the gateway sends nothing of its own for a tenant: to a peer's endpoint, or to a DNS server.
//! The programs see only peers' packets, so these checks stand in for theirs.

use std::net::{IpAddr, SocketAddr};

use ipnetwork::IpNetwork;
use wgnode_api::ObjectId;
use wgnode_core::cluster_routes::LocalTunnel;
use wgnode_core::endpoint::always_closed;

#[derive(Default)]
pub struct ClosedDestinations {
    /// What the install settings close.
    pub ranges: Vec<IpNetwork>,
    /// The nodes' addresses, and the port that is closed on them.
    pub failover: (Vec<IpAddr>, u16),
    pub transit_port: Option<u16>,
    pub tunnels: Vec<LocalTunnel>,
    /// Whether tenants, and not the machine's administrator, write the resources.
    pub has_tenants: bool,
}

impl ClosedDestinations {
    /// Why a peer is not dialled there.
    pub fn for_endpoint(&self, to: SocketAddr) -> Option<String> {
        let (address, port) = (to.ip().to_canonical(), to.port());
        let is_between_nodes = self.transit_port == Some(port)
            || self.failover.1 == port && self.failover.0.contains(&address);
        (always_closed(address, false).or_else(|| self.by_settings(address, None)))
            .or_else(|| is_between_nodes.then(|| format!("the port of {to} is for nodes only")))
    }

    /// Why the queries of the `network`'s peers are not passed on to `server`. It may be one of its
    /// peers, and without a cluster the machine's own stub resolver.
    pub fn for_dns(&self, network: &ObjectId, server: IpAddr) -> Option<String> {
        let server = server.to_canonical();
        let always =
            always_closed(server, true).filter(|_| self.has_tenants || !server.is_loopback());
        always.or_else(|| self.by_settings(server, Some(network)))
    }

    fn by_settings(&self, address: IpAddr, own: Option<&ObjectId>) -> Option<String> {
        if self.ranges.iter().any(|range| range.contains(address)) {
            return Some(format!("the install settings close {address}"));
        }
        let mut others = self.tunnels.iter().filter(|tunnel| Some(&tunnel.network) != own);
        let tunnel =
            others.find(|one| one.prefixes.iter().any(|prefix| prefix.contains(address)))?;
        Some(format!("{address} is inside the tunnel of Wireguard {}", tunnel.network))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gateway_sends_nowhere_that_a_peer_could_not() {
        let (vpn, other) = (ObjectId::new("default", "vpn"), ObjectId::new("default", "other"));
        let prefixes = vec!["10.8.0.0/24".parse().unwrap()];
        let mut closed = ClosedDestinations {
            ranges: vec!["10.0.5.0/24".parse().unwrap()],
            failover: (vec![[172, 30, 0, 1].into()], 9587),
            transit_port: Some(9588),
            tunnels: vec![LocalTunnel { network: vpn.clone(), device: 7, prefixes }],
            has_tenants: true,
        };
        for (to, cause) in [
            ("127.0.0.1:500", Some("loopback")),
            ("169.254.169.254:53", Some("metadata")),
            ("[::ffff:10.0.5.1]:500", Some("install settings")),
            ("10.8.0.2:500", Some("inside the tunnel")),
            ("172.30.0.1:9587", Some("nodes only")),
            ("10.244.0.1:9588", Some("nodes only")),
            ("172.30.0.1:500", None),
            ("192.0.2.1:9587", None),
        ] {
            let found = closed.for_endpoint(to.parse().unwrap());
            assert_eq!(found.is_some(), cause.is_some(), "{to}");
            assert!(found.unwrap_or_default().contains(cause.unwrap_or_default()), "{to}");
        }
        let is_open = |closed: &ClosedDestinations, network, server: &str| {
            closed.for_dns(network, server.parse().unwrap()).is_none()
        };
        assert!(is_open(&closed, &vpn, "10.8.0.2") && !is_open(&closed, &other, "10.8.0.2"));
        assert!(is_open(&closed, &vpn, "169.254.20.10") && !is_open(&closed, &vpn, "10.0.5.1"));
        assert!(!is_open(&closed, &vpn, "127.0.0.53"));
        closed.has_tenants = false;
        assert!(is_open(&closed, &vpn, "127.0.0.53"));
    }
}
