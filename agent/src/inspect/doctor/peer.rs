//! Checks of one peer, in the order in which its traffic would fail: handshake, drops, replies, DNS.

use std::collections::HashSet;
use std::net::IpAddr;

use jiff::Timestamp;
use wgnode_abi::Counter;
use wgnode_core::desired::Member;
use wgnode_core::policy::{Decision, Protocol};
use wgnode_core::pool::Family;

use super::checks::Checks;
use super::facts::{PeerFacts, RECENT_SECONDS};
use crate::inspect::model::{Drops, Flow, FlowState, PeerState, PeerStatus, Trace, Verdict};
use crate::inspect::view::{NodeView, Peer};

/// `drops` may hold those of other peers too.
pub fn check(
    view: &NodeView,
    peer: Peer<'_>,
    status: &PeerStatus,
    drops: &[Drops],
    facts: &PeerFacts,
    checks: &mut Checks,
) {
    let message = status.message.as_deref().unwrap_or_default();
    let member = match (status.state, peer.entry) {
        (PeerState::Connected | PeerState::Idle, Ok(member)) => member,
        (PeerState::Disabled, _) => {
            return checks.broken("disabled", "it is disabled", "remove spec.disabled");
        }
        (PeerState::Expired, _) => {
            return checks.broken("expired", message, "move or remove spec.expiresAt");
        }
        _ => {
            let cause = format!("it is not served: {message}");
            return checks.broken("refused", cause, "change what the message names");
        }
    };
    handshake(peer, member, status, facts.now, checks);

    let id = Some(peer.id());
    for drops in drops.iter().filter(|drops| drops.peer == id && drops.seconds_ago < RECENT_SECONDS)
    {
        explain_drops(view, peer, member, drops, checks);
    }
    let minutes = RECENT_SECONDS / 60;
    checks.otherwise_ok("policy", format!("nothing was rejected in the last {minutes} minutes"));

    for service in &facts.dead_services {
        let cause =
            format!("Service {service}, which its rules let it reach, has no ready endpoint");
        checks.warning("services", cause, "see that Service's pods");
    }

    let flows: Vec<&Flow> =
        facts.flows.iter().filter(|flow| flow.idle_seconds < RECENT_SECONDS).collect();
    let unanswered = unanswered(&flows);
    replies(peer, &unanswered, flows.len(), checks);
    for query in &facts.dns_traces {
        dns(peer, member, query, &unanswered, checks);
    }
    checks.otherwise_ok("dns", "nothing is known against its servers");
}

fn handshake(
    peer: Peer<'_>,
    member: &Member,
    status: &PeerStatus,
    now: Timestamp,
    checks: &mut Checks,
) {
    let new_config = format!("give the client the output of `wgnode config {}`", peer.id());
    let settings = &peer.network.settings;
    let endpoint = (settings.endpoint_host.as_ref())
        .map(|host| host.with_port(settings.endpoint_port.unwrap_or_default()));
    let check_client = format!(
        "see that the client is up and reaches {}; if it does, {new_config}",
        endpoint.as_deref().unwrap_or("its endpoint")
    );
    let ago = status.last_handshake.map(|time| now.duration_since(time).as_secs());
    match (ago, status.endpoint) {
        _ if member.is_outdated => {
            let cause = "a key has changed, and the client has not connected with the new ones";
            checks.broken("outdated", cause, new_config);
        }
        // WireGuard learns the endpoint from the first message of a handshake, and uses the
        // preshared key only in the second.
        (None, Some(from)) => {
            let cause = format!(
                "it starts handshakes from {from} and completes none: its preshared key differs, \
                 or our answers do not reach it"
            );
            checks.broken("handshake", cause, new_config);
        }
        (None, None) => {
            let cause = "it has never made a handshake with this gateway";
            checks.broken("handshake", cause, check_client);
        }
        (Some(ago), _) if status.state == PeerState::Idle => {
            let cause = format!("its last handshake was {ago} s ago, so it is off or idle");
            checks.warning("handshake", cause, check_client);
        }
        (Some(ago), _) => checks.ok("handshake", format!("{ago} s ago")),
    }
}

