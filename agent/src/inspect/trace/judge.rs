//! Decides a traced packet's fate from the results of its lookups. The stages come in the order in
//! which the eBPF programs and the kernel apply them.

use std::net::{IpAddr, SocketAddr};

use wgnode_abi::peer::{Purpose, flag, range};
use wgnode_abi::{Address, Counter, PeerEntry};
use wgnode_api::ObjectId;
use wgnode_core::desired::Member;
use wgnode_core::policy::Decision;
use wgnode_core::pool::Family;

use crate::inspect::model::{Step, Trace, Verdict};
use crate::inspect::question::Transport;
use crate::inspect::services::ServiceFacts;
use crate::inspect::view::{NodeView, Peer};
use crate::node::topology::{Link, NextHop};
use crate::node::uplinks::is_left_to_the_cni;
use crate::text::protocol_name;

#[derive(Clone, Copy)]
pub struct Packet {
    pub to: SocketAddr,
    pub transport: Transport,
}

impl Packet {
    /// `port` is ignored for ICMP.
    pub fn new(to: IpAddr, port: u16, transport: Transport) -> Self {
        Self { to: (to, if transport == Transport::Icmp { 0 } else { port }).into(), transport }
    }
}

/// What the eBPF maps and the routing table hold for one packet.
pub struct Lookups<A> {
    /// The entry under the packet's source address. If the maps have drifted, it is another peer's.
    pub sender: PeerEntry<A>,
    /// The node-wide [`range`] that the destination is in.
    pub closed_range: u32,
    /// The verdict of the compiled policy.
    pub policy_accepts: bool,
    /// The names that lead the peer to the destination.
    pub hosts: Vec<String>,
    /// The kernel's route for the packet, or its reason for having none.
    pub next_hop: Result<NextHop, String>,
    /// The entry under the destination address, if that is a peer's.
    pub receiver: Option<PeerEntry<A>>,
    /// Whether that peer's policy lets it answer.
    pub receiver_may_answer: bool,
    /// What the API server has of the Service at the destination, if it is known.
    pub service: Option<ServiceFacts>,
    /// Whether the destination is in the network's `masquerade.exclude`.
    pub is_in_excluded_range: bool,
    /// The source that the NAT gives the packet on its route. It is unspecified if it keeps its own.
    pub nat_address: Option<IpAddr>,
    pub open_flows: u64,
    pub flow_quota: u64,
}

/// The address from which the peer would send to `to`.
pub fn source_address(member: &Member, to: IpAddr) -> Option<IpAddr> {
    member.addresses.iter().copied().find(|own| Family::of(*own) == Family::of(to))
}

/// Why the destination is closed whatever the peer's policy says, if it is.
pub fn closed<A: Address>(
    peer: Peer<'_>,
    packet: Packet,
    sender: &PeerEntry<A>,
    closed_range: u32,
) -> Option<Counter> {
    let Packet { to, transport } = packet;
    let purpose = match transport {
        Transport::Icmp => Purpose::Icmp,
        _ if to.port() == 53 => Purpose::Dns,
        _ => Purpose::Other,
    };
    let (destination, alias) =
        (A::from_ip(to.ip())?, peer.bound.and_then(|bound| bound.admitted.alias));
    // Every gateway address is a reserved range, but a peer may ping its own gateway.
    let closed = if destination == sender.gateway { range::NONE } else { closed_range };
    if alias.is_some_and(|alias| alias.range.contains(to.ip()))
        || sender.is_kept_from(destination, purpose)
        || closed == range::RESERVED
    {
        return Some(Counter::ClosedAddress);
    }
    (closed == range::LISTED).then_some(Counter::ClosedRange)
}

/// Why a packet from one peer does not reach another, if it does not.
pub fn kept_apart<A: Address>(
    sender: &PeerEntry<A>,
    receiver: &PeerEntry<A>,
    may_answer: bool,
) -> Option<Counter> {
    if sender.device != receiver.device {
        Some(Counter::OtherNetwork)
    } else if receiver.has(flag::ISOLATED) {
        Some(Counter::Isolated)
    } else {
        (!may_answer).then_some(Counter::PolicyInbound)
    }
}

