//! Asks netfilter's connection tracker about flows.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute as Attribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP,
    ProtoTuple, Status, TCPFlags, Tuple as TuplePart,
};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use wgnode_abi::flow::{TCP_ESTABLISHED_SECONDS, Tuple};
use wgnode_abi::{Address, protocol};

use crate::node::nfnetlink::Netfilter;

// From linux/netfilter/nf_conntrack_tcp.h.
const ESTABLISHED: u8 = 3;
const BE_LIBERAL: u8 = 0x08;
const DATA_UNACKNOWLEDGED: u8 = 0x10;
const MAXACK_SET: u8 = 0x20;

#[derive(Default)]
pub struct Conntrack(Netfilter);

impl Conntrack {
    /// If the flow's packets may bypass conntrack, its replies as they reach netfilter: the flow
    /// reversed, unless the entry has a NAT of its own.
    pub fn replies_to<A: Address>(&mut self, flow: &Tuple<A>) -> io::Result<Option<Tuple<A>>> {
        let mut entry = Vec::new();
        let request = ConntrackMessage::Get(vec![original(flow)]);
        match self.0.ask(family(flow.source.ip()), request, 0, |message| entry = decode(message)) {
            Ok(()) => {}
            // With nothing to keep in step, what the kernel's path did with one packet holds for all.
            Err(_) if is_idle() => return Ok(Some(flow.reversed())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(error),
        }
        // A helper reads the payload, and may change its length.
        let hindrances = Status::SeqAdjust | Status::Helper | Status::Dying;
        let is_plain = entry.iter().any(|attribute| {
            matches!(attribute, Attribute::CtaStatus(status)
                if status.contains(Status::SeenReply) && !status.intersects(hindrances))
        });
        let is_established = entry.iter().any(|attribute| {
            matches!(attribute, Attribute::CtaProtoInfo(infos) if infos.iter().any(|info| {
                matches!(info, ProtoInfo::TCP(tcp) if tcp.contains(&ProtoInfoTCP::State(ESTABLISHED)))
            }))
        });
        // For a connection that was opened to the peer, `flow` is the entry's second tuple.
        let other = tuples(&entry)
            .filter_map(|parts| tuple(parts, flow.protocol))
            .find(|tuple| tuple != flow);
        Ok(other.filter(|_| is_plain && (is_established || !flow.is(protocol::TCP))))
    }

    /// Removes every entry in which such an address sends.
    pub fn forget(&mut self, has_left: impl Fn(IpAddr) -> bool) -> io::Result<()> {
        let mut doomed = Vec::new();
        let all = ConntrackMessage::Get(Vec::new());
        let listed = self.0.ask(NetfilterProtoFamily::Unspec, all, NLM_F_DUMP, |message| {
            let entry = decode(message);
            let sender = |parts: &Vec<TuplePart>| Some((addresses(parts)?.0, parts.clone()));
            doomed.extend(tuples(&entry).filter_map(sender).find(|(source, _)| has_left(*source)));
        });
        for (source, parts) in doomed {
            let request = ConntrackMessage::Delete(vec![Attribute::CtaTupleOrig(parts)]);
            // It may have expired meanwhile.
            self.0.ask(family(source), request, NLM_F_ACK, |_| ()).ok();
        }
        if is_idle() { Ok(()) } else { listed }
    }

    /// Conntrack will miss most of the connection. So it must not judge sequence numbers, or the
    /// next packet that it sees is INVALID. It must not take the last data that it saw for
    /// unacknowledged, or it forgets the connection after five idle minutes. And it must not hold a
    /// reset against the last acknowledgement that it saw, or the entry outlives the connection.
    pub fn loosen<A: Address>(&mut self, flow: &Tuple<A>) -> io::Result<()> {
        let flags = TCPFlags::parse(&[BE_LIBERAL, BE_LIBERAL | DATA_UNACKNOWLEDGED | MAXACK_SET])
            .map_err(io::Error::other)?;
        let tcp = vec![ProtoInfoTCP::OriginalFlags(flags.clone()), ProtoInfoTCP::ReplyFlags(flags)];
        let change = vec![
            original(flow),
            Attribute::CtaProtoInfo(vec![ProtoInfo::TCP(tcp)]),
            Attribute::CtaTimeout(TCP_ESTABLISHED_SECONDS),
        ];
        self.0.ask(family(flow.source.ip()), ConntrackMessage::New(change), NLM_F_ACK, |_| ())
    }
}

fn family(address: IpAddr) -> NetfilterProtoFamily {
    if address.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 }
}

fn decode(message: &[u8]) -> Vec<Attribute> {
    match NetlinkMessage::<NetfilterMessage>::deserialize(message).map(|message| message.payload) {
        Ok(NetlinkPayload::InnerMessage(message)) => match message.inner {
            NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) => entry,
            _ => Vec::new(),
        },
        _ => Vec::new(),
    }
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

/// Whether conntrack is not loaded, or tracks nothing in this network namespace.
fn is_idle() -> bool {
    match std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count") {
        Ok(count) => count.trim() == "0",
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    }
}

fn original<A: Address>(flow: &Tuple<A>) -> Attribute {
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
