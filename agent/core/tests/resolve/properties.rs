//! Properties of resolving that hold for any set of peers.

use std::collections::HashSet;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use wgnode_core::resolve::Verdict;

use crate::{Store, key_of};

/// A peer's age and spec. There are so few keys and addresses that peers often want the same.
fn peer() -> impl Strategy<Value = (u8, Value)> {
    let address =
        prop_oneof![3 => Just(String::new()), 2 => (0..18).prop_map(|n| format!("10.8.0.{n}"))];
    let key = |name: &str| key_of(name).public_key().to_string();
    let key = prop_oneof![3 => Just(String::new()), 1 => select(vec![key("a"), key("b"), key("vpn"), "x".into()])];
    (0..4u8, address, key, any::<bool>()).prop_map(|(second, address, key, disabled)| {
        (second, json!({"address": address, "publicKey": key, "disabled": disabled}))
    })
}

fn store(peers: Vec<(u8, Value)>) -> Store {
    let mut store = Store::new(
        json!({"address": "192.0.2.1", "peerCIDR": "10.8.0.0/28", "peerCIDRv6": "fd00::/64"}),
    );
    for (number, (second, spec)) in peers.into_iter().enumerate() {
        store.add(&format!("p{number}"), second, spec);
    }
    store
}

/// Valid values and pieces of a config, joined by whatever might end a line.
fn hostile_text() -> impl Strategy<Value = String> {
    let word = || {
        select(vec!["192.0.2.9", "192.0.2.9", "10.0.0.0/8", "a.org", "1300", "PreUp = id", "$(id)"])
    };
    let gap = || select(vec!["", " ", "\n", "\r", "\t", "\u{b}", "\u{85}", "\u{2028}", "\0", "#"]);
    (word(), gap(), select(vec![",", ",", ""]), gap(), option::weighted(0.8, word()))
        .prop_map(|(a, b, c, d, e)| [a, b, c, d, e.unwrap_or_default()].concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(51820),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_edit_makes_a_key_or_address_serve_twice_or_takes_it_from_another_peer(
        peers in vec(peer(), 1..20),
        edits in vec((any::<Index>(), peer()), 0..12),
    ) {
        let mut store = store(peers);
        for (place, (_, mut spec)) in edits {
            let (before, edited) = (store.converge(), place.index(store.peers.len()));
            spec["wireguardRef"] = "vpn".into();
            store.peers[edited].spec = serde_json::from_value(spec).unwrap();
            for (place, (before, after)) in before.peers.iter().zip(store.converge().peers).enumerate() {
                if place != edited && before.outcome.verdict == Verdict::Accepted {
                    prop_assert_eq!(&before.outcome, &after.outcome);
                }
            }
        }
        let resolution = store.converge();
        let mut seen = HashSet::from(["10.8.0.1".to_owned(), key_of("vpn").public_key().to_string()]);
        let records = resolution.peers.into_iter().filter_map(|peer| peer.outcome.record);
        for record in records.filter(|record| !record.suspended) {
            for held in record.addresses.into_iter().chain([record.public_key]) {
                prop_assert!(seen.insert(held.clone()), "{held} is held twice");
            }
        }
    }

    #[test]
    fn resolving_again_changes_nothing(peers in vec(peer(), 1..20)) {
        let mut store = store(peers);
        let (first, second) = (store.converge(), store.converge());
        prop_assert_eq!(first.network, second.network);
        for (first, second) in first.peers.iter().zip(&second.peers) {
            prop_assert_eq!((&first.outcome.record, &first.config), (&second.outcome.record, &second.config));
            prop_assert_eq!(first.outcome.verdict.problem().is_some(), second.outcome.verdict.problem().is_some());
        }
    }

    #[test]
    fn neither_a_broken_peer_nor_a_new_one_changes_a_peer_that_was_accepted(
        peers in vec(peer(), 2..20),
        broken in any::<Index>(),
        (second, spec) in peer(),
    ) {
        let mut store = store(peers);
        let before = store.converge();
        let broken = broken.index(store.peers.len());
        store.peers[broken].spec.dns = "not a server".to_owned();
        store.add("new", second, spec);
        let after = store.converge();
        prop_assert!(matches!(after.peers[broken].outcome.verdict, Verdict::Refused(_)));
        for (place, (before, after)) in before.peers.iter().zip(&after.peers).enumerate() {
            if place != broken && before.outcome.verdict == Verdict::Accepted {
                prop_assert_eq!((&before.outcome, &before.config), (&after.outcome, &after.config));
            }
        }
    }

    #[test]
    fn no_text_in_any_field_adds_a_line_or_a_command_to_a_config(text in hostile_text()) {
        let lists = ["dns", "dnsSearchDomain", "allowedIPs", "address"];
        let of_network = lists.iter().chain(&["externalAddress", "mtu", "peerCIDR", "peerCIDRv6"]);
        let of_peer = lists.iter().chain(&["addressV6", "publicKey"]);
        let specs = of_network.map(|field| (json!({*field: text}), json!({})))
            .chain(of_peer.map(|field| (json!({}), json!({*field: text}))));
        for (network, peer) in specs {
            let mut store = Store::new(network);
            store.surroundings.endpoint_host = wgnode_core::Host::parse("192.0.2.1").ok();
            store.add("laptop", 0, peer);
            let Some(config) = store.config() else { continue };
            let lines = config.lines().map(|line| line.split(" = ").next().unwrap());
            let names: Vec<_> = lines.filter(|name| *name != "MTU").collect();
            prop_assert_eq!(
                names,
                ["[Interface]", "PrivateKey", "Address", "DNS", "", "[Peer]", "PublicKey", "AllowedIPs", "Endpoint"]
            );
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "\n =+/.,:[]".contains(c);
            prop_assert!(config.chars().all(is_plain) && !config.contains("PreUp ="), "{config}");
        }
    }
}
