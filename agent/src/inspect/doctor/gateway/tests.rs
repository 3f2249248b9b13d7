use std::time::{Duration, Instant};

use serde_json::{Value, json};
use wgnode_core::desired::Absence;

use super::*;
use crate::inspect::fixtures::{self, DEVICE, UPLINK, assert_finds, assert_healthy, blocker};
use crate::inspect::model::Level::{Broken, Warning};
use crate::inspect::model::{Drops, Finding};
use crate::node::uplinks::Program;

fn with_spec(spec: Value) -> NodeView {
    fixtures::view(spec, json!({}))
}

fn healthy() -> NodeView {
    with_spec(json!({}))
}

fn findings(view: &NodeView, change: impl FnOnce(&mut GatewayFacts)) -> Vec<Finding> {
    let (mut facts, mut checks) = (GatewayFacts::healthy(view), Checks::default());
    change(&mut facts);
    check(view, &facts, &mut checks);
    checks.findings
}

fn after(change: impl FnOnce(&mut NodeView)) -> Vec<Finding> {
    let mut view = healthy();
    change(&mut view);
    findings(&view, |_| {})
}

#[test]
fn an_agent_that_has_not_listed_the_resources_points_at_the_api_server() {
    let found = after(|view| view.desired = None);
    assert_finds(&found, Broken, "api-server", "has not listed", "reaches the API server");
}

#[test]
fn a_program_that_is_missing_or_cannot_stay_first_is_broken() {
    let hook =
        |link, state| after(|view| _ = view.hooks.insert((link, Program::ToEthernet), state));
    assert_healthy(&hook(UPLINK, HookState::First));
    let found = hook(UPLINK, HookState::Failed("no clsact".to_owned()));
    assert_finds(&found, Broken, "programs", "no clsact", "tc qdisc show dev eth0");
    let found = hook(UPLINK, HookState::Behind);
    assert_finds(&found, Broken, "programs", "before wgn_to_ether on eth0", "keep it off");

    let removed_link = 77;
    assert_healthy(&hook(removed_link, HookState::Behind));
}

#[test]
fn a_repaired_program_is_reported_for_five_minutes() {
    let (mut view, repaired) = (healthy(), Instant::now());
    view.hooks.insert((UPLINK, Program::ToEthernet), HookState::Repaired(repaired));
    let later = |secs| findings(&view, |facts| facts.now = repaired + Duration::from_secs(secs));
    assert_finds(&later(299), Warning, "programs", "displaced 299 s ago", "find the tool");
    assert_healthy(&later(300));
}

#[test]
fn a_forwarding_chain_that_drops_matters_only_for_a_family_with_a_pool() {
    let chain = |family| after(|view| view.blockers.push(blocker(family, "FORWARD")));
    assert_finds(&chain(Family::V4), Broken, "firewall", "FORWARD", "iptables -I FORWARD");
    assert_healthy(&chain(Family::V6));
}

#[test]
fn an_input_chain_that_drops_matters_only_while_no_udp_client_gets_through() {
    let closed = |view: &NodeView, state| {
        findings(view, |facts| {
            facts.port_blockers.insert(51820, vec![blocker(Family::V4, "INPUT")]);
            facts.status.networks[0].peers[0].state = state;
        })
    };
    let found = closed(&healthy(), PeerState::Idle);
    assert_finds(&found, Warning, "firewall", "no rule names UDP port 51820", "--dport 51820");
    assert_healthy(&closed(&healthy(), PeerState::Connected));
    assert_healthy(&closed(&with_spec(json!({"tunnel": {"enabled": true}})), PeerState::Idle));
}

#[test]
fn the_nat_table_is_a_warning_from_four_fifths_and_broken_after_a_recent_overflow() {
    let with = |flows, overflow_ago: Option<u64>| {
        findings(&healthy(), |facts| {
            facts.status.nat[0].flows = flows;
            let full = fixtures::drops(Counter::TableFull, "192.0.2.2:7");
            facts.drops.extend(overflow_ago.map(|seconds_ago| Drops { seconds_ago, ..full }));
            facts.drops.push(fixtures::drops(Counter::Policy, "192.0.2.2:7"));
        })
    };
    assert_healthy(&with(799, Some(300)));
    assert_finds(&with(800, None), Warning, "nat-table", "800 of 1000", "--max-flows from 1000");
    assert_finds(&with(800, Some(299)), Broken, "nat-table", "has been full", "--max-flows");
}

