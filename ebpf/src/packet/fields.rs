//! The header fields of a parsed packet.

use wgnode_abi::Address;
use wgnode_abi::flow::Tuple;

use super::headers::SHORT_TRANSPORT_HEADER;
use crate::skb::Skb;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Not yet parsed, a protocol without ports, or a fragment after the first.
    Other,
    /// TCP or UDP.
    Ports,
    EchoRequest,
    EchoReply,
    IcmpError,
    Malformed,
}

/// Which fragment of its datagram a packet is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fragment {
    Whole,
    First,
    Later,
}

impl Fragment {
    #[inline(always)]
    pub fn of(has_offset: bool, more_follow: bool) -> Self {
        match (has_offset, more_follow) {
            (true, _) => Self::Later,
            (false, true) => Self::First,
            (false, false) => Self::Whole,
        }
    }
}

#[derive(Clone, Copy)]
pub enum End {
    Source,
    Destination,
}

impl End {
    #[inline(always)]
    pub fn pick<T>(self, source: T, destination: T) -> T {
        match self {
            Self::Source => source,
            Self::Destination => destination,
        }
    }
}

/// The headers of a packet, as they were before any rewriting.
#[repr(C)]
pub struct Packet<A> {
    pub tuple: Tuple<A>,
    /// Where the IP header, the transport header and the payload start.
    pub start: u32,
    pub transport: u32,
    pub payload: u32,
    /// The packet's length from the IP header on, as that header states it.
    pub length: u32,
    pub fragment_id: u32,
    pub header_checksum: u16,
    pub fragment_protocol: u8,
    pub hop_limit: u8,
    pub tcp_flags: u8,
    pub kind: Kind,
    pub fragment: Fragment,
    pub has_options: bool,
    /// This is the packet quoted in an ICMP error, which may hold only 8 bytes of its transport
    /// header.
    pub is_quoted: bool,
}

impl<A: Address> Packet<A> {
    #[inline(always)]
    pub fn at(start: u32) -> Self {
        Self {
            tuple: Tuple::default(),
            start,
            transport: 0,
            payload: 0,
            length: 0,
            fragment_id: 0,
            header_checksum: 0,
            fragment_protocol: 0,
            hop_limit: 0,
            tcp_flags: 0,
            kind: Kind::Other,
            fragment: Fragment::Whole,
            has_options: false,
            is_quoted: false,
        }
    }

    /// The packet that this ICMP error quotes, not yet parsed.
    #[inline(always)]
    pub fn quoted(&self) -> Self {
        Self { is_quoted: true, ..Self::at(self.transport + SHORT_TRANSPORT_HEADER) }
    }

    /// Whether the NAT can track the packet: TCP, UDP or ICMP echo.
    #[inline(always)]
    pub fn has_flow(&self) -> bool {
        matches!(self.kind, Kind::Ports | Kind::EchoRequest | Kind::EchoReply)
    }

    #[inline(always)]
    pub fn address(&self, end: End) -> A {
        end.pick(self.tuple.source, self.tuple.destination)
    }

    /// A key that all fragments of one packet share.
    #[inline(always)]
    pub fn fragment_key(&self) -> Tuple<A> {
        Tuple {
            source_port: (self.fragment_id >> 16) as u16,
            destination_port: self.fragment_id as u16,
            protocol: self.fragment_protocol.into(),
            ..self.tuple
        }
    }

    /// The packet's size on the wire. For a GSO packet, that is the size of one segment.
    #[inline(always)]
    pub fn wire_size(&self, skb: Skb) -> u32 {
        match skb.segment_size() {
            0 => self.length,
            segment => self.payload - self.start + segment,
        }
    }
}
