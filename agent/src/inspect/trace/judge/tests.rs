use std::sync::Arc;

use serde_json::json;
use wgnode_abi::{V4, V6};
use wgnode_api::ObjectId;

use super::*;
use crate::inspect::fixtures::{self, DEVICE, UPLINK, alice, ip};

const SERVER: &str = "203.0.113.5:443";

fn healthy() -> NodeView {
    fixtures::view(json!({}), json!({}))
}

/// Traces TCP to an address with a port, and ICMP to one without. Unless `change` says otherwise,
/// the lookups are those of a packet that is forwarded by the default route.
fn trace(view: &NodeView, to: &str, change: impl FnOnce(&mut Lookups<V4>)) -> Trace {
    let packet = match to.parse::<SocketAddr>() {
        Ok(to) => Packet::new(to.ip(), to.port(), Transport::Tcp),
        Err(_) => Packet::new(ip(to), 99, Transport::Icmp),
    };
    let (id, gateway) = (fixtures::map_id(view), V4::new([10, 8, 0, 1].into()));
    let mut lookups = Lookups {
        hosts: Vec::new(),
        sender: PeerEntry { id, device: DEVICE, gateway, ..PeerEntry::default() },
        closed_range: range::NONE,
        policy_accepts: true,
        next_hop: Ok(NextHop::Device { index: UPLINK, router: Some(ip("192.0.2.254")) }),
        receiver: None,
        receiver_may_answer: true,
        service: None,
        is_in_excluded_range: false,
        nat_address: Some(ip("192.0.2.1")),
        open_flows: 99,
        flow_quota: 100,
    };
    change(&mut lookups);
    judge(view, alice(view), packet, Some(lookups))
}

fn steps(trace: &Trace) -> Vec<String> {
    trace.steps.iter().map(|step| format!("{}: {}", step.stage, step.detail)).collect()
}

#[track_caller]
fn assert_dropped(trace: &Trace, stage: &str, reason: &str) {
    let last = trace.steps.last().map(|step| step.stage.as_str());
    assert_eq!(
        (trace.verdict, last, trace.reason.as_deref(), trace.source),
        (Verdict::Dropped, Some(stage), Some(reason), None)
    );
}

#[track_caller]
fn assert_arrives_from(trace: &Trace, source: &str) {
    assert_eq!(
        (trace.verdict, trace.reason.as_deref(), trace.source),
        (Verdict::Forwarded, None, Some(ip(source)))
    );
}

#[test]
fn a_forwarded_packet_shows_its_rule_route_and_translated_source() {
    let trace = trace(&healthy(), SERVER, |_| {});
    assert_arrives_from(&trace, "192.0.2.1");
    assert_eq!(trace.device.as_deref(), Some("eth0"));
    assert_eq!(
        steps(&trace),
        [
            "peer: 10.8.0.2 in Wireguard default/vpn",
            "policy: accepted by default: the peer has no rules",
            "route: by eth0, via 192.0.2.254",
            "source: translated to 192.0.2.1",
        ]
    );
}

#[test]
fn a_ping_has_no_port() {
    let trace = trace(&healthy(), "203.0.113.5", |_| {});
    assert_eq!((trace.protocol.as_str(), trace.destination.port()), ("icmp", 0));
}

#[test]
fn a_peer_that_is_not_served_stops_at_the_first_stage() {
    let without_lookups = |view: &NodeView, to| {
        judge::<V6>(view, alice(view), Packet::new(ip(to), 0, Transport::Icmp), None)
    };
    let disabled = fixtures::view(json!({}), json!({"disabled": true}));
    assert_dropped(&without_lookups(&disabled, "203.0.113.5"), "peer", "not_served");
    assert_dropped(&without_lookups(&healthy(), "2001:db8::2"), "peer", "no_address");
    assert_dropped(&without_lookups(&healthy(), "203.0.113.5"), "peer", "unknown_peer");
    let unbound = NodeView { bound: Default::default(), ..healthy() };
    assert_dropped(&without_lookups(&unbound, "203.0.113.5"), "peer", "not_served");
}

