//! Checks of one peer, in the order in which its packets would fail.

use std::net::IpAddr;

use anyhow::{Context, Result};
use jiff::Timestamp;
use wgnode_abi::Counter;
use wgnode_core::desired::Member;
use wgnode_core::policy::Protocol;
use wgnode_core::pool::Family;

use super::{Checks, RECENT_SECONDS};
use crate::inspect::model::{
    Drops, Flow, FlowState, GatewayStatus, PeerState, PeerStatus, Verdict,
};
use crate::inspect::names::Found;
use crate::inspect::{Inspection, PeerName, Transport, flows, trace};

pub(super) async fn check(
    inspection: &Inspection,
    name: &PeerName,
    status: &GatewayStatus,
    dropped: &[Drops],
    checks: &mut Checks,
) -> Result<()> {
    let peer = inspection.find(name)?;
    let status = status
        .networks
        .iter()
        .flat_map(|network| &network.peers)
        .next()
        .context("the peer has gone")?;
    let (checks, message) = (
        checks.about(format!("WireguardPeer {} on {}", peer.id(), inspection.node)),
        status.message.as_deref().unwrap_or_default(),
    );
    match status.state {
        PeerState::Disabled => checks.broken("disabled", "it is disabled", "remove spec.disabled"),
        PeerState::Expired => checks.broken("expired", message, "move or remove spec.expiresAt"),
        PeerState::Refused => checks.broken(
            "refused",
            format!("it is not served: {message}"),
            "change what the message names",
        ),
        PeerState::Connected | PeerState::Idle => {}
    }
    let (Ok(member), PeerState::Connected | PeerState::Idle) = (peer.entry, status.state) else {
        return Ok(());
    };
    handshake(peer, member, status, checks);

    for drops in dropped.iter().filter(|drops| drops.peer == Some(peer.id())) {
        explain(inspection, peer, member, drops, checks);
    }
    checks.or_ok(
        "policy",
        format!("nothing was rejected in the last {} minutes", RECENT_SECONDS / 60),
    );

    let mut flows = flows::flows(inspection, Some(name))?;
    flows.retain(|flow| flow.idle_seconds < RECENT_SECONDS);
    replies(peer, &flows, checks);
    for server in peer.network.dns_servers(member) {
        dns(inspection, peer, member, server, &flows, checks).await?;
    }
    checks.or_ok("dns", "nothing is known against its servers");
    Ok(())
}

fn handshake(peer: Found<'_>, member: &Member, status: &PeerStatus, checks: &mut Checks) {
    let again = format!("give the client the output of `wgnode config {}`", peer.id());
    let settings = &peer.network.settings;
    let endpoint = settings
        .endpoint_host
        .as_ref()
        .map(|host| host.with_port(settings.endpoint_port.unwrap_or_default()));
    let reach = format!(
        "see that the client is up and reaches {}; if it does, {again}",
        endpoint.as_deref().unwrap_or("its endpoint")
    );
    let ago = status.last_handshake.map(|time| Timestamp::now().duration_since(time).as_secs());
    match (ago, status.endpoint) {
        _ if member.is_outdated => checks.broken("outdated", "a key has changed, and the client has not connected with the new ones", again),
        (None, Some(from)) => checks.broken(
            "handshake",
            format!("it starts handshakes from {from} and completes none: its preshared key differs, or our answers do not reach it"),
            again,
        ),
        (None, None) => checks.broken("handshake", "it has never made a handshake with this gateway", reach),
        (Some(ago), _) if status.state == PeerState::Idle => {
            checks.warning("handshake", format!("its last handshake was {ago} s ago, so it is off or idle"), reach);
        }
        (Some(ago), _) => checks.ok("handshake", format!("{ago} s ago")),
    }
}

