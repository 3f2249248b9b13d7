use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{from_value, json};
use wgnode_core::Host;
use wgnode_core::keys::SecretKey;

use super::*;
use crate::admin::fixtures::object;

const SERVER: u8 = 1;
const ANN: u8 = 2;
const OTHER: u8 = 3;

fn private(seed: u8) -> String {
    SecretKey::from_entropy([seed; 32]).expose_base64()
}

fn public(seed: u8) -> String {
    SecretKey::from_entropy([seed; 32]).public_key().to_string()
}

/// The network `office` with the peer `ann`, as wireguard-operator leaves them.
struct Office {
    network: Network,
    facts: Facts,
}

impl Office {
    fn new() -> Self {
        let mut network = Network::example();
        network.wireguard.status.unique_identifier = public(SERVER);
        let spec = json!({
            "wireguardRef": "office", "address": "10.8.0.2", "publicKey": public(ANN),
            "privateKeyRef": {"secretKeyRef": {"name": "ann-peer", "key": "privateKey"}},
        });
        let written = json!([{"manager": "manager", "fieldsV1": {"f:spec": {"f:publicKey": {}}}}]);
        let ann =
            object("default/ann", json!({"metadata": {"managedFields": written}, "spec": spec}));
        let endpoint_host = Host::parse("203.0.113.4").ok();
        let environment = Environment { endpoint_host, ..Environment::default() };
        let config = format!(
            "[Interface]\nPrivateKey = {}\nAddress = 10.8.0.2\nDNS = 1.1.1.1\n\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 0.0.0.0/0\nEndpoint = 203.0.113.4:51820\n",
            private(ANN),
            public(SERVER)
        );
        Self { network, facts: Facts { peers: vec![ann], secrets: HashMap::new(), environment } }
            .secret("office", &[("privateKey", private(SERVER))])
            .secret("ann-peer", &[("privateKey", private(ANN))])
            .secret("office-peer-configs", &[("ann", config)])
    }

    fn secret(mut self, name: &str, entries: &[(&str, String)]) -> Self {
        let data =
            entries.iter().map(|(key, text)| (key.to_string(), ByteString(text.clone().into())));
        let secret = Secret { data: Some(data.collect()), ..Secret::default() };
        self.facts.secrets.insert(name.to_owned(), StoredSecret::of(secret));
        self
    }

    fn ann(mut self, change: impl FnOnce(&mut wgnode_api::PeerSpec)) -> Self {
        change(&mut self.facts.peers[0].spec);
        self
    }

    /// Asserts the findings, and returns the peers that a gateway must have.
    #[track_caller]
    fn finds(&self, expected: &[&str]) -> Vec<String> {
        let mut findings = Findings::default();
        let needed = check(&self.network, &self.facts, &mut findings);
        findings.assert(expected);
        needed.into_iter().collect()
    }
}

#[test]
fn an_untouched_network_has_no_finding_and_needs_its_served_peers() {
    assert_eq!(Office::new().finds(&[]), ["ann"]);
    assert!(Office::new().ann(|spec| spec.disabled = true).finds(&[]).is_empty());
}

#[test]
fn a_server_key_that_is_replaced_or_lost_is_an_obstacle() {
    let replaced = Office::new().secret("office", &[("privateKey", private(OTHER))]);
    replaced.finds(&["obstacle: Wireguard default/office: *lacks the key that clients know"]);
    Office::new().secret("office", &[]).finds(&["obstacle: Wireguard default/office: *missing"]);
}

#[test]
fn a_network_that_wgnode_would_refuse_is_an_obstacle() {
    let mut office = Office::new();
    office.network.wireguard.spec.mtu = "large".to_owned();
    office.finds(&["obstacle: Wireguard default/office: spec.mtu"]);
}

#[test]
fn a_peer_that_wgnode_would_refuse_is_an_obstacle_only_if_it_is_served_now() {
    let rules = from_value(json!([{"action": "Accept", "to": {"ip": "db.example.com"}}])).unwrap();
    let office = Office::new().ann(|spec| spec.egress_network_policies = rules);
    office.finds(&["obstacle: WireguardPeer default/ann: *only a WireguardPolicy can name a host"]);
    office
        .ann(|spec| spec.disabled = true)
        .finds(&["warning: WireguardPeer default/ann: it would"]);
}

#[test]
fn a_peers_key_or_address_that_would_change_is_an_obstacle() {
    Office::new().secret("ann-peer", &[("privateKey", private(OTHER))]).finds(&[
        "warning: the stored config will differ in PrivateKey for ann",
        "obstacle: WireguardPeer default/ann: its Secret no longer holds the key",
    ]);
    Office::new().ann(|spec| spec.address = "10.8.0.9".to_owned()).finds(&[
        "warning: the stored config will differ in Address for ann",
        "obstacle: WireguardPeer default/ann: *its Address would change",
    ]);
}

#[test]
fn a_preshared_key_is_an_obstacle_if_the_stored_config_lacks_it_and_a_warning_if_none_is_stored() {
    let keys = [("privateKey", private(ANN)), ("presharedKey", private(OTHER))];
    let office = Office::new().secret("ann-peer", &keys);
    office.finds(&["warning: the stored config", "obstacle: *its PresharedKey would change"]);
    office.secret("office-peer-configs", &[]).finds(&["warning: *will need the presharedKey"]);
}

#[test]
fn a_lost_private_key_of_a_peer_and_a_changed_dns_server_are_only_warnings() {
    Office::new().secret("ann-peer", &[]).finds(&["warning: WireguardPeer default/ann: *missing"]);
    let office = Office::new().ann(|spec| spec.dns = "192.0.2.53".to_owned());
    office.finds(&["warning: the stored config will differ in DNS for ann"]);
}

#[test]
fn a_difference_in_an_unknown_line_is_reported_without_quoting_it() {
    assert_eq!(differing("MTU = 1\nOther = secret\n", "MTU = 1\n"), ["its layout"]);
    assert_eq!(differing("MTU = 1\nDNS = a\n", "MTU = 2\n"), ["DNS", "MTU"]);
}
