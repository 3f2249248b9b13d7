//! Decides which requested flows may take the direct path, and with which translation.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;

use wgnode_abi::flow::{Flow, Tuple};
use wgnode_abi::offload::OffloadRequest;
use wgnode_abi::{Address, protocol};
use wgnode_core::alias::Alias;

use super::grants::Grant;

/// The most flows of one family that a round asks conntrack about. With the pause between rounds,
/// this bounds the CPU that approvals take: beyond some 2,000 busy flows, the busiest go direct.
const FLOWS_PER_ROUND: usize = 200;
/// An offload that carried fewer packets than this is not worth another approval.
const MIN_PACKETS: u32 = 2;

/// What a decision reads. Each answer costs a system call, so it is asked for only when needed.
pub trait Facts<A> {
    fn alias_on(&self, device: u32) -> Option<Alias>;
    fn is_peer(&self, address: A) -> bool;
    /// The entry of wgnode's own NAT for packets with this tuple.
    fn nat_flow(&self, key: &Tuple<A>) -> Option<Flow<A>>;
    /// The tuple of the flow's replies as netfilter sees them, if its packets may bypass conntrack.
    fn conntrack_reply(&mut self, flow: &Tuple<A>) -> io::Result<Option<Tuple<A>>>;
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decision<A> {
    /// The flow is too quiet to approve. An approval that it has runs out by itself.
    Ignore,
    /// The flow must take the kernel's path from now on.
    Revoke,
    /// The TCP connection is too quiet to approve, but a packet has just activated its offload, so
    /// conntrack is about to miss packets and its checks must be relaxed.
    RelaxOnly(Grant<A>),
    Approve(Grant<A>),
}

/// Merges the requests for each flow, and returns as many as one round handles, busiest first.
pub fn busiest<A: Address>(
    requests: impl Iterator<Item = OffloadRequest<A>>,
) -> Vec<OffloadRequest<A>> {
    let mut by_flow = HashMap::new();
    for request in requests {
        let sum = by_flow.entry(request.flow).or_insert(OffloadRequest { packets: 0, ..request });
        sum.packets = sum.packets.saturating_add(request.packets);
    }
    let mut merged: Vec<_> = by_flow.into_values().collect();
    merged.sort_by_key(|request| Reverse(request.packets));
    merged.truncate(FLOWS_PER_ROUND);
    merged
}

pub fn decide<A: Address>(
    request: &OffloadRequest<A>,
    facts: &mut impl Facts<A>,
) -> io::Result<Decision<A>> {
    // The upper bits of the key's protocol hold the device.
    let sent = Tuple { protocol: request.flow.protocol & 0xff, ..request.flow };
    let is_busy = request.packets >= MIN_PACKETS;
    if !is_busy && !sent.is(protocol::TCP) {
        return Ok(Decision::Ignore);
    }
    let alias = facts.alias_on(request.device);
    let on_node = |address: A| {
        alias.and_then(|alias| A::from_ip(alias.on_node(address.ip()))).unwrap_or(address)
    };
    // A redirected packet would skip the receiving peer's isolation and download limit.
    if facts.is_peer(on_node(sent.destination)) {
        return Ok(Decision::Revoke);
    }
    let tracked = Tuple { source: on_node(sent.source), ..sent };
    let Some(reply) = facts.conntrack_reply(&tracked)? else { return Ok(Decision::Revoke) };
    // wgnode's masquerade comes after netfilter, so it translates what conntrack's NAT produced.
    let after_netfilter = reply.reversed();
    let reply = match facts.nat_flow(&after_netfilter) {
        Some(flow) if !flow.is_answered() => return Ok(Decision::Revoke),
        Some(flow) => after_netfilter.reply_to(flow.address, flow.port),
        None => reply,
    };
    let grant = Grant { sent, device: request.device, tracked, reply };
    Ok(if is_busy { Decision::Approve(grant) } else { Decision::RelaxOnly(grant) })
}

#[cfg(test)]
mod tests {
    use wgnode_abi::V4;

    use super::*;
    use crate::node::datapath::offload::fake::{DEVICE, FakeKernel, request};
    use crate::node::testing::{pool, tcp, udp, v4};

    const PEER: &str = "10.8.0.2:4000";
    const SERVER: &str = "192.0.2.2:7";
    const NODE: &str = "192.0.2.1:12000";

