//! `trace`: says what would happen to a peer's packet, without sending one.
//!
//! This file makes the map and route lookups that the packet would cause. [`judge`] decides from them.

mod hosts;
mod judge;
mod lookups;
mod who_can;

use wgnode_abi::peer::range;
use wgnode_abi::{SourceKey, V4, V6};

pub(super) use self::hosts::resolve;
pub(super) use self::judge::Packet;
use self::judge::{Lookups, judge};
use self::lookups::{Permissions, permissions};
pub(super) use self::who_can::who_can;
use super::inspection::Inspection;
use super::model::Trace;
use super::services;
use super::view::Peer;
use crate::node::datapath::HasMaps;
use crate::node::topology::{NextHop, next_hop};

pub(super) async fn run(
    inspection: &Inspection,
    peer: Peer<'_>,
    packet: Packet,
    host: Option<&str>,
) -> Trace {
    let view = &inspection.view;
    match packet.to.is_ipv4() {
        true => judge(view, peer, packet, look_up::<V4>(inspection, peer, packet, host).await),
        false => judge(view, peer, packet, look_up::<V6>(inspection, peer, packet, host).await),
    }
}

/// Returns `None` if the peer has no address of this family in the maps.
async fn look_up<A: HasMaps>(
    inspection: &Inspection,
    peer: Peer<'_>,
    packet: Packet,
    host: Option<&str>,
) -> Option<Lookups<A>> {
    let (all, to) = (&*inspection.maps, packet.to.ip());
    let maps = A::maps(all);
    let Permissions {
        source,
        routed_to,
        sender,
        closed_range,
        policy_accepts,
        receiver,
        receiver_may_answer,
    } = permissions::<A>(inspection, peer, packet)?;
    let next_hop = next_hop(&inspection.netlink, source.ip(), routed_to.ip(), sender.device).await;
    let nat_address = match next_hop {
        Ok(NextHop::Device { index, .. }) => {
            maps.source(SourceKey { tunnel: sender.device, uplink: index, destination: routed_to })
        }
        _ => None,
    };
    let service = match peer.network.services.iter().find(|(_, addresses)| addresses.contains(&to))
    {
        Some((id, _)) => services::read(inspection, id).await,
        None => None,
    };
    Some(Lookups {
        sender,
        closed_range,
        policy_accepts,
        hosts: hosts::leading_to(inspection, (peer, peer.entry.as_ref().ok()?), to, host),
        next_hop: next_hop.map_err(|error| error.to_string()),
        receiver_may_answer,
        receiver,
        service,
        is_in_excluded_range: maps.range_of(sender.device, routed_to) != range::NONE,
        nat_address: nat_address.map(A::ip),
        open_flows: all.flows_of(sender.slot),
        flow_quota: all.limits(sender.slot).flows,
    })
}
