//! A policy that is invalid, or cannot be read, opens nothing.

use std::sync::Arc;

use serde_json::json;
use wgnode_api::{PolicyRecord, WireguardPolicy};
use wgnode_core::assemble::{Inputs, LastGood};
use wgnode_core::policy::{Policy, Protocol};
use wgnode_lab::manifest::{labelled_peer, network, policy, service};

use crate::accepted;

const DB: &str = "matchLabels: {team: db}";
const NOT_ONE: &str = "{action: Reject, to: {ip: 192.0.2.1}}";
const BROKEN: &str = "{action: Reject, to: {ip: 192.0.2.300}}";

fn inputs(fields: &str, policies: &str) -> Inputs {
    let peers = labelled_peer("ann", "team: db", "address: 10.8.0.2")
        + &labelled_peer("bob", "team: web", "address: 10.8.0.3");
    accepted(&(network("vpn", fields) + &peers + policies))
}

/// Which of the hosts 192.0.2.1 and .2 each of the two peers reaches. The memory goes through JSON, as
/// it does when a gateway restarts.
fn reached(memory: &mut LastGood, mut inputs: Inputs) -> [String; 2] {
    *memory = serde_json::from_value(json!(memory)).unwrap();
    memory.restrict(&mut inputs);
    let network = inputs.desired().networks.remove(0);
    ["ann", "bob"].map(|name| {
        let member = network.peers[name].as_ref().unwrap();
        let reaches =
            |host: &u8| network.accepts(member, [192, 0, 2, *host].into(), Some(Protocol::Tcp), 80);
        [1, 2].into_iter().filter(reaches).map(|host| host.to_string()).collect()
    })
}

fn unlisted(mut inputs: Inputs, count_in_status: i32) -> Inputs {
    inputs.networks[0].wireguard.status.policies = count_in_status;
    Inputs { policy_error: Some("forbidden".to_owned()), ..inputs }
}

#[test]
fn an_invalid_policy_keeps_its_last_good_form_and_without_one_closes_what_it_selects() {
    let mut memory = LastGood::default();
    for (policies, expected) in [
        (policy("a", DB, BROKEN), ["", "12"]),
        (policy("a", "matchLabel: {team: db}", NOT_ONE), ["", ""]),
        (policy("a", DB, NOT_ONE), ["2", "12"]),
        (policy("a", "", BROKEN), ["2", "12"]),
        (policy("a", DB, NOT_ONE).replace("wireguardRef", "wireguardref"), ["2", "12"]),
        (String::new(), ["12", "12"]),
        (policy("a", DB, BROKEN), ["", "12"]),
    ] {
        assert_eq!(reached(&mut memory, inputs("", &policies)), expected, "{policies}");
    }
}

#[test]
fn of_two_last_good_forms_the_later_holds_and_none_passes_to_a_new_object() {
    let version = |rules: &str, uid: &str, generation: i64, recorded: Option<i64>| {
        let mut inputs = inputs("", &policy("a", DB, rules));
        let other = self::inputs("", &policy("a", DB, "{action: Reject, to: {ip: 192.0.2.2}}"));
        let WireguardPolicy { metadata, status, .. } = &mut inputs.policies[0];
        (metadata.uid, metadata.generation) = (Some(uid.to_owned()), Some(generation));
        let spec = other.policies[0].spec.clone();
        status.accepted =
            recorded.map(|generation| PolicyRecord { generation: Some(generation), spec });
        inputs
    };
    for (uid, recorded, expected) in [("x", Some(1), "2"), ("x", Some(3), "1"), ("y", None, "")] {
        let mut memory = LastGood::default();
        reached(&mut memory, version(NOT_ONE, "x", 2, None));
        assert_eq!(reached(&mut memory, version(BROKEN, uid, 4, recorded))[0], expected);
    }
}

