//! The router of a site, with stock WireGuard, and a host behind it that has the lab's servers.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;

use crate::client::Client;
use crate::netns::{self, Netns};
use crate::traffic::Servers;

/// The prefix behind the router, and the host in it.
pub const PREFIX: &str = "192.168.10.0/24";
pub const HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 168, 10, 2));

pub struct Router {
    pub client: Client,
    pub behind: Netns,
    _servers: Servers,
}

impl Router {
    /// `config` is that of `wgnode config --site`. Its endpoint is left out, so a tunnel comes about only
    /// if the gateway dials.
    pub fn listening(host: &Netns, config: &str) -> Result<Self> {
        let behind = Netns::new("site")?;
        netns::link((host, "lan", "192.168.10.1/24"), (&behind, "eth0", &format!("{HOST}/24")))?;
        behind.run("ip route add default via 192.168.10.1")?;
        let lines: Vec<_> = config.lines().filter(|line| !line.starts_with("Endpoint")).collect();
        let client = Client::connect(host, &lines.join("\n"))?;
        Ok(Self { client, _servers: Servers::start(&behind)?, behind })
    }
}
