//! Turns a client config into one for the Linux router of a site.

use ipnetwork::IpNetwork;
use wgnode_api::{NetworkRecord, PeerRecord};

use crate::fields::{self, Host};
use crate::policy::{aggregate, subtract};
use crate::pool::Family;

/// WireGuard's own advice for a peer behind a NAT.
const KEEPALIVE: u16 = 25;

#[derive(Clone, Debug, Default)]
pub struct Site {
    /// The prefixes behind the router.
    pub routes: Vec<IpNetwork>,
    /// What the router sends through the tunnel in place of a default route.
    pub remote: Vec<IpNetwork>,
    /// The port at which the gateway dials it.
    pub listen_port: Option<u16>,
}

impl Site {
    /// The site behind `own`, which reaches the network's pools and whatever is behind its other `peers`.
    pub fn of<'a>(
        network: &NetworkRecord,
        own: &PeerRecord,
        peers: impl Iterator<Item = &'a PeerRecord>,
    ) -> Self {
        let parse = |text: &String| fields::prefix(text).ok();
        let others = peers.filter(|peer| peer.wireguard_ref == own.wireguard_ref && *peer != own);
        let of_others = others.filter(|peer| !peer.suspended && !network.peer_isolation);
        let of_others = of_others.flat_map(|peer| peer.addresses.iter().chain(&peer.routes));
        Self {
            routes: own.routes.iter().filter_map(parse).collect(),
            remote: network
                .pools
                .iter()
                .filter_map(parse)
                .chain(of_others.filter_map(parse))
                .collect(),
            listen_port: own.listen_port.and_then(|port| port.try_into().ok()),
        }
    }

    /// `config` is what [`crate::config::ClientConfig`] has rendered. The result has no `DNS`, which
    /// would replace the router's own servers and needs resolvconf.
    pub fn config(&self, config: &str) -> String {
        let value = |name: &str| {
            config.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(" = "))
        };
        let prefixes = |name| fields::prefixes(value(name)?).ok().map(|list| list.items);
        let addresses = prefixes("Address").unwrap_or_default();
        let endpoint = value("Endpoint")
            .and_then(|text| Host::parse(text.rsplit_once(':')?.0).ok()?.address())
            .map(IpNetwork::from);
        let routed = self.routed(&prefixes("AllowedIPs").unwrap_or_default(), endpoint);
        let forwarded = self.routes.iter().chain(&addresses);
        let forwards =
            |family: &Family| forwarded.clone().any(|one| Family::of(one.ip()) == *family);

        let mut lines = Vec::new();
        for line in config.lines() {
            match line.split(" = ").next().unwrap_or_default() {
                "DNS" => {}
                "Address" => {
                    lines.push(line.to_owned());
                    lines.extend(self.listen_port.map(|port| format!("ListenPort = {port}")));
                    let families = Family::ALL.into_iter().filter(forwards);
                    lines.extend(families.filter_map(|family| self.forwarding(family)));
                }
                "AllowedIPs" => {
                    let texts: Vec<String> = routed.iter().map(IpNetwork::to_string).collect();
                    lines.push(format!("AllowedIPs = {}", texts.join(", ")));
                }
                _ => lines.push(line.to_owned()),
            }
        }
        if value("PersistentKeepalive").is_none() {
            lines.push(format!("PersistentKeepalive = {KEEPALIVE}"));
        }
        lines.join("\n") + "\n"
    }

    /// Without the site's own prefixes, and without the endpoint, which must stay out of the tunnel.
    fn routed(&self, allowed: &[IpNetwork], endpoint: Option<IpNetwork>) -> Vec<IpNetwork> {
        let widened = allowed.iter().flat_map(|prefix| match prefix.prefix() {
            0 => self.remote.iter().copied().filter(|one| prefix.contains(one.ip())).collect(),
            _ => vec![*prefix],
        });
        let holes: Vec<IpNetwork> = self.routes.iter().copied().chain(endpoint).collect();
        aggregate(widened).into_iter().flat_map(|prefix| subtract(prefix, &holes)).collect()
    }

    /// IPv6 forwarding makes a host ignore router advertisements, so it needs a route that asks for it.
    fn forwarding(&self, family: Family) -> Option<String> {
        let switch = match family {
            Family::V4 => "ipv4/ip_forward",
            Family::V6 if self.routes.iter().any(IpNetwork::is_ipv6) => "ipv6/conf/all/forwarding",
            Family::V6 => return None,
        };
        Some(format!("PostUp = echo 1 > /proc/sys/net/{switch}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefixes(text: &str) -> Vec<IpNetwork> {
        fields::prefixes(text).unwrap().items
    }

    const CLIENT: &str = "[Interface]\nPrivateKey = k\nAddress = 10.8.0.2, fd00::2\nDNS = 1.1.1.1\n\n\
                          [Peer]\nPublicKey = p\nAllowedIPs = 0.0.0.0/0, ::/0\nEndpoint = 10.1.0.1:51820\n";

    #[test]
    fn a_router_forwards_listens_keeps_alive_and_gets_no_default_route_and_no_dns() {
        let site = Site {
            routes: prefixes("192.168.1.0/24"),
            remote: prefixes("10.8.0.0/24, fd00::/64, 192.168.1.0/24, 192.168.2.0/24"),
            listen_port: Some(4500),
        };
        let expected = "[Interface]\nPrivateKey = k\nAddress = 10.8.0.2, fd00::2\nListenPort = 4500\n\
                        PostUp = echo 1 > /proc/sys/net/ipv4/ip_forward\n\n[Peer]\nPublicKey = p\n\
                        AllowedIPs = 10.8.0.0/24, 192.168.2.0/24, fd00::/64\n\
                        Endpoint = 10.1.0.1:51820\nPersistentKeepalive = 25\n";
        assert_eq!(site.config(CLIENT), expected);
    }

    #[test]
    fn prefixes_that_were_asked_for_stay_but_for_the_endpoint_and_the_site_itself() {
        let site = Site { routes: prefixes("fd01::/64"), ..Site::default() };
        let client = CLIENT.replace("0.0.0.0/0, ::/0", "10.1.0.0/30, fd01::/63");
        let config = site.config(&(client + "PersistentKeepalive = 5\n"));
        assert!(config.contains("AllowedIPs = 10.1.0.0/32, 10.1.0.2/31, fd01:0:0:1::/64\n"));
        assert!(config.contains("ipv6/conf/all/forwarding") && !config.contains("ListenPort"));
        assert_eq!(config.matches("PersistentKeepalive").count(), 1);
    }
}
