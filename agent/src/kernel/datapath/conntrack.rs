//! Asks netfilter's connection tracker about a flow, over netlink.

use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute as Attribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP,
    ProtoTuple, Status, TCPFlags, Tuple as TuplePart,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_NETFILTER};
use wgnode_abi::flow::{TCP_ESTABLISHED_SECONDS, Tuple};
use wgnode_abi::{Address, protocol};

// From linux/netfilter/nf_conntrack_tcp.h.
const ESTABLISHED: u8 = 3;
const BE_LIBERAL: u8 = 0x08;
const DATA_UNACKNOWLEDGED: u8 = 0x10;
const MAXACK_SET: u8 = 0x20;

pub struct Conntrack {
    socket: Option<Socket>,
    buffer: Vec<u8>,
}

impl Conntrack {
    pub fn new() -> Self {
        Self { socket: None, buffer: Vec::with_capacity(8192) }
    }

    /// Whether the flow's packets may bypass conntrack. For TCP this readies the entry for that.
    pub fn releases<A: Address>(&mut self, flow: &Tuple<A>) -> io::Result<bool> {
        let entry = match self.ask::<A>(ConntrackMessage::Get(vec![original(flow)]), 0) {
            Ok(entry) => entry,
            // With nothing to keep in step, the reply that our NAT has seen is enough.
            Err(_) if is_idle() => return Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            Err(error) => return Err(error),
        };
        // A helper reads the payload, and an entry's own NAT happens on the kernel's path only.
        let hindrances = Status::NatMask | Status::SeqAdjust | Status::Helper | Status::Dying;
        let is_plain = entry.iter().any(|attribute| {
            matches!(attribute, Attribute::CtaStatus(status)
                if status.contains(Status::SeenReply) && !status.intersects(hindrances))
        });
        if !is_plain || !flow.is(protocol::TCP) {
            return Ok(is_plain);
        }
        let is_established = entry.iter().any(|attribute| {
            matches!(attribute, Attribute::CtaProtoInfo(infos) if infos.iter().any(|info| {
                matches!(info, ProtoInfo::TCP(tcp) if tcp.contains(&ProtoInfoTCP::State(ESTABLISHED)))
            }))
        });
        if !is_established {
            return Ok(false);
        }
        match self.loosen(flow) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Conntrack will miss most of the connection. So it must not judge sequence numbers, or the
    /// next packet that it sees is INVALID. It must not take the last data that it saw for
    /// unacknowledged, or it forgets the connection after five idle minutes. And it must not hold a
    /// reset against the last acknowledgement that it saw, or the entry outlives the connection.
    fn loosen<A: Address>(&mut self, flow: &Tuple<A>) -> io::Result<()> {
        let flags = TCPFlags::parse(&[BE_LIBERAL, BE_LIBERAL | DATA_UNACKNOWLEDGED | MAXACK_SET])
            .map_err(io::Error::other)?;
        let tcp = vec![ProtoInfoTCP::OriginalFlags(flags.clone()), ProtoInfoTCP::ReplyFlags(flags)];
        let change = vec![
            original(flow),
            Attribute::CtaProtoInfo(vec![ProtoInfo::TCP(tcp)]),
            Attribute::CtaTimeout(TCP_ESTABLISHED_SECONDS),
        ];
        self.ask::<A>(ConntrackMessage::New(change), NLM_F_ACK).map(drop)
    }

    /// Each request here has exactly one answer: the entry, an acknowledgement or an error.
    fn ask<A: Address>(
        &mut self,
        request: ConntrackMessage,
        flags: u16,
    ) -> io::Result<Vec<Attribute>> {
        let family =
            if A::VERSION == 4 { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
        let mut message = NetlinkMessage::from(NetfilterMessage::new(
            NetfilterHeader::new(family, 0, 0),
            request,
        ));
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        self.buffer.clear();
        self.buffer.resize(message.buffer_len(), 0);
        message.serialize(&mut self.buffer);

        // After a failure the socket is dropped, so that no late answer is taken for the next one's.
        let socket = self.socket.take().map_or_else(|| Socket::new(NETLINK_NETFILTER), Ok)?;
        socket.send_to(&self.buffer, &SocketAddr::new(0, 0), 0)?;
        self.buffer.clear();
        socket.recv(&mut self.buffer, 0)?;
        self.socket = Some(socket);
        let answer = NetlinkMessage::<NetfilterMessage>::deserialize(&self.buffer)
            .map_err(io::Error::other)?;
        match answer.payload {
            NetlinkPayload::Error(error) if error.code.is_some() => Err(error.into()),
            NetlinkPayload::InnerMessage(message) => match message.inner {
                NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) => Ok(entry),
                _ => Ok(Vec::new()),
            },
            _ => Ok(Vec::new()),
        }
    }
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
