//! `trace`: says what would happen to a peer's packet, without sending one.
//!
//! This file makes the map and route lookups that the packet would cause. [`judge`] decides from them.

mod judge;

use wgnode_abi::failover::GATEWAYS;
use wgnode_abi::flow::Tuple;
use wgnode_abi::peer::range;
use wgnode_abi::{SourceKey, V4, V6};

pub(super) use self::judge::Packet;
use self::judge::{Lookups, judge, source_address};
use super::inspection::Inspection;
use super::model::Trace;
use super::services;
use super::view::Peer;
use crate::node::datapath::HasMaps;
use crate::node::topology::{NextHop, next_hop};

/// In the map of ranges, the device index under which the node-wide closed ranges are stored.
const WHOLE_NODE: u32 = 0;
/// Stands for the client's port. Every system's range has it.
const EPHEMERAL_PORT: u16 = 55_555;

pub(super) async fn run(inspection: &Inspection, peer: Peer<'_>, packet: Packet) -> Trace {
    let view = &inspection.view;
    match packet.to.is_ipv4() {
        true => judge(view, peer, packet, look_up::<V4>(inspection, peer, packet).await),
        false => judge(view, peer, packet, look_up::<V6>(inspection, peer, packet).await),
    }
}

/// Returns `None` if the peer has no address of this family in the maps.
async fn look_up<A: HasMaps>(
    inspection: &Inspection,
    peer: Peer<'_>,
    packet: Packet,
) -> Option<Lookups<A>> {
    let (all, to) = (&*inspection.maps, packet.to.ip());
    let maps = A::maps(all);
    let source = A::from_ip(peer.on_node(source_address(peer.entry.as_ref().ok()?, to)?))?;
    let (sender, routed_to) = (maps.peer_at(source)?, A::from_ip(peer.on_node(to))?);
    // The policy is compiled for destinations as the peer addresses them, without the alias.
    let tuple = Tuple {
        source,
        destination: A::from_ip(to)?,
        source_port: 0,
        destination_port: packet.to.port().to_be(),
        protocol: packet.transport.number(to),
    };
    let next_hop = next_hop(&inspection.netlink, source.ip(), routed_to.ip(), sender.device).await;
    let nat_address = match next_hop {
        Ok(NextHop::Device { index, .. }) => {
            maps.source(SourceKey { tunnel: sender.device, uplink: index, destination: routed_to })
        }
        _ => None,
    };
    let receiver = maps.peer_at(routed_to);
    let own = A::from_ip(source_address(peer.entry.as_ref().ok()?, to)?)?;
    let answer = Tuple { destination: own, destination_port: EPHEMERAL_PORT.to_be(), ..tuple };
    let service = match peer.network.services.iter().find(|(_, addresses)| addresses.contains(&to))
    {
        Some((id, _)) => services::read(inspection, id).await,
        None => None,
    };
    let cluster = inspection.options.cluster.as_ref();
    let is_failover_port = cluster.is_some_and(|cluster| cluster.failover_port == packet.to.port());
    Some(Lookups {
        sender,
        closed_range: match is_failover_port && maps.range_of(GATEWAYS, routed_to) != range::NONE {
            true => range::RESERVED,
            false => maps.range_of(WHOLE_NODE, routed_to),
        },
        policy_accepts: all.accepts(&sender, &tuple),
        next_hop: next_hop.map_err(|error| error.to_string()),
        receiver_may_answer: receiver.is_none_or(|receiver| all.accepts(&receiver, &answer)),
        receiver,
        service,
        is_in_excluded_range: maps.range_of(sender.device, routed_to) != range::NONE,
        nat_address: nat_address.map(A::ip),
        open_flows: all.flows_of(sender.slot),
        flow_quota: all.limits(sender.slot).flows,
    })
}