#[test]
fn a_map_entry_of_another_peer_or_device_is_not_taken_for_the_peers() {
    let view = healthy();
    assert_dropped(&trace(&view, SERVER, |found| found.sender.id += 2), "peer", "unknown_peer");
    assert_dropped(&trace(&view, SERVER, |found| found.sender.device += 1), "peer", "unknown_peer");
}

#[test]
fn a_destination_outside_allowed_ips_is_noted_and_still_followed() {
    let view = fixtures::view(json!({}), json!({"allowedIPs": "10.0.0.0/8"}));
    let trace = trace(&view, SERVER, |_| {});
    assert_eq!(trace.steps[1].stage, "client");
    assert_arrives_from(&trace, "192.0.2.1");
}

#[test]
fn the_peers_own_gateway_address_is_open_only_to_pings_and_to_configured_dns() {
    let to_gateway = |to, flags| {
        trace(&healthy(), to, |found| {
            (found.closed_range, found.next_hop) = (range::RESERVED, Ok(NextHop::Local));
            found.sender.flags = flags;
        })
    };
    assert_arrives_from(&to_gateway("10.8.0.1", 0), "10.8.0.2");
    assert_arrives_from(&to_gateway("10.8.0.1:53", flag::GATEWAY_DNS), "10.8.0.2");
    assert_dropped(&to_gateway("10.8.0.1:53", 0), "guard", "closed_address");
    assert_dropped(&to_gateway("10.8.0.1:22", flag::GATEWAY_DNS), "guard", "closed_address");
    assert_dropped(&to_gateway("10.9.0.1", 0), "guard", "closed_address");
}

#[test]
fn a_closed_range_stops_a_packet_before_its_policy_is_asked() {
    let trace = trace(&healthy(), SERVER, |found| {
        (found.closed_range, found.policy_accepts) = (range::LISTED, false)
    });
    assert_dropped(&trace, "guard", "closed_range");
    assert_eq!(trace.rule, None);
}

#[test]
fn an_alias_is_closed_to_the_peer_and_is_the_source_that_the_node_itself_sees() {
    let mut view = healthy();
    fixtures::give_alias(&mut view);
    assert_dropped(&trace(&view, "250.0.0.3:80", |_| {}), "guard", "closed_address");
    let local = trace(&view, "192.0.2.1:80", |found| found.next_hop = Ok(NextHop::Local));
    assert_arrives_from(&local, "250.0.0.2");
}

#[test]
fn a_packet_that_the_maps_refuse_is_rejected_with_the_name_of_its_rule() {
    let rules =
        json!([{"action": "Accept", "protocol": "UDP"}, {"action": "Reject", "to": {"port": 443}}]);
    let view = fixtures::view(json!({}), json!({"egressNetworkPolicies": rules}));
    let trace = trace(&view, SERVER, |found| found.policy_accepts = false);
    assert_eq!((trace.verdict, trace.reason.as_deref()), (Verdict::Rejected, Some("policy")));
    assert!(trace.rule.unwrap().starts_with("the peer's spec.egressNetworkPolicies[1]"));
}

#[test]
fn a_speed_limit_is_shown_once_the_maps_enforce_it() {
    let view = fixtures::view(json!({}), json!({"downloadSpeed": {"config": 2}}));
    let shows_limit = |flags| {
        let trace = trace(&view, SERVER, |found| found.sender.flags = flags);
        steps(&trace).contains(&"limit: download at most 2000 kb/s".to_owned())
    };
    assert!(shows_limit(flag::LIMITED) && !shows_limit(0));
}

#[test]
fn a_packet_for_a_service_needs_no_route_but_must_pass_the_firewall() {
    let mut view = healthy();
    let services = [(ObjectId::new("data", "db"), vec![ip("10.96.0.7")])];
    fixtures::admitted(&mut view).network.services = Arc::new(services.into());
    let no_route = |found: &mut Lookups<V4>| found.next_hop = Err("unreachable".to_owned());
    let forwarded = trace(&view, "10.96.0.7:5432", no_route);
    assert_eq!((forwarded.verdict, forwarded.source), (Verdict::Forwarded, None));
    assert!(steps(&forwarded)[2].contains("Service data/db"));
    assert_dropped(&trace(&view, "10.96.0.8:5432", no_route), "route", "no_route");

    view.blockers.push(fixtures::blocker(Family::V4, "FORWARD"));
    assert_dropped(&trace(&view, "10.96.0.7:5432", no_route), "firewall", "firewall");
}

