//! Client configs, byte for byte.

use serde_json::{Value, json};
use wgnode_core::keys::{PRESHARED_KEY, PRIVATE_KEY, SecretKey};

use crate::Store;

// Alice's private key and Bob's key pair in RFC 7748, section 6.1.
const PEER: &str = "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=";
const SERVER: &str = "XasIfmJKikt54X+Lg4AO5m87sSkmGLb9HC+LJ/+I4Os=";
const SERVER_PUBLIC: &str = "3p7bfXt9wbTTW2HC7OQ1Nz+DQ8hbeGdNrfx+FG+IK08=";

fn store(network: Value, peer: Value) -> Store {
    let mut store = Store::new(network);
    store.add("laptop", 0, peer);
    for (secret, key) in [("vpn", SERVER), ("laptop-peer", PEER)] {
        store.put(secret, PRIVATE_KEY, SecretKey::parse(key.as_bytes()).unwrap());
    }
    store
}

fn expected(interface: &str, peer: &str) -> Option<String> {
    Some(format!(
        "[Interface]\nPrivateKey = {PEER}\n{interface}\n\n[Peer]\nPublicKey = {SERVER_PUBLIC}\n{peer}\n"
    ))
}

#[test]
fn a_config_in_a_cluster_has_its_dns_and_the_mtu_that_was_asked_for() {
    let mut store = store(json!({"address": "198.51.100.7", "mtu": "1300"}), json!({}));
    store.surroundings.cluster_dns = Some([10, 96, 0, 10].into());
    let interface = "Address = 10.8.0.2\nDNS = 10.96.0.10, team.svc.cluster.local\nMTU = 1300";
    let peer = "AllowedIPs = 0.0.0.0/0\nEndpoint = 198.51.100.7:51820";
    assert_eq!(store.config(), expected(interface, peer));
}

#[test]
fn addresses_and_default_routes_follow_the_pools_and_an_ipv6_endpoint_has_brackets() {
    for (ipv6_only, addresses, routes) in
        [(false, "10.8.0.2, fd00::2", "0.0.0.0/0, ::/0"), (true, "fd00::2", "::/0")]
    {
        let network =
            json!({"address": "2001:db8::7", "peerCIDRv6": "fd00::/64", "ipv6Only": ipv6_only});
        let interface = format!("Address = {addresses}\nDNS = 1.1.1.1");
        let peer = format!("AllowedIPs = {routes}\nEndpoint = [2001:db8::7]:51820");
        assert_eq!(store(network, json!({})).config(), expected(&interface, &peer));
    }
}

#[test]
fn lists_keep_their_spelling_and_the_forks_settings_have_their_places() {
    let network = json!({
        "address": "198.51.100.7", "externalAddress": "vpn.example.org", "externalPort": 443,
        "dns": "9.9.9.9,8.8.8.8", "persistentKeepalive": 25,
    });
    let mut store =
        store(network, json!({"allowedIPs": "10.1.0.0/16,10.2.0.0/16", "address": "10.99.0.1"}));
    store.put("laptop-peer", PRESHARED_KEY, SecretKey::parse(SERVER_PUBLIC.as_bytes()).unwrap());
    let peer = format!(
        "PresharedKey = {SERVER_PUBLIC}\nAllowedIPs = 10.1.0.0/16,10.2.0.0/16\n\
         Endpoint = vpn.example.org:443\nPersistentKeepalive = 25"
    );
    assert_eq!(store.config(), expected("Address = 10.99.0.1\nDNS = 9.9.9.9,8.8.8.8", &peer));
}

#[test]
fn a_tunnel_only_config_starts_wstunnel_and_points_at_it() {
    let mut store = store(
        json!({"address": "2001:db8::7", "mtu": "1300", "tunnel": {"enabled": true}}),
        json!({}),
    );
    let interface = "Address = 10.8.0.2\nDNS = 1.1.1.1\nMTU = 1300\n\
        PreUp = wstunnel client -L udp://127.0.0.1:51820:127.0.0.1:51820 wss://[2001:db8::7]:443 &\n\
        PostDown = killall wstunnel || true";
    assert_eq!(
        store.config(),
        expected(interface, "AllowedIPs = 0.0.0.0/0\nEndpoint = 127.0.0.1:51820")
    );
}