    fn approved(sent: Tuple<V4>, kernel: &mut FakeKernel) -> Grant<V4> {
        match decide(&request(sent, 8), kernel).unwrap() {
            Decision::Approve(grant) => grant,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_masqueraded_flow_is_approved_with_its_nat_port() {
        let (sent, mut kernel) = (udp(PEER, SERVER), FakeKernel::default());
        kernel.masquerade(sent, NODE);
        let expected = Grant { sent, device: DEVICE, tracked: sent, reply: udp(SERVER, NODE) };
        assert_eq!(approved(sent, &mut kernel), expected);
    }

    #[test]
    fn a_flow_that_nothing_translates_keeps_its_tuple() {
        let (sent, mut kernel) = (udp(PEER, SERVER), FakeKernel::default());
        kernel.conntrack.insert(sent, sent.reversed());
        assert_eq!(approved(sent, &mut kernel).reply, sent.reversed());
    }

    #[test]
    fn a_flow_to_a_service_gets_kube_proxys_translation_and_then_ours() {
        let (sent, mut kernel) = (udp(PEER, "10.96.0.10:53"), FakeKernel::default());
        kernel.conntrack.insert(sent, udp(SERVER, "192.0.2.1:40000"));
        assert_eq!(approved(sent, &mut kernel).reply, udp(SERVER, "192.0.2.1:40000"));

        // With DNAT alone, the source is still the peer's when the packet reaches the uplink.
        kernel.masquerade(udp(PEER, SERVER), NODE);
        kernel.conntrack.insert(sent, udp(SERVER, PEER));
        assert_eq!(approved(sent, &mut kernel).reply, udp(SERVER, NODE));
    }

    #[test]
    fn a_flow_is_revoked_unless_conntrack_allows_it_and_the_nat_has_seen_a_reply() {
        let (sent, mut kernel) = (udp(PEER, SERVER), FakeKernel::default());
        assert_eq!(decide(&request(sent, 8), &mut kernel).unwrap(), Decision::Revoke);
        kernel.masquerade(sent, NODE);
        kernel.nat.get_mut(&sent).unwrap().answered_at = 0;
        assert_eq!(decide(&request(sent, 8), &mut kernel).unwrap(), Decision::Revoke);
    }

    #[test]
    fn a_flow_between_peers_is_revoked_without_asking_conntrack() {
        let (sent, mut kernel) = (udp(PEER, "10.8.0.3:7"), FakeKernel::default());
        kernel.conntrack.insert(sent, sent.reversed());
        kernel.peers.push(v4("10.8.0.3"));
        assert_eq!(decide(&request(sent, 8), &mut kernel).unwrap(), Decision::Revoke);
        assert_eq!(kernel.queries, 0);
    }

    #[test]
    fn an_aliased_networks_flows_are_looked_up_under_the_alias() {
        let alias = Some(Alias { pool: pool("10.8.0.0/24"), range: pool("250.0.0.0/24") });
        let mut kernel = FakeKernel { alias, peers: vec![v4("250.0.0.3")], ..Default::default() };
        let (sent, tracked) = (udp(PEER, SERVER), udp("250.0.0.2:4000", SERVER));
        kernel.masquerade(tracked, NODE);
        let expected = Grant { sent, device: DEVICE, tracked, reply: udp(SERVER, NODE) };
        assert_eq!(approved(sent, &mut kernel), expected);

        let to_peer = request(udp(PEER, "10.8.0.3:7"), 8);
        assert_eq!((decide(&to_peer, &mut kernel).unwrap(), kernel.queries), (Decision::Revoke, 1));
    }

    #[test]
    fn a_quiet_udp_flow_costs_no_query_and_a_quiet_tcp_connection_is_only_relaxed() {
        let mut kernel = FakeKernel::default();
        kernel.masquerade(udp(PEER, SERVER), NODE);
        kernel.masquerade(tcp(PEER, SERVER), NODE);
        let decision = decide(&request(udp(PEER, SERVER), 1), &mut kernel).unwrap();
        assert_eq!((decision, kernel.queries), (Decision::Ignore, 0));
        let mut tcp_with = |packets| decide(&request(tcp(PEER, SERVER), packets), &mut kernel);
        assert!(matches!(tcp_with(1), Ok(Decision::RelaxOnly(_))));
        assert!(matches!(tcp_with(2), Ok(Decision::Approve(_))));
    }

    #[test]
    fn requests_for_one_flow_add_up_and_only_the_busiest_flows_are_kept() {
        let flow = |port: u32| udp(&format!("10.8.0.2:{port}"), SERVER);
        let requests = (1..=300).map(|port| request(flow(port), port));
        let chosen = busiest(requests.chain([request(flow(1), u32::MAX), request(flow(2), 299)]));
        let packets: Vec<u32> = chosen.iter().map(|request| request.packets).collect();
        assert_eq!(
            packets,
            [u32::MAX, 301].into_iter().chain((103..=300).rev()).collect::<Vec<_>>()
        );
    }
}