#[test]
fn policies_that_cannot_be_listed_stay_and_a_gateway_that_never_saw_them_rejects_everything() {
    let mut memory = LastGood::default();
    reached(
        &mut memory,
        inputs("", &(policy("a", DB, NOT_ONE) + &policy("b", "matchLabels: {team: web}", BROKEN))),
    );
    assert_eq!(reached(&mut memory, unlisted(inputs("", ""), 2)), ["2", ""]);
    assert_eq!(reached(&mut memory, inputs("", "")), ["12", "12"]);

    let mut new = LastGood::default();
    for _ in 0..2 {
        assert_eq!(reached(&mut new, unlisted(inputs("", ""), 1)), ["", ""]);
    }
    assert_eq!(reached(&mut LastGood::default(), unlisted(inputs("", ""), 0)), ["12", "12"]);
}

#[test]
fn a_policy_that_is_being_deleted_accepts_nothing_and_still_rejects() {
    for (fields, expected) in [("", "2"), ("defaultAction: Reject", "")] {
        let mut inputs =
            inputs(fields, &policy("a", DB, &format!("{NOT_ONE}, {{action: Accept}}")));
        inputs.policies[0].mark_deleted();
        assert_eq!(reached(&mut LastGood::default(), inputs)[0], expected);
    }
}

#[test]
fn the_default_closes_from_the_spec_and_opens_only_once_an_edit_is_accepted() {
    let edited = |record: &str, action: &str| {
        let mut inputs = inputs(record, "");
        inputs.networks[0].wireguard.spec.default_action = action.to_owned();
        inputs.networks[0].is_accepted = false;
        inputs
    };
    for action in ["Reject", "Rejct"] {
        let mut memory = LastGood::default();
        assert_eq!(reached(&mut memory, edited("", action)), ["", ""]);
        assert_eq!(reached(&mut memory, edited("", "Accept")), ["", ""]);
        assert_eq!(reached(&mut memory, inputs("", "")), ["12", "12"]);
    }
}

#[test]
fn a_rejected_service_that_is_deleted_stays_closed() {
    let (mut memory, rule) =
        (LastGood::default(), policy("a", DB, "{action: Reject, to: {service: {name: db}}}"));
    for services in [service("db", "192.0.2.1"), String::new()] {
        assert_eq!(reached(&mut memory, inputs("", &(services + &rule))), ["2", "12"]);
    }
}

#[test]
fn a_rule_that_a_template_left_half_empty_is_invalid() {
    for (rule, cause) in [
        ("{to: {port: 80}}", "spec.rules[0].action: missing"),
        ("{action: Accept, to: {ip: ''}}", "to.ip: empty"),
        ("{action: Accept, to: {service: {name: ''}}}", "to.service.name: missing"),
        ("{action: Accept, to: {ip: 10.0.0.1, port: 0}}", "to.port: 0 is not"),
        ("{action: Accept, to: {ip: 10.0.0.1, peers: {}}}", "name one of"),
        ("{action: Accept, to: {peers: {matchLabel: {a: b}}}}", "did you mean matchLabels?"),
        ("{action: Accept, to: {host: ''}}", "to.host"),
        ("{action: Accept, to: {host: example.com, peers: {}}}", "name one of"),
        ("{action: Reject, to: {host: example.com}}", "would evade it"),
    ] {
        let refusal =
            Policy::of(&inputs("", &policy("a", DB, rule)).policies[0]).refusal().unwrap();
        assert!(refusal.contains(cause) && refusal.ends_with("reach nothing"), "{refusal}");
    }
}

#[test]
fn a_peers_change_concerns_others_only_if_a_rule_names_it_by_label() {
    let concerns = |peers: &str| {
        let rule = format!("{{action: Reject, to: {{peers: {{{peers}}}}}}}");
        let network = inputs("", &policy("a", "", &rule)).desired().networks.remove(0);
        let members: Vec<_> = network.members().cloned().collect();
        let changes = |old: &[Arc<_>], new: &[Arc<_>]| network.changes_others(old, new);
        [changes(&[], &members[..1]), changes(&members[1..], &[]), changes(&members, &members)]
    };
    assert_eq!([concerns(DB), concerns("")], [[true, false, false], [false; 3]]);
}
