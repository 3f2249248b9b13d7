//! A gateway between clients and a server. The server has no route to any pool, so only translated
//! packets are answered.
//!
//! ```text
//! clients ── switch ── wan: gateway :lan ── server
//!       198.51.100.0/24             192.0.2.0/24, 2001:db8::/64
//! ```

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result};

use crate::client::Client;
use crate::manifest;
use crate::netns::{self, Netns};
use crate::standalone::Standalone;
use crate::traffic::Servers;

/// Where clients connect.
pub const ENDPOINT: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
/// The gateway's addresses on the server's side, and the server's.
pub const GATEWAY: [IpAddr; 2] = [v4(1), v6(1)];
pub const SERVER: [IpAddr; 2] = [v4(2), v6(2)];

const fn v4(host: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, host))
}

const fn v6(host: u16) -> IpAddr {
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host))
}

/// The network `vpn` at this site, with both families and `fields`.
pub fn network(fields: &str) -> String {
    manifest::network(
        "vpn",
        &format!("externalAddress: {ENDPOINT}, peerCIDRv6: 'fd00:8::/64', {fields}"),
    )
}

pub struct Site {
    pub wgnode: Standalone,
    pub gateway: Netns,
    pub server: Netns,
    switch: Netns,
    hosts: AtomicU8,
    _servers: Servers,
}

impl Site {
    /// Builds the site, and does not start wgnode.
    pub fn new(manifest: &str) -> Result<Self> {
        let (gateway, server, switch) =
            (Netns::new("gateway")?, Netns::new("server")?, Netns::new("switch")?);
        // Until duplicate address detection has passed its link-local address, a router can resolve
        // no IPv6 neighbour.
        gateway.sysctl("net.ipv6.conf.default.accept_dad", "0")?;
        switch.run("ip link add switch up type bridge")?;
        netns::link((&gateway, "wan", &format!("{ENDPOINT}/24")), (&switch, "port1", ""))?;
        switch.run("ip link set port1 master switch")?;
        netns::link(
            (&gateway, "lan", &format!("{}/24", GATEWAY[0])),
            (&server, "eth0", &format!("{}/24", SERVER[0])),
        )?;
        gateway.add_address("lan", &format!("{}/64", GATEWAY[1]))?;
        server.add_address("eth0", &format!("{}/64", SERVER[1]))?;
        // With checksum offload, packets cross a veth with their checksums neither filled in nor
        // verified. Turn it off, so that a wrong checksum fails a test.
        gateway.run("ethtool -K lan tx off")?;
        server.run("ethtool -K eth0 rx off")?;
        let (wgnode, _servers) = (Standalone::new(&gateway, manifest)?, Servers::start(&server)?);
        Ok(Self { wgnode, gateway, server, switch, hosts: AtomicU8::new(2), _servers })
    }

    pub fn start(manifest: &str) -> Result<Self> {
        let mut site = Self::new(manifest)?;
        site.wgnode.start()?;
        Ok(site)
    }

    /// A new host on the clients' side.
    pub fn host(&self, label: &str) -> Result<Netns> {
        let host = Netns::new(label)?;
        self.plug(&host, "eth0")?;
        Ok(host)
    }

    /// Gives `host` a link to the clients' side.
    pub fn plug(&self, host: &Netns, link: &str) -> Result<()> {
        let number = self.hosts.fetch_add(1, Ordering::Relaxed);
        let port = format!("port{number}");
        netns::link((host, link, &format!("198.51.100.{number}/24")), (&self.switch, &port, ""))?;
        self.switch.run(&format!("ip link set {port} master switch")).map(drop)
    }

    /// A new host with a tunnel up, from the config that `wgnode config` prints.
    pub fn connect(&self, peer: &str) -> Result<Client> {
        Client::connect(&self.host(peer)?, &self.wgnode.config(peer)?)
    }

    /// Runs an iptables command on the gateway, for both families.
    pub fn firewall(&self, rule: &str) -> Result<()> {
        ["iptables", "ip6tables"]
            .iter()
            .try_for_each(|tool| self.gateway.run(&format!("{tool} {rule}")).map(drop))
    }

    /// Counts forwarded packets, and drops those that conntrack finds INVALID, as kube-proxy does.
    pub fn watch_forwarding(&self) -> Result<()> {
        self.firewall("-A FORWARD")?;
        self.firewall("-A FORWARD -m conntrack --ctstate INVALID -j DROP")
    }

    /// How many packets netfilter has forwarded since [`Self::watch_forwarding`].
    pub fn seen_by_netfilter(&self) -> Result<u64> {
        let count = |tool: &&str| {
            let rule = self.gateway.run(&format!("{tool} -L FORWARD 1 -n -v -x"))?;
            Ok(rule.split_whitespace().next().context("no counting rule")?.parse::<u64>()?)
        };
        ["iptables", "ip6tables"].iter().map(count).sum()
    }
}
