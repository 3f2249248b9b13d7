//! The property test: under random edits, failures, delays and restarts, the controller converges,
//! loses no key, and then writes nothing. `Server::check` also guards each single write.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use wgnode_core::keys::SecretKey;

use super::cluster::{Cluster, NETWORK, PEER};

const SEEDS: u64 = 12;
const EDITS: usize = 60;
const NETWORKS: [&str; 2] = ["vpn", "lab"];

#[derive(Default)]
struct User {
    peers: Vec<String>,
    /// Each Secret's private key, as it was first stored or as the user last set it.
    keys: BTreeMap<String, String>,
    /// Each peer's addresses, as they were first recorded.
    addresses: BTreeMap<String, Value>,
}

impl User {
    fn edit(&mut self, cluster: &mut Cluster, number: usize) {
        let rng = &mut cluster.server.rng;
        let (action, flag) = (rng.u32(..16), rng.bool());
        let (network, peer) = (NETWORKS[rng.usize(..2)], rng.choice(&self.peers).cloned());
        let node = ["one", "two"][rng.usize(..2)];
        match (action, peer) {
            (0, Some(peer)) => {
                cluster.delete(PEER, &peer);
                self.peers.retain(|other| *other != peer);
            }
            (1, Some(peer)) => cluster.apply(PEER, &peer, json!({"spec": {"disabled": flag}})),
            (2 | 3, Some(peer)) => {
                let (secret, key) = (format!("{peer}-peer"), cluster.key_pair().0);
                let entry = if flag { "privateKey" } else { "presharedKey" };
                cluster.put_secret(&secret, json!({entry: key}));
                self.keys.extend(flag.then_some((secret, key)));
            }
            (4, Some(peer)) => {
                cluster.apply(
                    PEER,
                    &peer,
                    json!({"metadata": {"labels": {"edit": number.to_string()}}}),
                );
            }
            (5, _) => {
                let spec = json!({"mtu": (1300 + number).to_string(), "tunnel": {"enabled": flag, "dualMode": true}});
                cluster.apply(NETWORK, network, json!({"spec": spec}));
            }
            (6, _) => {
                let kind = if flag { "NodePort" } else { "LoadBalancer" };
                cluster.apply(NETWORK, network, json!({"spec": {"serviceType": kind}}));
            }
            (7, _) => cluster.restart_controller(),
            (8, _) if flag => _ = cluster.agents.remove(node),
            (8, _) => cluster.start_gateway(node),
            (9, _) => {
                let (kind, end) =
                    if flag { ("Service", "svc") } else { ("EndpointSlice", "svc-ipv4") };
                let name = format!("{network}-{end}");
                if !cluster.get(kind, &name).is_null() {
                    cluster.delete(kind, &name);
                }
            }
            _ => {
                self.peers.push(format!("p{number}"));
                cluster.add_peer(&format!("p{number}"), json!({"wireguardRef": network}));
            }
        }
    }

    fn check_nothing_is_lost(&mut self, cluster: &Cluster) {
        let of_peers = self.peers.iter().map(|peer| format!("{peer}-peer"));
        for secret in NETWORKS.map(str::to_owned).into_iter().chain(of_peers) {
            let key = cluster.secret(&secret).remove("privateKey");
            match (self.keys.get(&secret), key) {
                (None, key) => self.keys.extend(key.map(|key| (secret, key))),
                (before, key) => assert_eq!(before, key.as_ref(), "the key of {secret}"),
            }
        }
    }

    fn check_converged(&mut self, cluster: &Cluster) {
        let public = |key: &str| SecretKey::parse(key.as_bytes()).unwrap().public_key().to_string();
        let mut addresses = BTreeSet::new();
        for name in &self.peers {
            let (spec, config) = (cluster.get(PEER, name)["spec"].take(), cluster.config(name));
            let expected = if spec["disabled"] == true { "Disabled" } else { "Programmed" };
            cluster.assert_status(PEER, name, expected, "");
            let (key, network) = (&self.keys[&format!("{name}-peer")], &spec["wireguardRef"]);
            assert_eq!(spec["publicKey"], public(key), "{name}");
            let (address, server) = (&spec["address"], &self.keys[network.as_str().unwrap()]);
            for line in [
                format!("PrivateKey = {key}\n"),
                format!("Address = {}\n", address.as_str().unwrap()),
                format!("PublicKey = {}\n", public(server)),
            ] {
                assert!(config.contains(&line), "the config of {name} lacks {line}");
            }
            let preshared = cluster.secret(&format!("{name}-peer")).remove("presharedKey");
            assert!(preshared.is_none_or(|key| config.contains(&key)), "{name}");
            assert!(addresses.insert(format!("{network} {address}")), "{address} is held twice");
            assert_eq!(self.addresses.entry(name.clone()).or_insert(address.clone()), address);
        }
        let mut ports = BTreeSet::new();
        for name in NETWORKS {
            let network = cluster.get(NETWORK, name);
            let has_tunnel = network["spec"]["tunnel"]["enabled"] == true;
            let expected = if has_tunnel { "WaitingForTunnel" } else { "Programmed" };
            cluster.assert_status(NETWORK, name, expected, "");
            assert_eq!(cluster.get("Deployment", &format!("{name}-tunnel")).is_null(), !has_tunnel);
            assert_eq!(network["status"]["gateway"], "one");
            assert_eq!(cluster.nodes_behind(&format!("{name}-svc")), ["one"]);
            assert!(ports.insert(network["status"]["accepted"]["listenPort"].as_u64().unwrap()));
            let mut entries = cluster.secret(&format!("{name}-peer-configs")).into_keys();
            assert!(
                entries
                    .all(|entry| self.peers.iter().any(|p| entry.trim_end_matches(".tunnel") == p))
            );
        }
    }
}

fn run(seed: u64) {
    let (mut cluster, mut user) = (Cluster::new(seed), User::default());
    NETWORKS.iter().for_each(|name| cluster.add_network(name, json!({})));
    ["one", "two"].into_iter().for_each(|node| cluster.start_gateway(node));
    cluster.server.is_chaotic = true;
    for number in 0..EDITS {
        user.edit(&mut cluster, number);
        (0..cluster.server.rng.u32(..4)).for_each(|_| cluster.step());
        user.check_nothing_is_lost(&cluster);
    }

    cluster.server.is_chaotic = false;
    cluster.agents.clear();
    cluster.start_gateway("one");
    cluster.run(20);
    user.check_nothing_is_lost(&cluster);
    user.check_converged(&cluster);
    assert_eq!(cluster.run(30), [""; 0], "an idle controller makes no request");
    cluster.restart_controller();
    let requests = cluster.run(5);
    assert!(requests.iter().all(|request| request.starts_with("Get Secret")), "{requests:?}");
    user.check_converged(&cluster);
}

#[test]
fn under_random_failures_it_converges_loses_no_key_and_writes_nothing_when_idle() {
    for seed in 0..SEEDS {
        println!("seed {seed}");
        run(seed);
    }
}
