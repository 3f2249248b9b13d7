//! Client configs, byte for byte as wireguard-operator writes them.

use std::net::IpAddr;

use crate::keys::{PublicKey, SecretKey};
use crate::pool::Family;
use crate::settings::{DEFAULT_PORT, NetworkSettings, PeerSettings};

pub struct ClientConfig<'a> {
    pub network: &'a NetworkSettings,
    pub server_key: PublicKey,
    pub peer: &'a PeerSettings,
    pub private_key: &'a SecretKey,
    pub preshared_key: Option<&'a SecretKey>,
    pub addresses: &'a [IpAddr],
}

impl ClientConfig<'_> {
    /// The text for wg-quick, or `None` while the network has no endpoint.
    pub fn render(&self) -> Option<String> {
        let Self { network, peer, .. } = self;
        let port = network.endpoint_port.unwrap_or(DEFAULT_PORT);
        let endpoint = network.endpoint_host.as_ref()?.with_port(port);
        let dns = [
            peer.dns.as_ref().or(network.dns.as_ref()),
            peer.search_domains.as_ref().or(network.search_domains.as_ref()),
        ];
        let everything = network.pools.iter().map(|pool| match pool.family() {
            Family::V4 => "0.0.0.0/0",
            Family::V6 => "::/0",
        });
        let allowed_ips = match peer.allowed_ips.as_ref().or(network.allowed_ips.as_ref()) {
            Some(list) => list.text.clone(),
            None => join(everything),
        };
        let keepalive = peer.keepalive.or(network.keepalive).filter(|seconds| *seconds > 0);

        let interface = [
            ("PrivateKey", Some(self.private_key.expose_base64())),
            ("Address", Some(join(self.addresses))),
            ("DNS", Some(join(dns.into_iter().flatten().map(|list| &list.text)))),
            ("MTU", network.mtu.map(|mtu| mtu.to_string())),
        ];
        let server = [
            ("PublicKey", Some(self.server_key.to_string())),
            ("PresharedKey", self.preshared_key.map(SecretKey::expose_base64)),
            ("AllowedIPs", Some(allowed_ips)),
            ("Endpoint", Some(endpoint)),
            ("PersistentKeepalive", keepalive.map(|seconds| seconds.to_string())),
        ];
        Some(format!("[Interface]\n{}\n[Peer]\n{}", lines(interface), lines(server)))
    }
}

fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn lines(settings: impl IntoIterator<Item = (&'static str, Option<String>)>) -> String {
    let line = |(name, value): (&str, Option<String>)| Some(format!("{name} = {}\n", value?));
    settings.into_iter().filter_map(line).collect()
}