#[test]
fn a_networks_error_is_filed_under_its_check_and_split_into_cause_and_fix() {
    for (error, check, cause, fix) in [
        ("UDP port 1 is in use: free it", "listen-port", "UDP port 1 is in use", "free it"),
        (
            "spec.peerCIDR: a overlaps b; move it",
            "routes",
            "spec.peerCIDR: a overlaps b",
            "move it",
        ),
        ("IPv6 forwarding is off: write 1", "forwarding", "IPv6 forwarding is off", "write 1"),
        ("a overlaps b", "routes", "a overlaps b", "see the log"),
        ("adding a link: EPERM", "wireguard", "adding a link: EPERM", "see the log"),
    ] {
        let found = after(|view| fixtures::report(view).error = Some(error.to_owned()));
        assert_finds(&found, Broken, check, cause, fix);
        assert!(found.iter().any(|finding| finding.cause == cause), "{found:#?}");
    }
}

#[test]
fn a_network_without_a_device_gets_no_passed_checks() {
    let found = after(|view| {
        let report = fixtures::report(view);
        (report.implementation, report.error) = (None, Some("no device".to_owned()));
        view.bound.clear();
    });
    assert_eq!(found.iter().filter(|found| found.subject.starts_with("Wireguard")).count(), 1);
}

#[test]
fn the_networks_own_mtu_is_held_against_the_uplink() {
    let found = findings(&with_spec(json!({"mtu": "1500"})), |_| {});
    assert_finds(&found, Warning, "mtu", "MTU of 1500", "\"1420\"");
}

#[test]
fn drift_is_one_finding_that_names_the_first_three_differences() {
    let drift = ["a", "b", "c", "zz"].map(str::to_owned).into();
    let found = findings(&healthy(), |facts| facts.status.networks[0].drift = drift);
    assert_finds(&found, Broken, "drift", "resources: a; b; c", "what else writes the device");
    assert!(found.iter().all(|finding| !finding.cause.contains("zz")));
}

#[test]
fn three_refused_peers_are_named_and_the_rest_are_counted() {
    let found = after(|view| {
        let refused = (0..5).map(|n| (format!("p{n}"), Err(Absence::Refused("bad".to_owned()))));
        fixtures::admitted(view).network.peers.extend(refused);
    });
    let causes = found.iter().filter(|found| found.level == Warning).map(|found| &*found.cause);
    let expected = [0, 1, 2].map(|n| format!("p{n} is not served (5 such in all): bad"));
    assert_eq!(causes.collect::<Vec<_>>(), expected);
}

#[test]
fn forwarding_must_be_on_for_the_pools_family_and_on_the_links_that_peers_use() {
    let mut view = healthy();
    view.topology.links.push(fixtures::link(5, "unused"));
    let family_off = |family| findings(&view, |facts| _ = facts.forwarding.remove(&family));
    assert_finds(&family_off(Family::V4), Broken, "forwarding", "IPv4 forwarding", "ip_forward");
    assert_healthy(&family_off(Family::V6));

    let link_off = |link| findings(&view, |facts| _ = facts.links_not_forwarding.insert(link));
    assert_finds(&link_off(UPLINK), Broken, "forwarding", "off on eth0", "conf/eth0/forwarding");
    assert_finds(&link_off(DEVICE), Broken, "forwarding", "off on wgn", "conf/wgn");
    assert_healthy(&link_off(5));
}

#[test]
fn masquerade_needs_a_node_address_of_each_pools_family() {
    let with = |enabled| {
        let spec = json!({"peerCIDRv6": "fd00:8::/64", "masquerade": {"enabled": enabled}});
        findings(&with_spec(spec), |_| {})
    };
    assert_finds(&with(true), Broken, "routes", "no IPv6 address", "spec.peerCIDRv6");
    assert_healthy(&with(false));
}

#[test]
fn a_foreign_route_inside_a_pool_or_a_peers_route_is_broken_and_a_covering_one_is_not() {
    let with_route = |destination| {
        after(|view| {
            fixtures::admitted(view).routes.insert("172.30.0.0/16".parse().unwrap());
            view.topology.routes.push(fixtures::route(destination, UPLINK));
        })
    };
    for inside in ["10.8.0.0/28", "172.30.1.0/24"] {
        let cause = format!("overlaps {inside}, a route of eth0");
        assert_finds(&with_route(inside), Broken, "routes", &cause, "remove that route");
    }
    assert_healthy(&with_route("10.0.0.0/8"));
}
