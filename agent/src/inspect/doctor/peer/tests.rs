use std::sync::Arc;

use jiff::SignedDuration;
use serde_json::{Value, json};
use wgnode_api::ObjectId;
use wgnode_core::desired::{Absence, Entry};

use super::*;
use crate::inspect::fixtures::{self, alice, assert_finds, assert_healthy, drops, ip};
use crate::inspect::model::Level::{Broken, Warning};
use crate::inspect::model::{Finding, Step};

const SERVER: &str = "192.0.2.2:7";

/// All that the checks read. It starts with alice connected and nothing wrong.
struct Case {
    view: NodeView,
    status: PeerStatus,
    drops: Vec<Drops>,
    facts: PeerFacts,
}

impl Case {
    fn of(view: NodeView) -> Self {
        let status = fixtures::status(&view).networks.remove(0).peers.remove(0);
        Self { view, status, drops: Vec::new(), facts: PeerFacts::healthy() }
    }

    fn new(network_spec: Value, peer_spec: Value) -> Self {
        Self::of(fixtures::view(network_spec, peer_spec))
    }

    fn healthy() -> Self {
        Self::new(json!({}), json!({}))
    }

    fn with_entry(change: impl FnOnce(&mut Entry)) -> Self {
        let mut view = Self::healthy().view;
        change(fixtures::admitted(&mut view).network.peers.get_mut("alice").unwrap());
        Self::of(view)
    }

    fn dropped(mut self, drops: Drops) -> Self {
        self.drops.push(drops);
        self
    }

    fn flow(mut self, to: &str, state: FlowState, idle_seconds: u64) -> Self {
        self.facts.flows.push(Flow {
            peer: alice(&self.view).id(),
            protocol: "udp".to_owned(),
            source: "10.8.0.2:4000".parse().unwrap(),
            destination: to.parse().unwrap(),
            translated: "192.0.2.1:12000".parse().unwrap(),
            state,
            idle_seconds,
            direct: false,
        });
        self
    }

    /// Adds a DNS server, and the verdict and the last stage of a query to it.
    fn dns(mut self, server: &str, verdict: Verdict, stage: &str) -> Self {
        self.facts.dns_traces.push(Trace {
            host: None,
            policy: None,
            node: self.view.node.clone(),
            peer: alice(&self.view).id(),
            protocol: "udp".to_owned(),
            destination: (ip(server), 53).into(),
            verdict,
            reason: None,
            rule: None,
            device: None,
            source: None,
            steps: vec![Step { stage: stage.to_owned(), detail: "the detail".to_owned() }],
        });
        self
    }

    fn findings(&self) -> Vec<Finding> {
        let mut checks = Checks::default();
        check(&self.view, alice(&self.view), &self.status, &self.drops, &self.facts, &mut checks);
        checks.findings
    }
}

#[test]
fn a_peer_that_is_not_served_gets_that_one_finding() {
    for (absence, check, cause, fix) in [
        (Absence::Disabled, "disabled", "it is disabled", "spec.disabled"),
        (Absence::Expired(fixtures::now()), "expired", "expired at 2030-01-01", "spec.expiresAt"),
        (Absence::Refused("bad route".into()), "refused", "not served: bad route", "the message"),
    ] {
        let found = Case::with_entry(|entry| *entry = Err(absence)).findings();
        assert_finds(&found, Broken, check, cause, fix);
        assert_eq!(found.len(), 1);
    }
}

#[test]
fn a_peer_that_only_this_node_refuses_is_not_checked_further() {
    let mut view = Case::healthy().view;
    fixtures::report(&mut view).refused.insert("alice".into(), "too many rules".into());
    assert_finds(&Case::of(view).findings(), Broken, "refused", "too many rules", "the message");
}

#[test]
fn a_client_that_was_never_heard_from_is_told_which_endpoint_to_reach() {
    let spec = json!({"externalAddress": "vpn.example.com", "externalPort": 5000});
    let mut case = Case::new(spec, json!({}));
    (case.status.state, case.status.last_handshake) = (PeerState::Idle, None);
    assert_finds(&case.findings(), Broken, "handshake", "never made", "vpn.example.com:5000");
}

