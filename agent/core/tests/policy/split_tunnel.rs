//! `allowedIPs: auto`.

use std::sync::Arc;

use wgnode_api::manifest::Manifest;
use wgnode_api::{ObjectId, WireguardPeer};
use wgnode_core::keys::{KeySecret, PRIVATE_KEY, SecretKey};
use wgnode_core::policy::Policies;
use wgnode_core::resolve::{Config, Environment, Input, resolve};
use wgnode_lab::client::setting;
use wgnode_lab::manifest::{key, labelled_peer, network, policy, service};

/// The AllowedIPs in the configs of `ann`, who is in the team `db`, and of a printer.
fn allowed_ips(fields: &str, rules: &str) -> [String; 2] {
    let fields =
        format!("externalAddress: 198.51.100.1, dns: 10.96.0.10, allowedIPs: auto, {fields}");
    let peers =
        labelled_peer("ann", "team: db", "") + &labelled_peer("printer", "role: printer", "");
    let text = network("vpn", &fields)
        + &peers
        + &service("db", "10.96.0.7")
        + &policy("db", "matchLabels: {team: db}", rules);
    let manifest = Manifest::parse(text.as_bytes()).unwrap();
    let secrets = ["vpn", "ann-peer", "printer-peer"].map(|name| {
        let mut secret = KeySecret::default();
        secret.insert(PRIVATE_KEY, SecretKey::parse(key(name).as_bytes()).unwrap());
        (name, secret)
    });
    let peers: Vec<&WireguardPeer> = manifest.peers.iter().collect();
    let resolution = resolve(&Input {
        wireguard: &manifest.wireguards[0],
        peers: &peers,
        secrets: &|name| secrets.iter().find(|(own, _)| *own == name).map(|(_, secret)| secret),
        gateway_keys: None,
        surroundings: Environment {
            policies: Arc::new(Policies::of(&ObjectId::new("default", "vpn"), &manifest.policies)),
            services: Arc::new(manifest.services.iter().cloned().collect()),
            ..Environment::default()
        },
    });
    [0, 1].map(|index| {
        let Config::Text(config) = &resolution.peers[index].config else { panic!("no config") };
        setting(config, "AllowedIPs").collect::<Vec<_>>().join(" ")
    })
}

const CLOSED: &str = "defaultAction: Reject";
/// The gateway and the DNS server.
const ALWAYS: &str = "10.8.0.1/32 10.96.0.10/32";

#[test]
fn a_config_has_what_its_peer_may_reach_and_nothing_that_is_rejected_whole() {
    let rules = "{action: Accept, to: {service: {name: db}, port: 5432}}, {action: Accept, to: {ip: 172.16.0.0/22}}, \
                 {action: Reject, to: {ip: 172.16.1.0/24}}, {action: Reject, to: {ip: 172.16.2.0/24, port: 22}}, \
                 {action: Accept, to: {ip: '2001:db8::/64'}}";
    let ann = "10.8.0.1/32 10.96.0.7/32 10.96.0.10/32 172.16.0.0/24 172.16.2.0/23";
    assert_eq!(allowed_ips(CLOSED, rules), [ann, ALWAYS]);
}

#[test]
fn both_ends_of_a_rule_between_peers_get_the_pool() {
    let rule = "{action: Accept, to: {peers: {matchLabels: {role: printer}}, port: 631}}";
    assert_eq!(allowed_ips(CLOSED, rule), ["10.8.0.0/24 10.96.0.10/32"; 2]);
}

#[test]
fn the_endpoint_is_left_out_unless_the_tunnel_is_a_full_one() {
    let [ann, _] = allowed_ips(CLOSED, "{action: Accept, to: {ip: 198.51.100.0/30}}");
    assert_eq!(ann, format!("{ALWAYS} 198.51.100.0/32 198.51.100.2/31"));
    assert_eq!(allowed_ips(CLOSED, "{action: Accept, to: {port: 443}}")[0], "0.0.0.0/0");
    let open = allowed_ips("peerCIDRv6: 'fd00:8::/64'", "{action: Reject, to: {ip: 10.0.0.0/8}}");
    assert_eq!(open, ["0.0.0.0/0 ::/0"; 2]);
}

#[test]
fn a_rule_by_name_needs_its_prefix_and_without_one_a_full_tunnel() {
    let of = |bound: &str| {
        let rule = format!("{{action: Accept, to: {{host: git.example.test, port: 22{bound}}}}}");
        allowed_ips("defaultAction: Reject", &rule)
    };
    let [ann, printer] = of(", ip: 10.20.0.0/16");
    assert!(ann.contains("10.20.0.0/16") && !printer.contains("10.8.0.0/24"), "{ann}; {printer}");
    assert_eq!(of("")[0], "0.0.0.0/0");
}
