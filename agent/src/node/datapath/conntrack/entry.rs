//! Reads conntrack entries, and judges whether their flows may bypass conntrack.

use std::net::IpAddr;

use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute as Attribute, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Status,
    Tuple as TuplePart,
};
use wgnode_abi::flow::Tuple;
use wgnode_abi::{Address, protocol};

/// `TCP_CONNTRACK_ESTABLISHED` in linux/netfilter/nf_conntrack_tcp.h.
const ESTABLISHED: u8 = 3;

/// The tuple of the replies to `flow`, if its `entry` allows packets to bypass conntrack.
pub fn offloadable_reply<A: Address>(entry: &[Attribute], flow: &Tuple<A>) -> Option<Tuple<A>> {
    // A conntrack helper, such as FTP's, must see every packet, and may shift sequence numbers.
    let excluded = Status::SeqAdjust | Status::Helper | Status::Dying;
    let is_eligible = entry.iter().any(|attribute| {
        matches!(attribute, Attribute::CtaStatus(status)
                if status.contains(Status::SeenReply) && !status.intersects(excluded))
    });
    let is_established = entry.iter().any(|attribute| {
        matches!(attribute, Attribute::CtaProtoInfo(infos) if infos.iter().any(|info| {
            matches!(info, ProtoInfo::TCP(tcp) if tcp.contains(&ProtoInfoTCP::State(ESTABLISHED)))
        }))
    });
    // For a connection that was opened to the peer, `flow` is the entry's reply tuple.
    let other =
        tuples(entry).filter_map(|parts| tuple(parts, flow.protocol)).find(|tuple| tuple != flow);
    other.filter(|_| is_eligible && (is_established || !flow.is(protocol::TCP)))
}

/// The first of the entry's two tuples whose source address `matches`, and that address.
pub fn tuple_sent_by(
    entry: &[Attribute],
    matches: impl Fn(IpAddr) -> bool,
) -> Option<(IpAddr, Vec<TuplePart>)> {
    tuples(entry).find_map(|parts| {
        let (source, _) = addresses(parts)?;
        matches(source).then(|| (source, parts.clone()))
    })
}

/// The attribute that selects the flow's entry in a request.
pub fn original<A: Address>(flow: &Tuple<A>) -> Attribute {
    Attribute::CtaTupleOrig(vec![
        TuplePart::Ip(vec![
            IPTuple::SourceAddress(flow.source.ip()),
            IPTuple::DestinationAddress(flow.destination.ip()),
        ]),
        TuplePart::Proto(vec![
            ProtoTuple::Protocol((flow.protocol as u8).into()),
            ProtoTuple::SourcePort(u16::from_be(flow.source_port)),
            ProtoTuple::DestinationPort(u16::from_be(flow.destination_port)),
        ]),
    ])
}

fn tuples(entry: &[Attribute]) -> impl Iterator<Item = &Vec<TuplePart>> {
    entry.iter().filter_map(|attribute| match attribute {
        Attribute::CtaTupleOrig(parts) | Attribute::CtaTupleReply(parts) => Some(parts),
        _ => None,
    })
}

fn addresses(parts: &[TuplePart]) -> Option<(IpAddr, IpAddr)> {
    parts.iter().find_map(|part| match part {
        TuplePart::Ip(both) => match both[..] {
            [IPTuple::SourceAddress(source), IPTuple::DestinationAddress(destination)] => {
                Some((source, destination))
            }
            _ => None,
        },
        _ => None,
    })
}

fn tuple<A: Address>(parts: &[TuplePart], protocol: u32) -> Option<Tuple<A>> {
    let (source, destination) = addresses(parts)?;
    let (source, destination) = (A::from_ip(source)?, A::from_ip(destination)?);
    parts.iter().find_map(|part| match part {
        TuplePart::Proto(all) => match all[..] {
            [_, ProtoTuple::SourcePort(from), ProtoTuple::DestinationPort(to)] => Some(Tuple {
                source,
                destination,
                source_port: from.to_be(),
                destination_port: to.to_be(),
                protocol,
            }),
            _ => None,
        },
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use wgnode_abi::V4;

    use super::*;
    use crate::node::testing::{ip, tcp, udp};

    const PEER: &str = "10.8.0.2:4000";
    const SERVER: &str = "192.0.2.2:7";

    fn entry(first: Tuple<V4>, reply: Tuple<V4>, status: Status) -> Vec<Attribute> {
        let Attribute::CtaTupleOrig(reply) = original(&reply) else { unreachable!() };
        vec![original(&first), Attribute::CtaTupleReply(reply), Attribute::CtaStatus(status)]
    }

    #[test]
    fn a_flow_needs_a_reply_and_no_helper_to_bypass_conntrack() {
        let (flow, seen) = (udp(PEER, SERVER), Status::SeenReply);
        let reply = |status| offloadable_reply(&entry(flow, flow.reversed(), status), &flow);
        assert_eq!(reply(seen | Status::Assured), Some(flow.reversed()));
        for status in [
            Status::Confirmed,
            seen | Status::Helper,
            seen | Status::SeqAdjust,
            seen | Status::Dying,
        ] {
            assert_eq!(reply(status), None, "{status:?}");
        }
        assert_eq!(offloadable_reply(&[], &flow), None, "a message that could not be decoded");
    }

    #[test]
    fn a_tcp_connection_must_be_established() {
        let flow = tcp(PEER, SERVER);
        let is_allowed = |state: &u8| {
            let mut entry = entry(flow, flow.reversed(), Status::SeenReply);
            let tcp = ProtoInfo::TCP(vec![ProtoInfoTCP::State(*state)]);
            entry.push(Attribute::CtaProtoInfo(vec![tcp]));
            offloadable_reply(&entry, &flow).is_some()
        };
        assert!((0..10).filter(is_allowed).eq([3]));
    }

    #[test]
    fn the_reply_is_the_entrys_other_tuple_whichever_side_opened_the_connection() {
        let (flow, other) = (udp(PEER, "10.96.0.10:53"), udp(SERVER, "192.0.2.1:40000"));
        for (first, reply) in [(flow, other), (other, flow)] {
            let entry = entry(first, reply, Status::SeenReply);
            assert_eq!(offloadable_reply(&entry, &flow), Some(other));
        }
    }

    #[test]
    fn an_entry_belongs_to_an_address_that_sends_in_either_direction() {
        let (flow, other) = (udp(PEER, "10.96.0.10:53"), udp(SERVER, "192.0.2.1:40000"));
        let entry = entry(flow, other, Status::SeenReply);
        let sent_by = |address| {
            tuple_sent_by(&entry, |source| source == ip(address))
                .map(|(_, parts)| Attribute::CtaTupleOrig(parts))
        };
        assert_eq!(sent_by("10.8.0.2"), Some(original(&flow)));
        assert_eq!(sent_by("192.0.2.2"), Some(original(&other)));
        assert_eq!(sent_by("10.96.0.10"), None);
    }
}