/// `lookups` is `None` if the maps have no entry for the peer's address.
pub fn judge<A: Address>(
    view: &NodeView,
    peer: Peer<'_>,
    packet: Packet,
    lookups: Option<Lookups<A>>,
) -> Trace {
    let trace = Trace {
        node: view.node.clone(),
        peer: peer.id(),
        protocol: protocol_name(packet.transport.number(packet.to.ip())),
        destination: packet.to,
        verdict: Verdict::Dropped,
        reason: None,
        rule: None,
        policy: None,
        host: None,
        device: None,
        source: None,
        steps: Vec::new(),
    };
    let mut tracer = Tracer { view, peer, packet, trace };
    if tracer.follow(lookups).is_ok() {
        tracer.trace.verdict = Verdict::Forwarded;
    }
    tracer.trace
}

/// The packet goes no further. The trace has the reason.
struct Stopped;

struct Tracer<'a> {
    view: &'a NodeView,
    peer: Peer<'a>,
    packet: Packet,
    trace: Trace,
}

impl Tracer<'_> {
    fn follow<A: Address>(&mut self, lookups: Option<Lookups<A>>) -> Result<(), Stopped> {
        let (Peer { entry, network, bound, .. }, to) = (self.peer, self.packet.to.ip());
        let member = entry.as_ref().map_err(|absence| {
            self.stop("peer", "not_served", format!("it is not on the gateway: {absence}"))
        })?;
        let bound = bound
            .ok_or_else(|| self.stop("peer", "not_served", "its network is not served here"))?;
        let own = source_address(member, to).ok_or_else(|| {
            self.stop("peer", "no_address", format!("it has no {} address", Family::of(to)))
        })?;
        let lookups = lookups
            .filter(|found| found.sender.device == bound.device)
            .filter(|found| found.sender.id == network.id_of(member))
            .ok_or_else(|| self.dropped("peer", Counter::UnknownPeer))?;
        self.step("peer", format!("{own} in Wireguard {}", network.id));
        if !network.is_tunnelled(member, to) {
            self.step(
                "client",
                "its config's AllowedIPs leave this destination out, so it would not use the tunnel",
            );
        }

        if let Some(reason) = closed(self.peer, self.packet, &lookups.sender, lookups.closed_range)
        {
            return Err(self.dropped("guard", reason));
        }
        self.policy(member, &lookups)?;

        // kube-proxy's DNAT comes before the route lookup, so the route to a cluster IP says nothing.
        if let Some((service, _)) = network.services.iter().find(|(_, ips)| ips.contains(&to)) {
            self.service(service, lookups.service.as_ref())?;
            let detail = format!(
                "kube-proxy leads it to an endpoint of Service {service}, which decides its route \
                 and source"
            );
            self.step("service", detail);
            return self.firewall();
        }
        self.route(own, &lookups)
    }

    fn service(&mut self, id: &ObjectId, facts: Option<&ServiceFacts>) -> Result<(), Stopped> {
        let Some(ServiceFacts { has_endpoint, ports }) = facts else { return Ok(()) };
        let (protocol, port) = (self.trace.protocol.to_uppercase(), self.packet.to.port());
        if !ports.contains(&(protocol.clone(), port.into())) {
            let what = if port == 0 {
                "answers no ping".to_owned()
            } else {
                format!("has no {protocol} port {port}")
            };
            return Err(self.stop("service", "no_such_port", format!("Service {id} {what}")));
        }
        match has_endpoint {
            true => Ok(()),
            false => Err(self.stop(
                "service",
                "no_endpoint",
                format!("Service {id} has no ready endpoint"),
            )),
        }
    }

    /// The verdict is that of the maps. The spec only supplies the name of the rule, and what
    /// a lookup of a host name would open.
    fn policy<A: Address>(&mut self, member: &Member, lookups: &Lookups<A>) -> Result<(), Stopped> {
        let Packet { to, transport } = self.packet;
        let (named, protocol) = ((to.ip(), &lookups.hosts[..]), Some(transport.protocol()));
        let Decision { rule, policy, host, accepts } =
            self.peer.network.decide_by_name(member, named, protocol, to.port());
        (self.trace.rule, self.trace.policy) = (Some(rule.clone()), policy);
        self.trace.host = host.filter(|_| accepts && lookups.sender.has(flag::HOST_RULES));
        if let Some(host) = &self.trace.host {
            self.step("host", format!("{} is an address of {host}", to.ip()));
        } else if !lookups.policy_accepts {
            self.trace.verdict = Verdict::Rejected;
            return Err(self.stop("policy", Counter::Policy.name(), format!("rejected by {rule}")));
        }
        self.step("policy", format!("accepted by {rule}"));
        for (direction, speed) in [("upload", member.upload), ("download", member.download)] {
            if let Some(bits) = speed.filter(|_| lookups.sender.has(flag::LIMITED)) {
                self.step("limit", format!("{direction} at most {} kb/s", bits.get() / 1000));
            }
        }
        Ok(())
    }

    fn route<A: Address>(&mut self, own: IpAddr, lookups: &Lookups<A>) -> Result<(), Stopped> {
        let (device, router) = match &lookups.next_hop {
            Ok(NextHop::Device { index, router }) => (*index, *router),
            Ok(NextHop::Local) => {
                self.trace.source = Some(self.peer.on_node(own));
                self.step("route", "it is for the gateway itself, whose firewall decides");
                return Ok(());
            }
            Err(error) => {
                let detail = format!("the node does not forward it: {error}");
                return Err(self.stop("route", "no_route", detail));
            }
        };
        // The device is unknown only if it was created after the links were listed.
        let link = self.view.topology.link(device).ok_or(Stopped)?;
        self.trace.device = Some(link.name.clone());
        let via = router.map(|router| format!(", via {router}")).unwrap_or_default();
        self.step("route", format!("by {}{via}", link.name));
        self.firewall()?;
        if link.is_ours() {
            self.tunnel(link, lookups)?;
        }
        self.source(own, link, lookups)
    }

    fn firewall(&mut self) -> Result<(), Stopped> {
        let family = Family::of(self.packet.to.ip());
        match self.view.blockers.iter().find(|blocker| blocker.covers(family)) {
            Some(blocker) => Err(self.stop("firewall", "firewall", blocker.forwarding_cause())),
            None => Ok(()),
        }
    }

    /// The packet is routed into `link`, one of wgnode's own WireGuard devices.
    fn tunnel<A: Address>(&mut self, link: &Link, lookups: &Lookups<A>) -> Result<(), Stopped> {
        match &lookups.receiver {
            None => Err(self.stop("tunnel", "no_route", "no peer has that address")),
            Some(_) if link.index != lookups.sender.device => {
                Err(self.dropped("tunnel", Counter::OtherNetwork))
            }
            Some(receiver) => kept_apart(&lookups.sender, receiver, lookups.receiver_may_answer)
                .map_or(Ok(()), |reason| Err(self.dropped("tunnel", reason))),
        }
    }

    /// Whether the NAT translates the packet as it leaves by `link`.
    fn source<A: Address>(
        &mut self,
        own: IpAddr,
        link: &Link,
        lookups: &Lookups<A>,
    ) -> Result<(), Stopped> {
        let sender = &lookups.sender;
        let is_excluded = sender.has(flag::HAS_EXCLUDED_RANGES) && lookups.is_in_excluded_range;
        let is_own_pod = is_left_to_the_cni(&self.view.topology, link)
            || lookups.nat_address.is_some_and(|address| address.is_unspecified());
        if link.is_ours() || sender.has(flag::UNMASQUERADED) || is_excluded || is_own_pod {
            self.trace.source = Some(own);
            self.step("source", format!("it keeps its address, {own}"));
            return Ok(());
        }
        let address =
            lookups.nat_address.ok_or_else(|| self.dropped("source", Counter::NoSourceAddress))?;
        if lookups.open_flows >= lookups.flow_quota {
            return Err(self.dropped("source", Counter::OverQuota));
        }
        self.trace.source = Some(address);
        self.step("source", format!("translated to {address}"));
        Ok(())
    }

    fn step(&mut self, stage: &str, detail: impl Into<String>) {
        self.trace.steps.push(Step { stage: stage.to_owned(), detail: detail.into() });
    }

    fn stop(&mut self, stage: &str, reason: &str, detail: impl Into<String>) -> Stopped {
        self.step(stage, detail);
        self.trace.reason = Some(reason.to_owned());
        Stopped
    }

    /// Stops with one of the reasons that the programs count.
    fn dropped(&mut self, stage: &str, reason: Counter) -> Stopped {
        self.stop(stage, reason.name(), format!("dropped: {}", reason.meaning()))
    }
}

#[cfg(test)]
mod tests;
