//! The lookups in the eBPF maps that decide whether a peer's packet is permitted.

use wgnode_abi::PeerEntry;
use wgnode_abi::failover::GATEWAYS;
use wgnode_abi::flow::Tuple;
use wgnode_abi::peer::range;
use wgnode_abi::policy::{ACCEPT, REJECT};

use super::judge::{Packet, source_address};
use crate::inspect::inspection::Inspection;
use crate::inspect::question::Transport;
use crate::inspect::view::Peer;
use crate::node::datapath::HasMaps;

/// In the map of ranges, the device index under which the node-wide closed ranges are stored.
const WHOLE_NODE: u32 = 0;
/// Stands for the client's port. Every system's range has it.
const EPHEMERAL_PORT: u16 = 55_555;

pub struct Permissions<A> {
    /// The packet's addresses as the node routes them.
    pub source: A,
    pub routed_to: A,
    pub sender: PeerEntry<A>,
    pub closed_range: u32,
    pub policy_accepts: bool,
    pub receiver: Option<PeerEntry<A>>,
    pub receiver_may_answer: bool,
}

/// `None` if the peer has no address of this family in the maps.
pub fn permissions<A: HasMaps>(
    inspection: &Inspection,
    peer: Peer<'_>,
    packet: Packet,
) -> Option<Permissions<A>> {
    let (all, to) = (&*inspection.maps, packet.to.ip());
    let (maps, own) = (A::maps(all), source_address(peer.entry.as_ref().ok()?, to)?);
    let (source, routed_to) = (A::from_ip(peer.on_node(own))?, A::from_ip(peer.on_node(to))?);
    let (sender, receiver) = (maps.peer_at(source)?, maps.peer_at(routed_to));
    // The policy is compiled for destinations as the peer addresses them, without the alias.
    let tuple = Tuple {
        source,
        destination: A::from_ip(to)?,
        source_port: 0,
        destination_port: packet.to.port().to_be(),
        protocol: packet.transport.number(to),
    };
    let answer =
        Tuple { destination: A::from_ip(own)?, destination_port: EPHEMERAL_PORT.to_be(), ..tuple };
    let cluster = inspection.options.cluster.as_ref();
    let is_failover_port = cluster.is_some_and(|cluster| cluster.failover_port == packet.to.port());
    let is_transit_port = packet.transport == Transport::Udp
        && inspection.options.transit_port() == Some(packet.to.port());
    let is_between_nodes =
        is_transit_port || is_failover_port && maps.range_of(GATEWAYS, routed_to) != range::NONE;
    Some(Permissions {
        source,
        routed_to,
        closed_range: match is_between_nodes {
            true => range::RESERVED,
            false => maps.range_of(WHOLE_NODE, routed_to),
        },
        policy_accepts: all.verdict(&sender, &tuple) == ACCEPT,
        receiver_may_answer: receiver
            .is_none_or(|receiver| all.verdict(&receiver, &answer) != REJECT),
        sender,
        receiver,
    })
}