#[test]
fn an_endpoint_without_a_handshake_points_at_the_preshared_key() {
    let mut case = Case::healthy();
    (case.status.state, case.status.last_handshake) = (PeerState::Idle, None);
    case.status.endpoint = "198.51.100.2:4000".parse().ok();
    let fix = "wgnode config default/alice";
    assert_finds(&case.findings(), Broken, "handshake", "preshared key differs", fix);
}

#[test]
fn an_old_handshake_is_only_a_warning() {
    let mut case = Case::healthy();
    assert_eq!(case.findings()[0].cause, "10 s ago");
    case.status.state = PeerState::Idle;
    case.facts.now += SignedDuration::from_secs(600);
    assert_finds(&case.findings(), Warning, "handshake", "610 s ago", "reaches its endpoint");
}

#[test]
fn a_rotated_key_is_broken_even_with_a_recent_handshake() {
    let case = Case::with_entry(|entry| Arc::make_mut(entry.as_mut().unwrap()).is_outdated = true);
    assert_finds(&case.findings(), Broken, "outdated", "a key has changed", "wgnode config");
}

#[test]
fn a_rejection_is_no_fault_and_names_the_rule_of_the_peer_or_of_the_network() {
    let tcp = json!({"action": "Accept", "protocol": "TCP"});
    let own = json!({"egressNetworkPolicies": [tcp, {"action": "Reject", "to": {"port": 7}}]});
    let found = Case::new(json!({}), own).dropped(drops(Counter::Policy, SERVER)).findings();
    let cause = "4 dropped, the last 5 s ago, udp from 10.8.0.2:4000 to 192.0.2.2:7: rejected by \
                 the peer's spec.egressNetworkPolicies[1] (reject to anywhere port 7)";
    assert_finds(&found, Warning, "policy", cause, "a rule that accepts it");

    let case = Case::new(json!({"egressNetworkPolicies": [tcp]}), json!({}));
    let found = case.dropped(drops(Counter::Policy, SERVER)).findings();
    assert_finds(&found, Warning, "policy", "none of the Wireguard's", "a rule that accepts it");
}

#[test]
fn a_rejection_that_the_current_rules_would_not_repeat_is_not_reported() {
    let udp = json!({"egressNetworkPolicies": [{"action": "Accept", "protocol": "UDP"}]});
    for spec in [json!({}), udp] {
        let case = Case::new(json!({}), spec).dropped(drops(Counter::Policy, SERVER));
        assert_healthy(&case.findings());
    }
}

#[test]
fn each_drop_reason_has_its_level_and_its_fix() {
    for &reason in Counter::ALL.iter().filter(|reason| reason.is_drop()) {
        let found = Case::healthy().dropped(drops(reason, SERVER)).findings();
        let (level, check, fix) = match reason {
            Counter::UploadLimit => (Warning, "limit", "spec.uploadSpeed"),
            Counter::DownloadLimit => (Warning, "limit", "spec.downloadSpeed"),
            Counter::DnsLimit => (Warning, "dns", "--dns-queries-per-peer"),
            Counter::OverQuota => (Broken, "quota", "--flows-per-peer from 100"),
            Counter::NoFreePort => (Broken, "quota", "reuse connections"),
            Counter::ClosedAddress => (Warning, "closed", "another address"),
            Counter::ClosedRange => (Warning, "closed", "--closed-ranges"),
            Counter::PolicyInbound => (Warning, "policy", "accepts the sender"),
            Counter::Isolated => (Warning, "isolation", "spec.peerIsolation"),
            Counter::OtherNetwork => (Warning, "isolation", "one network"),
            Counter::UnsupportedProtocol => (Broken, "protocol", "spec.masquerade.exclude"),
            Counter::NoSourceAddress => (Broken, "source", "give the node"),
            Counter::Malformed | Counter::RewriteFailed => (Warning, "packets", "wgnode bundle"),
            _ => {
                assert_healthy(&found);
                continue;
            }
        };
        assert_finds(&found, level, check, reason.meaning(), fix);
    }
}

