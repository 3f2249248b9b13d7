//! Client configs, byte for byte as wireguard-operator writes them.

use std::net::IpAddr;

use wgnode_api::{NetworkRecord, WireguardPeer};

use crate::keys::{PublicKey, SecretKey};
use crate::settings::{DEFAULT_PORT, NetworkSettings, PeerSettings, TunnelSettings};

pub struct ClientConfig<'a> {
    pub network: &'a NetworkSettings,
    pub server_key: PublicKey,
    pub peer: &'a PeerSettings,
    /// `None` writes [`PLACEHOLDER`] instead.
    pub private_key: Option<&'a SecretKey>,
    pub preshared_key: Option<&'a SecretKey>,
    pub addresses: &'a [IpAddr],
}

/// Stands in for a private key that only the client has. `wg` refuses the config until the user
/// replaces it.
pub const PLACEHOLDER: &str = "<your private key>";

impl ClientConfig<'_> {
    /// The text for wg-quick, or `None` while the network has no endpoint.
    pub fn render(&self) -> Option<String> {
        self.text(self.network.tunnel.filter(|tunnel| !tunnel.dual_mode))
    }

    /// The config that goes through the WebSocket tunnel. `None` unless the network is in dual mode.
    pub fn render_for_tunnel(&self) -> Option<String> {
        self.text(Some(self.network.tunnel.filter(|tunnel| tunnel.dual_mode)?))
    }

    /// wg-quick runs `PreUp` in a root shell. The endpoint is safe there, because
    /// [`crate::Host`] admits no shell metacharacters.
    fn text(&self, tunnel: Option<TunnelSettings>) -> Option<String> {
        let Self { network, peer, .. } = self;
        let (host, local) = (network.endpoint_host.as_ref()?, format!("127.0.0.1:{DEFAULT_PORT}"));
        let start_tunnel = tunnel.map(|tunnel| {
            format!(
                "wstunnel client -L udp://{local}:{local} wss://{} &",
                host.with_port(tunnel.port)
            )
        });
        let endpoint = match tunnel {
            Some(_) => local,
            None => host.with_port(network.endpoint_port.unwrap_or(DEFAULT_PORT)),
        };
        let servers = peer.dns.clone().or_else(|| network.client_dns());
        let search_domains = peer.search_domains.as_ref().or(network.search_domains.as_ref());
        let dns = [
            servers.as_ref().map(|list| &list.text),
            network.peer_domain.as_ref().filter(|_| peer.dns.is_none()),
            search_domains.map(|list| &list.text),
        ];
        let allowed_ips = peer.allowed_ips.as_ref().or(network.allowed_ips.as_ref());
        let allowed_ips = match allowed_ips.filter(|list| !list.is_auto()) {
            Some(list) => list.text.clone(),
            None => join(network.pools.iter().map(|pool| pool.family().everything())),
        };
        let keepalive = peer.keepalive.or(network.keepalive).filter(|seconds| *seconds > 0);

        let interface = [
            (
                "PrivateKey",
                Some(self.private_key.map_or(PLACEHOLDER.to_owned(), SecretKey::expose_base64)),
            ),
            ("Address", Some(join(self.addresses))),
            ("DNS", Some(join(dns.into_iter().flatten()))),
            ("MTU", network.mtu.map(|mtu| mtu.to_string())),
            ("PreUp", start_tunnel),
            ("PostDown", tunnel.map(|_| "killall wstunnel || true".to_owned())),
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

/// The results of [`ClientConfig::render`] and [`ClientConfig::render_for_tunnel`] for an accepted
/// peer whose private key only the client has.
pub fn without_private_key(
    network: &NetworkRecord,
    peer: &WireguardPeer,
    preshared_key: Option<&SecretKey>,
) -> Option<(String, Option<String>)> {
    let addresses = peer.status.accepted.iter().flat_map(|record| &record.addresses);
    let mut settings = PeerSettings::parse(&peer.spec).ok()?;
    peer.status.accepted.iter().for_each(|record| settings.resolve_auto(&record.allowed_ips));
    let config = ClientConfig {
        network: &NetworkSettings::from_record(network).ok()?,
        server_key: network.public_key.parse().ok()?,
        peer: &settings,
        private_key: None,
        preshared_key,
        addresses: &addresses.filter_map(|text| text.parse().ok()).collect::<Vec<_>>(),
    };
    Some((config.render()?, config.render_for_tunnel()))
}

fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn lines(settings: impl IntoIterator<Item = (&'static str, Option<String>)>) -> String {
    let line = |(name, value): (&str, Option<String>)| Some(format!("{name} = {}\n", value?));
    settings.into_iter().filter_map(line).collect()
}