fn explain(
    inspection: &Inspection,
    peer: Found<'_>,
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
            let known = [("tcp", Protocol::Tcp), ("udp", Protocol::Udp), ("icmp", Protocol::Icmp)];
            let protocol =
                known.into_iter().find(|(name, _)| name == protocol).map(|(_, protocol)| protocol);
            let rule =
                peer.network.deciding_rule(member, destination.ip(), protocol, destination.port());
            // The rules may have been mended since.
            if peer.network.rules_for(member).is_some_and(|rules| {
                !rules
                    .iter()
                    .find(|rule| rule.matches(destination.ip(), protocol, destination.port()))
                    .is_some_and(|rule| rule.accept)
            }) {
                checks.broken(
                    "policy",
                    format!("{seen}: rejected by {rule}"),
                    "if it should get there, put a rule that accepts it first",
                );
            }
        }
        Counter::UploadLimit => checks.warning("limit", cause, "raise spec.uploadSpeed"),
        Counter::DownloadLimit => checks.warning("limit", cause, "raise spec.downloadSpeed"),
        Counter::OverQuota => {
            let fix = format!(
                "see `wgnode flows {}`, or raise --flows-per-peer from {}",
                peer.id(),
                inspection.snapshot.options.flows_per_peer
            );
            checks.broken("quota", cause, fix);
        }
        Counter::NoFreePort => checks.broken(
            "quota",
            cause,
            "reuse connections, or exclude that destination from masquerade",
        ),
        // Every laptop sends these into its tunnel.
        Counter::ClosedAddress if is_chatter(destination.ip()) => {}
        Counter::ClosedAddress => {
            checks.warning("closed", cause, "use another address: no setting opens this one")
        }
        Counter::ClosedRange => {
            checks.broken("closed", cause, "change --closed-ranges or --close-nodes")
        }
        Counter::Isolated => {
            checks.warning("isolation", cause, "remove spec.peerIsolation if peers should meet")
        }
        Counter::OtherNetwork => {
            checks.warning("isolation", cause, "put both peers in one network")
        }
        Counter::UnsupportedProtocol => checks.broken(
            "protocol",
            cause,
            "put that destination in spec.masquerade.exclude, and route the pool back",
        ),
        Counter::NoSourceAddress => checks.broken(
            "source",
            cause,
            "give the node such an address, or remove that family's pool",
        ),
        Counter::Malformed | Counter::RewriteFailed => checks.warning(
            "packets",
            cause,
            "if these are ordinary packets, report it with `wgnode bundle`",
        ),
        // The node's checks have the table, and late answers are no fault.
        _ => {}
    }
}

fn is_chatter(to: IpAddr) -> bool {
    to.is_multicast() || matches!(to, IpAddr::V4(to) if to.is_broadcast())
}

/// The flows that have waited for an answer from a host that has answered none.
fn silent(flows: &[Flow]) -> impl Iterator<Item = &Flow> {
    let answered: std::collections::HashSet<_> = flows
        .iter()
        .filter(|flow| flow.state != FlowState::Unanswered)
        .map(|flow| flow.destination)
        .collect();
    flows.iter().filter(move |flow| !answered.contains(&flow.destination))
}

fn replies(peer: Found<'_>, flows: &[Flow], checks: &mut Checks) {
    let waiting: Vec<&Flow> = silent(flows).filter(|flow| flow.destination.port() != 53).collect();
    let Some(flow) = waiting.iter().min_by_key(|flow| flow.idle_seconds) else {
        return checks.ok(
            "replies",
            format!("{} recent flows through the NAT, none of them waiting", flows.len()),
        );
    };
    let Flow { protocol, destination, translated, .. } = flow;
    let cause = format!(
        "{} of its {} flows got no reply, such as {protocol} to {destination}",
        waiting.len(),
        flows.len()
    );
    let fix = format!(
        "see that the host is up and accepts {}; `wgnode trace {} {destination}` shows the way",
        translated.ip(),
        peer.id()
    );
    match waiting.len() == flows.len() {
        true => checks.broken("replies", cause, fix),
        false => checks.warning("replies", cause, fix),
    }
}

async fn dns(
    inspection: &Inspection,
    peer: Found<'_>,
    member: &Member,
    server: IpAddr,
    flows: &[Flow],
    checks: &mut Checks,
) -> Result<()> {
    let is_private = match server {
        IpAddr::V4(server) => server.is_private(),
        IpAddr::V6(server) => server.is_unique_local(),
    };
    if !peer.network.is_tunnelled(member, server) {
        if is_private {
            checks.broken(
                "dns",
                format!("its DNS server {server} is outside its AllowedIPs"),
                format!("add {server} to spec.allowedIPs"),
            );
        }
        return Ok(());
    }
    let way = trace::trace(inspection, peer, server, 53, Transport::Udp).await?;
    let is_family_missing =
        !member.addresses.iter().any(|address| Family::of(*address) == Family::of(server));
    match way.steps.last().filter(|_| way.verdict != Verdict::Forwarded) {
        Some(_) if is_family_missing => checks.broken(
            "dns",
            format!("it has no address of the family of its DNS server {server}"),
            "set spec.dns",
        ),
        Some(step) if ["route", "guard", "tunnel"].contains(&step.stage.as_str()) => {
            checks.broken(
                "dns",
                format!("its DNS server {server} cannot be reached: {}", step.detail),
                "set spec.dns to one that the gateway reaches",
            );
        }
        _ if silent(flows).any(|flow| flow.destination == (server, 53).into()) => {
            checks.broken(
                "dns",
                format!("its DNS server {server} has answered none of its queries"),
                "mend that server, or set spec.dns",
            );
        }
        _ => {}
    }
    Ok(())
}
