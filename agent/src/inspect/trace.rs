//! `trace`: follows a packet that is never sent, through the maps and the kernel's routes.

use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use wgnode_abi::flow::Tuple;
use wgnode_abi::peer::{Purpose, flag, range};
use wgnode_abi::{Counter, PeerEntry, V4, V6, protocol};
use wgnode_core::desired::Member;
use wgnode_core::policy::Protocol;
use wgnode_core::pool::Family;

use super::Inspection;
use super::model::{Step, Trace, Verdict};
use super::names::Found;
use crate::node::BoundNetwork;
use crate::node::datapath::HasMaps;
use crate::node::topology::{NextHop, next_hop};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
    Icmp,
}

impl Transport {
    pub fn protocol(self) -> Protocol {
        match self {
            Self::Tcp => Protocol::Tcp,
            Self::Udp => Protocol::Udp,
            Self::Icmp => Protocol::Icmp,
        }
    }

    fn number(self, to: IpAddr) -> u8 {
        match self {
            Self::Tcp => protocol::TCP,
            Self::Udp => protocol::UDP,
            Self::Icmp if to.is_ipv4() => protocol::ICMP,
            Self::Icmp => protocol::ICMPV6,
        }
    }
}

struct Walk<'a> {
    inspection: &'a Inspection,
    peer: Found<'a>,
    transport: Transport,
    trace: Trace,
}

pub(super) async fn trace(
    inspection: &Inspection,
    peer: Found<'_>,
    to: IpAddr,
    port: u16,
    transport: Transport,
) -> Result<Trace> {
    let trace = Trace {
        node: inspection.node.clone(),
        peer: peer.id(),
        protocol: super::names::protocol_name(transport.number(to).into()),
        destination: (to, if transport == Transport::Icmp { 0 } else { port }).into(),
        verdict: Verdict::Dropped,
        reason: None,
        rule: None,
        device: None,
        source: None,
        steps: Vec::new(),
    };
    let mut walk = Walk { inspection, peer, transport, trace };
    let arrived = match (peer.entry, peer.bound) {
        (Err(absence), _) => {
            walk.stop("peer", "not_served", format!("it is not on the gateway: {absence}"))
        }
        (_, None) => walk.stop("peer", "not_served", "its network is not served here".to_owned()),
        (Ok(member), Some(bound)) if to.is_ipv4() => walk.follow::<V4>(member, bound).await,
        (Ok(member), Some(bound)) => walk.follow::<V6>(member, bound).await,
    };
    if arrived.is_some() {
        walk.trace.verdict = Verdict::Forwarded;
    }
    Ok(walk.trace)
}

