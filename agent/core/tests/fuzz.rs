//! Feeds manifests with random edits through all of wgnode's own parsers.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use wgnode_api::manifest::Manifest;
use wgnode_core::config::ClientConfig;
use wgnode_core::keys::PublicKey;
use wgnode_core::settings::{NetworkSettings, PeerSettings};

const SEED: &str = r#"apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: Wireguard
metadata: {name: vpn}
spec:
  externalAddress: "vpn.example.org"
  peerCIDR: "10.8.0.0/24"
  peerCIDRv6: "fd00::/64"
  mtu: "1300"
  dns: "10.0.0.1, 10.0.0.2"
  masquerade: {exclude: ["10.1.0.0/16"]}
  tunnel: {enabled: true, port: 443}
---
apiVersion: vpn.wireguard-operator.io/v1alpha1
kind: WireguardPeer
metadata: {name: laptop}
spec:
  wireguardRef: vpn
  allowedIPs: "10.0.0.0/8, fd00::/8"
  dnsSearchDomain: "example.org"
  routes: ["172.16.0.0/24"]
  expiresAt: "2040-01-01T00:00:00Z"
  uploadSpeed: {config: 10, unit: mbps}
  egressNetworkPolicies: [{action: Accept, to: {service: {name: "db"}, port: 1, endPort: 9}}]
"#;

const PIECES: &[&str] = &[
    "\\n",
    "\\r",
    "\\0",
    "\n",
    " ",
    ";",
    "$(x)",
    "`",
    "&",
    "*a",
    "[",
    "{",
    ":",
    "/",
    "-",
    "0",
    "99999999999999999999",
    "é",
    "\u{feff}",
    "%",
    ",",
    "",
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

    #[test]
    fn nothing_panics_an_error_is_one_line_and_no_text_escapes_into_a_config(
        edits in prop::collection::vec((any::<Index>(), 0..3usize, select(PIECES)), 1..3),
    ) {
        let mut bytes = SEED.as_bytes().to_vec();
        for (place, removed, piece) in edits {
            let start = place.index(bytes.len() - removed);
            bytes.splice(start..start + removed, piece.bytes());
        }
        let read = || {
            let manifest = Manifest::parse(&bytes).map_err(|error| error.to_string())?;
            let (network, peer) = manifest.wireguards.first().zip(manifest.peers.first()).ok_or("")?;
            let settings = || {
                network.fault.iter().chain(&peer.fault).try_for_each(|fault| Err(fault.clone()))?;
                Ok((NetworkSettings::parse(&network.spec)?, PeerSettings::parse(&peer.spec)?))
            };
            settings().map_err(|problem: wgnode_api::Problem| problem.to_string())
        };
        match read() {
            Err(message) => prop_assert!(!message.contains(char::is_control), "{:?}", message),
            Ok((network, peer)) => {
                let (server_key, addresses) = (PublicKey([1; 32]), &[]);
                let config = ClientConfig { network: &network, server_key, peer: &peer, private_key: None, preshared_key: None, addresses };
                let text = config.render().unwrap_or_default();
                let rest = text.replace(" &\nPostDown = killall wstunnel || true", "").replace("<your private key>", "");
                prop_assert!(rest.chars().all(|c| c.is_ascii_alphanumeric() || "\n =[]+/.,:_-".contains(c)), "{}", text);
                prop_assert!(text.lines().count() <= 12, "{}", text);
            }
        }
    }
}
