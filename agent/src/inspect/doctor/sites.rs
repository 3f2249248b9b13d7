//! Checks of sites and names: dialling, cluster routes, the DNS server, rules by name, and what is left
//! of an imported server.

use netlink_packet_route::link::InfoKind;
use wgnode_core::desired::{Member, Network};
use wgnode_core::pool::overlaps;

use super::checks::Checks;
use crate::inspect::model::{PeerState, PeerStatus};
use crate::inspect::view::{NodeView, Peer};
use crate::node::SiteReport;
use crate::node::dial::DialState;
use crate::node::dns::DnsHealth;
use crate::text::count;

pub fn of_network(
    view: &NodeView,
    network: &Network,
    dns: Option<&DnsHealth>,
    checks: &mut Checks,
) {
    let report = view.sites.get(&network.id).cloned().unwrap_or_default();
    former_server(view, network, checks);
    names(network, &report, &dns.cloned().unwrap_or_default(), checks);
    cluster_routes(view, network, &report, checks);
    for (peer, state) in &report.dials {
        if let DialState::Failed(cause) = state {
            let cause = format!("WireguardPeer {peer} is not dialled: {cause}");
            checks.broken("endpoint", cause, "correct its spec.endpoint");
        }
    }
}

/// wg-quick's device is the kernel's, or a TUN device of wireguard-go.
fn former_server(view: &NodeView, network: &Network, checks: &mut Checks) {
    let topology = &view.topology;
    let has_pool = |index| {
        let mut subnets = topology.addresses_on(index).map(|address| address.subnet);
        subnets
            .any(|subnet| network.settings.pools.iter().any(|pool| overlaps(pool.prefix(), subnet)))
    };
    let tunnels = topology
        .links
        .iter()
        .filter(|link| matches!(link.kind, Some(InfoKind::Wireguard | InfoKind::Tun)));
    for link in tunnels.filter(|link| !link.is_ours() && has_pool(link.index)) {
        let fix =
            format!("if it was imported, stop it: systemctl disable --now wg-quick@{}", link.name);
        checks.broken("import", format!("the tunnel {} has this pool too", link.name), fix);
    }
}

fn names(
    Network { settings, .. }: &Network,
    report: &SiteReport,
    dns: &DnsHealth,
    checks: &mut Checks,
) {
    if let Some(cause) = &report.dns {
        checks.broken("names", cause, "change what the message names");
    }
    if let (Some(cause), Some(_)) = (&dns.upstream, &settings.peer_domain) {
        let cause = format!("the last query that was passed on has failed: {cause}");
        checks.broken("names", cause, "set spec.dns to servers that this node reaches");
    }
    if let Some(domain) = &settings.peer_domain {
        checks.otherwise_ok("names", format!("the gateway answers for {domain}"));
    }
    for (name, cause) in &dns.unresolved {
        let cause = format!("a rule names {name}, which the gateway cannot resolve: {cause}");
        checks.warning(
            "hosts",
            cause,
            "correct the name, or set spec.dns to a server that knows it",
        );
    }
    if let Some(cause) = &dns.opening {
        checks.broken("hosts", cause, "narrow the wildcards, or name busy domains by prefix");
    }
    let mut hosts = settings.policies.rules().filter_map(|rule| rule.host.as_ref());
    if let Some(wildcard) = hosts.find(|host| host.is_wildcard() && settings.peer_domain.is_none())
    {
        checks.broken(
            "hosts",
            format!("the rule for {wildcard} opens nothing"),
            "set spec.peerDomain",
        );
    }
}

fn cluster_routes(view: &NodeView, network: &Network, report: &SiteReport, checks: &mut Checks) {
    const CHECK: &str = "cluster-routes";
    let Some(desired) = view.desired.as_ref().filter(|_| network.settings.cluster_routes) else {
        return;
    };
    let published = desired.cluster_routes.get(&network.id).map_or(&[][..], Vec::as_slice);
    let pools = network.settings.pools.iter().map(|pool| pool.prefix());
    let mut wanted =
        pools.chain(network.members().flat_map(|member| member.routes.iter().copied()));
    match (&report.cluster_routes, wanted.find(|prefix| !published.contains(prefix))) {
        _ if desired.nodes.is_empty() => {}
        (Some(cause), _) => checks.broken(CHECK, cause, "change what the message names"),
        (None, Some(prefix)) => {
            let fix = "see the Wireguard's status; the chart's clusterRouteRanges must cover it";
            checks.warning(CHECK, format!("the nodes do not route {prefix}"), fix);
        }
        (None, None) => checks.ok(CHECK, "its pools and routes are published to every node"),
    }
}

pub fn of_peer(view: &NodeView, peer: Peer<'_>, status: &PeerStatus, checks: &mut Checks) {
    let Ok(member) = peer.entry else { return };
    let state = view.sites.get(&peer.network.id).and_then(|report| report.dials.get(peer.name));
    match (state, &member.endpoint) {
        (Some(DialState::Dialling(address)), _) if status.state == PeerState::Connected => {
            checks.ok("endpoint", format!("dialled at {address}"));
        }
        (Some(DialState::Dialling(address)), _) => {
            let fix = format!(
                "open that UDP port there, and give it `wgnode config {} --site`",
                peer.id()
            );
            checks.broken(
                "endpoint",
                format!("it is dialled at {address}, and does not answer"),
                fix,
            );
        }
        (Some(DialState::Resolving), Some(endpoint)) => {
            checks.warning(
                "endpoint",
                format!("{} is still being resolved", endpoint.host),
                "see this node's DNS",
            );
        }
        (Some(DialState::Standby), _) => checks.ok("endpoint", "another gateway dials it"),
        _ => {}
    }
    site(peer.network, member, checks);
}

/// A router takes packets only from its AllowedIPs.
fn site(network: &Network, member: &Member, checks: &mut Checks) {
    let is_own_family = |address: &std::net::IpAddr| {
        member.routes.iter().any(|route| route.is_ipv4() == address.is_ipv4())
    };
    let mut gateways = network.settings.gateways().filter(is_own_family);
    match gateways.find(|gateway| !network.is_tunnelled(member, *gateway)) {
        Some(gateway) => {
            let cause =
                format!("its AllowedIPs leave out {gateway}, so the gateway cannot reach its site");
            checks.warning("site", cause, "add the pool to spec.allowedIPs");
        }
        None if member.routes.is_empty() => {}
        None => checks.ok("site", format!("it has {}", count(member.routes.len(), "route"))),
    }
}