/// A method that returns `None` has ended the packet's way.
impl Walk<'_> {
    fn step(&mut self, stage: &str, detail: String) {
        self.trace.steps.push(Step { stage: stage.to_owned(), detail });
    }

    fn stop<T>(&mut self, stage: &str, reason: &str, detail: String) -> Option<T> {
        self.step(stage, detail);
        self.trace.reason = Some(reason.to_owned());
        None
    }

    fn drop_if(&mut self, is_dropped: bool, stage: &str, reason: Counter) -> Option<()> {
        if is_dropped {
            self.stop(stage, reason.name(), format!("dropped: {}", reason.meaning()))
        } else {
            Some(())
        }
    }

    /// In the order of the programs.
    async fn follow<A: HasMaps>(&mut self, member: &Member, bound: &BoundNetwork) -> Option<()> {
        let (all, network, to) =
            (&*self.inspection.snapshot.maps, self.peer.network, self.trace.destination);
        let (maps, family, alias) = (A::maps(all), Family::of(to.ip()), bound.admitted.alias);
        let on_node = |address: IpAddr| alias.map_or(address, |alias| alias.on_node(address));
        let Some(own) =
            member.addresses.iter().copied().find(|address| Family::of(*address) == family)
        else {
            return self.stop("peer", "no_address", format!("it has no {family} address"));
        };
        let (source, destination) = (A::from_ip(on_node(own))?, A::from_ip(to.ip())?);
        let peer = maps
            .peer_at(source)
            .filter(|peer| peer.device == bound.device && peer.id == network.id_of(member));
        self.drop_if(peer.is_none(), "peer", Counter::UnknownPeer)?;
        let peer = peer?;
        self.step("peer", format!("{own} in Wireguard {}", network.id));
        if !network.is_tunnelled(member, to.ip()) {
            self.step("client", "its config's AllowedIPs leave this destination out, so it would not use the tunnel".to_owned());
        }

        let purpose = match self.transport {
            Transport::Icmp => Purpose::Icmp,
            _ if to.port() == 53 => Purpose::Dns,
            _ => Purpose::Other,
        };
        let is_to_alias = alias.is_some_and(|alias| alias.range.contains(to.ip()));
        let closure = match destination == peer.gateway {
            true => range::NONE,
            false => maps.range_of(0, A::from_ip(on_node(to.ip()))?),
        };
        self.drop_if(
            is_to_alias || peer.is_kept_from(destination, purpose) || closure == range::RESERVED,
            "guard",
            Counter::ClosedAddress,
        )?;
        self.drop_if(closure == range::LISTED, "guard", Counter::ClosedRange)?;

        let protocol = self.transport.number(to.ip()).into();
        let packet = Tuple {
            source,
            destination,
            source_port: 0,
            destination_port: to.port().to_be(),
            protocol,
        };
        let rule =
            network.deciding_rule(member, to.ip(), Some(self.transport.protocol()), to.port());
        self.trace.rule = Some(rule.clone());
        if !all.accepts(&peer, &packet) {
            self.trace.verdict = Verdict::Rejected;
            return self.stop("policy", Counter::Policy.name(), format!("rejected by {rule}"));
        }
        self.step("policy", format!("accepted by {rule}"));
        let limits = [("upload", member.upload), ("download", member.download)];
        for (way, speed) in limits.into_iter().filter(|_| peer.has(flag::LIMITED)) {
            speed.into_iter().for_each(|speed| {
                self.step("limit", format!("{way} at most {} kb/s", speed.get() / 1000))
            });
        }

        if let Some((service, _)) =
            network.services.iter().find(|(_, addresses)| addresses.contains(&to.ip()))
        {
            self.step("service", format!("kube-proxy leads it to an endpoint of Service {service}, which decides its route and source"));
            return self.firewall(family);
        }
        self.route(&peer, own, source, A::from_ip(on_node(to.ip()))?).await
    }

    async fn route<A: HasMaps>(
        &mut self,
        peer: &PeerEntry<A>,
        own: IpAddr,
        source: A,
        to: A,
    ) -> Option<()> {
        let (all, topology) = (&*self.inspection.snapshot.maps, &self.inspection.topology);
        let (device, router) =
            match next_hop(&self.inspection.handle, source.ip(), to.ip(), peer.device).await {
                Ok(NextHop::Device { index, router }) => (index, router),
                Ok(NextHop::Local) => {
                    self.trace.source = Some(source.ip());
                    self.step(
                        "route",
                        "it is for the gateway itself, whose firewall decides".to_owned(),
                    );
                    return Some(());
                }
                Err(error) => {
                    return self.stop(
                        "route",
                        "no_route",
                        format!("the node does not forward it: {error}"),
                    );
                }
            };
        let link = topology.link(device)?;
        self.trace.device = Some(link.name.clone());
        self.step(
            "route",
            format!(
                "by {}{}",
                link.name,
                router.map(|router| format!(", via {router}")).unwrap_or_default()
            ),
        );
        self.firewall(Family::of(own))?;

        let maps = A::maps(all);
        if link.is_ours() {
            let Some(receiver) = maps.peer_at(to) else {
                return self.stop("tunnel", "no_route", "no peer has that address".to_owned());
            };
            self.drop_if(device != peer.device, "tunnel", Counter::OtherNetwork)?;
            self.drop_if(receiver.has(flag::ISOLATED), "tunnel", Counter::Isolated)?;
        }
        let is_excluded =
            peer.has(flag::HAS_EXCLUDED_RANGES) && maps.range_of(peer.device, to) != range::NONE;
        if link.is_ours() || peer.has(flag::UNMASQUERADED) || is_excluded {
            self.trace.source = Some(own);
            self.step("source", format!("it keeps its address, {own}"));
            return Some(());
        }
        let uplink = maps.uplink(device);
        self.drop_if(uplink.is_none(), "source", Counter::NoSourceAddress)?;
        self.drop_if(
            all.flows_of(peer.slot) >= all.limits(peer.slot).flows,
            "source",
            Counter::OverQuota,
        )?;
        self.trace.source = Some(uplink?.address.ip());
        self.step("source", format!("translated to {}", uplink?.address.ip()));
        Some(())
    }

    fn firewall(&mut self, family: Family) -> Option<()> {
        match self.inspection.snapshot.blockers.iter().find(|blocker| blocker.covers(family)) {
            Some(blocker) => self.stop("firewall", "firewall", blocker.forwarding_cause()),
            None => Some(()),
        }
    }
}
