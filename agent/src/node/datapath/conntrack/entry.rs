//! Reads conntrack entries, and judges whether their flows may bypass conntrack.

use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute as Attribute, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Status,
    Tuple as TuplePart,
};
use wgnode_abi::flow::Tuple;
use wgnode_abi::{Address, protocol};

/// `TCP_CONNTRACK_ESTABLISHED` in linux/netfilter/nf_conntrack_tcp.h.
pub const ESTABLISHED: u8 = 3;

/// Whether `entry` allows the packets of `flow` to bypass conntrack. It must have `seconds` left.
pub fn may_bypass<A: Address>(entry: &[Attribute], flow: &Tuple<A>, seconds: u32) -> bool {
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
    let lasts =
        |attribute: &_| matches!(attribute, Attribute::CtaTimeout(left) if *left >= seconds);
    is_eligible && (is_established || !flow.is(protocol::TCP)) && entry.iter().any(lasts)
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

/// The attribute that selects the flow's entry in a request. The kernel matches either direction.
pub fn original<A: Address>(flow: &Tuple<A>) -> Attribute {
    let from = SocketAddr::new(flow.source.ip(), u16::from_be(flow.source_port));
    let to = SocketAddr::new(flow.destination.ip(), u16::from_be(flow.destination_port));
    Attribute::CtaTupleOrig(tuple(flow.protocol as u8, from, to))
}

pub fn tuple(protocol: u8, from: SocketAddr, to: SocketAddr) -> Vec<TuplePart> {
    vec![
        TuplePart::Ip(vec![
            IPTuple::SourceAddress(from.ip()),
            IPTuple::DestinationAddress(to.ip()),
        ]),
        TuplePart::Proto(vec![
            ProtoTuple::Protocol(protocol.into()),
            ProtoTuple::SourcePort(from.port()),
            ProtoTuple::DestinationPort(to.port()),
        ]),
    ]
}

/// The destination of the entry's first packet before any NAT, if `client` sent that packet.
pub fn addressed_by(entry: &[Attribute], client: IpAddr) -> Option<SocketAddr> {
    let parts = entry.iter().find_map(|attribute| match attribute {
        Attribute::CtaTupleOrig(parts) => Some(parts),
        _ => None,
    })?;
    let port = parts.iter().find_map(|part| match part {
        TuplePart::Proto(fields) => fields.iter().find_map(|field| match field {
            ProtoTuple::DestinationPort(port) => Some(*port),
            _ => None,
        }),
        _ => None,
    })?;
    let (source, destination) = addresses(parts)?;
    (source == client).then_some(SocketAddr::new(destination, port))
}

/// The attribute that makes a new entry translate its destination to `to`. The netfilter crate lacks it.
pub fn destination_nat(to: SocketAddr) -> Attribute {
    // From linux/netfilter/nfnetlink_conntrack.h.
    const CTA_NAT_DST: u16 = 13;
    const CTA_NAT_V4_MINIP: u16 = 1;
    const CTA_NAT_PROTO: u16 = 3;
    const CTA_NAT_V6_MINIP: u16 = 4;
    const CTA_PROTONAT_PORT_MIN: u16 = 1;
    let nested = |kind, inner: &[DefaultNla]| {
        let mut bytes = vec![0; inner.buffer_len()];
        inner.emit(&mut bytes);
        DefaultNla::new(kind | NLA_F_NESTED, bytes)
    };
    let address = match to.ip() {
        IpAddr::V4(address) => DefaultNla::new(CTA_NAT_V4_MINIP, address.octets().into()),
        IpAddr::V6(address) => DefaultNla::new(CTA_NAT_V6_MINIP, address.octets().into()),
    };
    let port = DefaultNla::new(CTA_PROTONAT_PORT_MIN, to.port().to_be_bytes().into());
    Attribute::Other(nested(CTA_NAT_DST, &[address, nested(CTA_NAT_PROTO, &[port])]))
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

#[cfg(test)]
mod tests {
    use wgnode_abi::V4;

    use super::*;
    use crate::node::testing::{ip, tcp, udp};

    const PEER: &str = "10.8.0.2:4000";
    const SERVER: &str = "192.0.2.2:7";

    fn entry(first: Tuple<V4>, reply: Tuple<V4>, status: Status) -> Vec<Attribute> {
        let Attribute::CtaTupleOrig(reply) = original(&reply) else { unreachable!() };
        let (status, timeout) = (Attribute::CtaStatus(status), Attribute::CtaTimeout(29));
        vec![original(&first), Attribute::CtaTupleReply(reply), status, timeout]
    }

    #[test]
    fn a_flow_needs_a_reply_no_helper_and_enough_time_to_bypass_conntrack() {
        let (flow, seen) = (udp(PEER, SERVER), Status::SeenReply);
        let allows =
            |status, seconds| may_bypass(&entry(flow, flow.reversed(), status), &flow, seconds);
        assert!(allows(seen | Status::Assured, 29) && !allows(seen, 30));
        for status in [
            Status::Confirmed,
            seen | Status::Helper,
            seen | Status::SeqAdjust,
            seen | Status::Dying,
        ] {
            assert!(!allows(status, 0), "{status:?}");
        }
        assert!(!may_bypass(&[], &flow, 0), "a message that could not be decoded");
    }

    #[test]
    fn a_tcp_connection_must_be_established() {
        let flow = tcp(PEER, SERVER);
        let is_allowed = |state: &u8| {
            let mut entry = entry(flow, flow.reversed(), Status::SeenReply);
            let tcp = ProtoInfo::TCP(vec![ProtoInfoTCP::State(*state)]);
            entry.push(Attribute::CtaProtoInfo(vec![tcp]));
            may_bypass(&entry, &flow, 0)
        };
        assert!((0..10).filter(is_allowed).eq([3]));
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