#[test]
fn a_forwarding_chain_stops_only_forwarded_packets_of_its_family() {
    let mut view = healthy();
    view.blockers.push(fixtures::blocker(Family::V6, "FORWARD"));
    assert_arrives_from(&trace(&view, SERVER, |_| {}), "192.0.2.1");
    view.blockers.push(fixtures::blocker(Family::V4, "FORWARD"));
    assert_dropped(&trace(&view, SERVER, |_| {}), "firewall", "firewall");
    let local = trace(&view, "192.0.2.1:80", |found| found.next_hop = Ok(NextHop::Local));
    assert_arrives_from(&local, "10.8.0.2");
}

#[test]
fn another_peer_is_reached_only_in_the_same_network_and_without_isolation() {
    let mut view = healthy();
    view.topology.links.push(fixtures::wireguard_link(DEVICE + 1, "other"));
    let to_peer = |index, flags: Option<u32>| {
        trace(&view, "10.8.0.3:80", |found| {
            found.next_hop = Ok(NextHop::Device { index, router: None });
            found.receiver =
                flags.map(|flags| PeerEntry { flags, device: index, ..PeerEntry::default() });
        })
    };
    assert_arrives_from(&to_peer(DEVICE, Some(0)), "10.8.0.2");
    assert_dropped(&to_peer(DEVICE, None), "tunnel", "no_route");
    assert_dropped(&to_peer(DEVICE, Some(flag::ISOLATED)), "tunnel", "isolated");
    assert_dropped(&to_peer(DEVICE + 1, Some(0)), "tunnel", "other_network");
}

#[test]
fn a_peer_keeps_its_address_without_masquerade_or_towards_an_excluded_range() {
    for (flags, is_in_range, source) in [
        (flag::UNMASQUERADED, false, "10.8.0.2"),
        (flag::HAS_EXCLUDED_RANGES, true, "10.8.0.2"),
        (flag::HAS_EXCLUDED_RANGES, false, "192.0.2.1"),
        (0, true, "192.0.2.1"),
    ] {
        let trace = trace(&healthy(), SERVER, |found| {
            (found.sender.flags, found.is_in_excluded_range) = (flags, is_in_range)
        });
        assert_arrives_from(&trace, source);
    }
}

#[test]
fn only_a_translated_packet_needs_a_node_address_and_room_in_the_quota() {
    let view = healthy();
    let no_address = trace(&view, SERVER, |found| found.nat_address = None);
    assert_dropped(&no_address, "source", "no_source_address");
    assert_dropped(&trace(&view, SERVER, |found| found.open_flows = 100), "source", "over_quota");
    let untranslated = trace(&view, SERVER, |found| {
        (found.nat_address, found.open_flows, found.sender.flags) = (None, 100, flag::UNMASQUERADED)
    });
    assert_arrives_from(&untranslated, "10.8.0.2");
}

#[test]
fn a_packet_for_a_peer_that_may_not_answer_is_dropped() {
    let found = trace(&healthy(), "10.8.0.3:80", |lookups| {
        lookups.next_hop = Ok(NextHop::Device { index: DEVICE, router: None });
        (lookups.receiver, lookups.receiver_may_answer) = (Some(lookups.sender), false);
    });
    assert_dropped(&found, "tunnel", "policy_inbound");
}

#[test]
fn a_service_without_that_port_or_without_an_endpoint_stops_a_packet() {
    let mut view = healthy();
    let services = [(ObjectId::new("data", "db"), vec![ip("10.96.0.7")])];
    fixtures::admitted(&mut view).network.services = Arc::new(services.into());
    let to_service = |to, has_endpoint| {
        let ports = [("TCP".to_owned(), 5432)].into();
        trace(&view, to, |lookups| lookups.service = Some(ServiceFacts { has_endpoint, ports }))
    };
    assert_eq!(to_service("10.96.0.7:5432", true).verdict, Verdict::Forwarded);
    assert_dropped(&to_service("10.96.0.7:5432", false), "service", "no_endpoint");
    assert_dropped(&to_service("10.96.0.7:80", true), "service", "no_such_port");
}