fn explain_drops(
    view: &NodeView,
    peer: Peer<'_>,
    member: &Member,
    drops: &Drops,
    checks: &mut Checks,
) {
    let Drops { count, seconds_ago, protocol, source, destination, meaning, .. } = drops;
    let Some(reason) = Counter::ALL.iter().find(|reason| reason.name() == drops.reason) else {
        return;
    };
    let seen = format!(
        "{count} dropped, the last {seconds_ago} s ago, {protocol} from {source} to {destination}"
    );
    let cause = format!("{seen}: {meaning}");
    match reason {
        Counter::Policy => {
            if let Some(Decision { rule, policy, .. }) = rejecting_rule(peer, member, drops) {
                let fix = match policy {
                    Some(_) => "if it should get there, change that policy or the peer's labels",
                    None if peer.network.written_lists(member).next().is_none() => {
                        "if it should get there, accept it in a WireguardPolicy that selects the peer"
                    }
                    None => "if it should get there, put a rule that accepts it first",
                };
                checks.warning("policy", format!("{seen}: rejected by {rule}"), fix);
            }
        }
        Counter::PolicyInbound => checks.warning(
            "policy",
            cause,
            "if it should arrive, add a rule that accepts the sender",
        ),
        Counter::UploadLimit => checks.warning("limit", cause, "raise spec.uploadSpeed"),
        Counter::DownloadLimit => checks.warning("limit", cause, "raise spec.downloadSpeed"),
        Counter::DnsLimit => {
            checks.warning("dns", cause, "find what asks so often, or raise --dns-queries-per-peer")
        }
        Counter::OverQuota => {
            let (id, quota) = (peer.id(), view.flows_per_peer);
            let fix = format!("see `wgnode flows {id}`, or raise --flows-per-peer from {quota}");
            checks.broken("quota", cause, fix);
        }
        Counter::NoFreePort => {
            let fix = "reuse connections, or exclude that destination from masquerade";
            checks.broken("quota", cause, fix);
        }
        // Every laptop sends mDNS, SSDP and the like into its tunnel, and misses none of it.
        Counter::ClosedAddress if is_multicast_or_broadcast(destination.ip()) => {}
        Counter::ClosedAddress => {
            checks.warning("closed", cause, "use another address: no setting opens this one")
        }
        Counter::ClosedRange => {
            checks.warning("closed", cause, "change --closed-ranges or --close-nodes")
        }
        Counter::Isolated => {
            checks.warning("isolation", cause, "remove spec.peerIsolation if peers should meet")
        }
        Counter::OtherNetwork => {
            checks.warning("isolation", cause, "put both peers in one network")
        }
        Counter::UnsupportedProtocol => {
            let fix = "put that destination in spec.masquerade.exclude, and route the pool back";
            checks.broken("protocol", cause, fix);
        }
        Counter::NoSourceAddress => {
            let fix = "give the node such an address, or remove that family's pool";
            checks.broken("source", cause, fix);
        }
        Counter::Malformed | Counter::RewriteFailed => {
            let fix = "if these are ordinary packets, report it with `wgnode bundle`";
            checks.warning("packets", cause, fix);
        }
        // The gateway's checks report a full NAT table. The other reasons are no fault of the peer's:
        // a reply that arrives after its flow has expired, for one.
        _ => {}
    }
}

/// The rule that rejects the last dropped packet. `None` if the rules have changed and now accept it.
fn rejecting_rule(peer: Peer<'_>, member: &Member, drops: &Drops) -> Option<Decision> {
    let protocol = match drops.protocol.as_str() {
        "tcp" => Some(Protocol::Tcp),
        "udp" => Some(Protocol::Udp),
        "icmp" => Some(Protocol::Icmp),
        _ => None,
    };
    let (to, port) = (drops.destination.ip(), drops.destination.port());
    Some(peer.network.decide(member, to, protocol, port)).filter(|decision| !decision.accepts)
}

fn is_multicast_or_broadcast(to: IpAddr) -> bool {
    to.is_multicast() || matches!(to, IpAddr::V4(to) if to.is_broadcast())
}

/// The flows to each address and port that has answered none of the peer's flows.
fn unanswered<'a>(flows: &[&'a Flow]) -> Vec<&'a Flow> {
    let answered: HashSet<_> = (flows.iter())
        .filter(|flow| flow.state != FlowState::Unanswered)
        .map(|flow| flow.destination)
        .collect();
    // A flow that is not translated was opened towards the peer.
    let own = flows.iter().copied().filter(|flow| flow.translated != flow.source);
    own.filter(|flow| !answered.contains(&flow.destination)).collect()
}

fn replies(peer: Peer<'_>, unanswered: &[&Flow], total: usize, checks: &mut Checks) {
    // Unanswered DNS queries have their own check.
    let waiting: Vec<_> = unanswered.iter().filter(|flow| flow.destination.port() != 53).collect();
    let Some(latest) = waiting.iter().min_by_key(|flow| flow.idle_seconds) else {
        let state = format!("{total} recent flows through the NAT, none of them waiting");
        return checks.ok("replies", state);
    };
    let Flow { protocol, destination, translated, .. } = latest;
    let cause = format!(
        "{} of its {total} flows got no reply, such as {protocol} to {destination}",
        waiting.len()
    );
    let fix = format!(
        "see that the host is up and accepts {}; `wgnode trace {} {destination}` shows the way",
        translated.ip(),
        peer.id()
    );
    match waiting.len() == total {
        true => checks.broken("replies", cause, fix),
        false => checks.warning("replies", cause, fix),
    }
}

/// `query` is the trace of a packet to one of the peer's DNS servers.
fn dns(peer: Peer<'_>, member: &Member, query: &Trace, unanswered: &[&Flow], checks: &mut Checks) {
    let server = query.destination.ip();
    let is_unanswered = unanswered.iter().any(|flow| flow.destination == query.destination);
    // A router's config names no DNS server, so the network's matters only once it is asked.
    if !member.routes.is_empty() && member.dns.is_none() && !is_unanswered {
        return;
    }
    if !peer.network.is_tunnelled(member, server) {
        // A client reaches a public server without the tunnel.
        let is_private = match server {
            IpAddr::V4(server) => server.is_private(),
            IpAddr::V6(server) => server.is_unique_local(),
        };
        if is_private {
            let cause = format!("its DNS server {server} is outside its AllowedIPs");
            checks.broken("dns", cause, format!("add {server} to spec.allowedIPs"));
        }
        return;
    }
    let has_family = member.addresses.iter().any(|own| Family::of(*own) == Family::of(server));
    match query.steps.last().filter(|_| query.verdict != Verdict::Forwarded) {
        Some(_) if !has_family => {
            let cause = format!("it has no address of the family of its DNS server {server}");
            checks.broken("dns", cause, "set spec.dns");
        }
        // A stop at any other stage has a check of its own, such as the firewall's.
        Some(stop) if ["route", "guard", "tunnel", "service"].contains(&stop.stage.as_str()) => {
            let cause = format!("its DNS server {server} cannot be reached: {}", stop.detail);
            checks.broken("dns", cause, "set spec.dns to one that the gateway reaches");
        }
        _ if is_unanswered => {
            let cause = format!("its DNS server {server} has answered none of its queries");
            checks.broken("dns", cause, "mend that server, or set spec.dns");
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests;