#[test]
fn old_drops_drops_of_other_peers_and_dropped_multicast_are_ignored() {
    let quota = drops(Counter::OverQuota, SERVER);
    for harmless in [
        Drops { seconds_ago: 300, ..quota.clone() },
        Drops { peer: Some(ObjectId::new("other", "alice")), ..quota.clone() },
        Drops { peer: None, ..quota },
        drops(Counter::ClosedAddress, "224.0.0.251:5353"),
        drops(Counter::ClosedAddress, "255.255.255.255:67"),
        drops(Counter::ClosedAddress, "[ff02::fb]:5353"),
    ] {
        assert_healthy(&Case::healthy().dropped(harmless).findings());
    }
}

#[test]
fn missing_replies_are_broken_if_no_flow_has_any_and_otherwise_a_warning() {
    let case = Case::healthy().flow("192.0.2.9:80", FlowState::Unanswered, 20).flow(
        SERVER,
        FlowState::Unanswered,
        3,
    );
    let cause = "2 of its 2 flows got no reply, such as udp to 192.0.2.2:7";
    assert_finds(&case.findings(), Broken, "replies", cause, "accepts 192.0.2.1;");
    let case = case.flow("192.0.2.2:8", FlowState::Open, 0);
    assert_finds(&case.findings(), Warning, "replies", "2 of its 3 flows", "wgnode trace");
}

#[test]
fn an_unanswered_flow_is_no_symptom_if_it_is_old_or_its_server_answered_another() {
    assert_healthy(&Case::healthy().flow(SERVER, FlowState::Unanswered, 300).findings());
    for state in [FlowState::Open, FlowState::Closed] {
        let case = Case::healthy().flow(SERVER, FlowState::Unanswered, 0).flow(SERVER, state, 9);
        assert_healthy(&case.findings());
    }
}

#[test]
fn a_dns_server_outside_allowed_ips_is_broken_only_if_it_is_private() {
    let with = |server| {
        let case = Case::new(json!({}), json!({"allowedIPs": "192.0.2.0/24"}));
        case.dns(server, Verdict::Dropped, "route").findings()
    };
    for server in ["10.96.0.10", "fd00::10"] {
        assert_finds(&with(server), Broken, "dns", "outside its AllowedIPs", server);
    }
    assert_healthy(&with("203.0.113.53"));
}

#[test]
fn a_dns_server_that_the_gateway_cannot_reach_is_broken_unless_another_check_has_the_cause() {
    let stopped = |server, stage| Case::healthy().dns(server, Verdict::Dropped, stage).findings();
    for stage in ["route", "guard", "tunnel"] {
        let cause = "10.96.0.10 cannot be reached: the detail";
        assert_finds(&stopped("10.96.0.10", stage), Broken, "dns", cause, "spec.dns");
    }
    assert_finds(&stopped("fd00::10", "peer"), Broken, "dns", "of the family", "spec.dns");
    assert_healthy(&stopped("10.96.0.10", "firewall"));
    assert_healthy(&Case::healthy().dns("10.8.0.1", Verdict::Forwarded, "route").findings());
}

#[test]
fn a_site_needs_the_networks_dns_server_only_once_it_asks() {
    let site = |verdict, stage| {
        let case = Case::with_entry(|entry| {
            let member = Arc::make_mut(entry.as_mut().unwrap());
            member.routes = vec!["172.16.5.0/24".parse().unwrap()];
        });
        case.dns("10.96.0.10", verdict, stage)
    };
    assert_healthy(&site(Verdict::Dropped, "route").findings());
    let asking = site(Verdict::Forwarded, "source").flow("10.96.0.10:53", FlowState::Unanswered, 5);
    assert_finds(&asking.findings(), Broken, "dns", "has answered none", "spec.dns");
}

#[test]
fn a_dns_server_is_broken_until_it_answers_one_query() {
    let case = Case::healthy()
        .dns("10.96.0.10", Verdict::Forwarded, "source")
        .dns("10.96.0.11", Verdict::Forwarded, "source")
        .flow("10.96.0.11:53", FlowState::Unanswered, 1);
    assert_finds(&case.findings(), Broken, "dns", "10.96.0.11 has answered none", "spec.dns");
    assert_healthy(&case.flow("10.96.0.11:53", FlowState::Open, 9).findings());
}
