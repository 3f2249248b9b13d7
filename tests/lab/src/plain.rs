//! A gateway without wgnode: stock WireGuard on a site's node, for netfilter to be compared with.

use std::path::Path;

use anyhow::Result;

use crate::client::{Client, key_pair};
use crate::netns::Netns;
use crate::site::{ENDPOINT, Site};

/// A stock WireGuard server and client, with the pools of [`crate::site::network`] and no NAT.
pub struct PlainTunnel {
    pub server: Client,
    pub client: Client,
}

impl PlainTunnel {
    /// Runs the server on `host`: the site's gateway, or a namespace to which the gateway forwards
    /// UDP port 51820.
    pub fn connect(site: &Site, host: &Netns) -> Result<Self> {
        Self::connect_with(site, host, None)
    }

    /// Like [`Self::connect`], with both ends as in [`Client::connect_with`].
    pub fn connect_with(site: &Site, host: &Netns, wireguard_go: Option<&Path>) -> Result<Self> {
        let ((server_key, server_public), (client_key, client_public)) = (key_pair()?, key_pair()?);
        for host in [&site.gateway, host] {
            host.sysctl("net.ipv4.ip_forward", "1")?;
            host.sysctl("net.ipv6.conf.all.forwarding", "1")?;
        }
        let server = format!(
            "[Interface]\nPrivateKey = {server_key}\nListenPort = 51820\nAddress = 10.8.0.1, fd00:8::1\n\
             [Peer]\nPublicKey = {client_public}\nAllowedIPs = 10.8.0.2, fd00:8::2\n"
        );
        let client = format!(
            "[Interface]\nPrivateKey = {client_key}\nAddress = 10.8.0.2, fd00:8::2\n\
             [Peer]\nPublicKey = {server_public}\nAllowedIPs = 0.0.0.0/0, ::/0\nEndpoint = {ENDPOINT}:51820\n"
        );
        Ok(Self {
            server: Client::connect_with(host, &server, wireguard_go)?,
            client: Client::connect_with(&site.host("client")?, &client, wireguard_go)?,
        })
    }
}
