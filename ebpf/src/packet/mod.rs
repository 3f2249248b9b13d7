//! Reads and rewrites headers. Byte offsets appear here and nowhere else.

pub mod checksum;
mod headers;
mod mss;
mod rewrite;

use wgnode_abi::flow::Tuple;
use wgnode_abi::protocol;

pub use self::headers::*;
use crate::family::Family;
use crate::skb::{Plain, Skb};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Not yet read, a protocol without ports, or a fragment after the first.
    Other,
    /// TCP or UDP.
    Ports,
    EchoRequest,
    EchoReply,
    IcmpError,
    Malformed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Piece {
    Whole,
    First,
    Later,
}

impl Piece {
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
    /// From the IP header on, as that header gives it.
    pub length: u32,
    pub fragment_id: u32,
    pub header_checksum: u16,
    pub fragment_protocol: u8,
    pub hop_limit: u8,
    pub tcp_flags: u8,
    pub kind: Kind,
    pub piece: Piece,
    pub has_options: bool,
    /// It is the packet that an ICMP error quotes, of which only 8 bytes of transport are sure.
    pub is_quoted: bool,
}

impl<A: Family> Packet<A> {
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
            piece: Piece::Whole,
            has_options: false,
            is_quoted: false,
        }
    }

    /// The place of the packet that this ICMP error quotes.
    #[inline(always)]
    pub fn quoted(&self) -> Self {
        Self { is_quoted: true, ..Self::at(self.transport + SHORT_TRANSPORT_HEADER) }
    }

    /// Fills `self` in place, since a copy would not fit on the stack. Fails only if the packet is
    /// too short to have addresses.
    #[inline(always)]
    pub fn read(&mut self, skb: Skb) -> Option<()> {
        A::read(skb, self).then_some(())
    }

    /// The same with no call, for a function whose caller has left no stack for one.
    #[inline(always)]
    pub fn read_inline(&mut self, skb: Skb) -> Option<()> {
        A::parse(skb, self)?;
        if self.kind != Kind::Malformed && self.piece != Piece::Later {
            self.kind = self.read_transport(skb).unwrap_or(Kind::Malformed);
        }
        Some(())
    }

    #[inline(always)]
    fn read_transport(&mut self, skb: Skb) -> Option<Kind> {
        self.payload = self.transport + SHORT_TRANSPORT_HEADER;
        if self.tuple.is(protocol::TCP) && !self.is_quoted {
            let header: TcpHeader = self.transport_header(skb)?;
            (self.tuple.source_port, self.tuple.destination_port) =
                (header.ports[0], header.ports[1]);
            self.tcp_flags = header.flags;
            self.payload = self.transport + u32::from(header.length >> 4) * 4;
            (header.length >> 4 >= 5).then_some(Kind::Ports)
        } else if self.tuple.is(protocol::TCP) || self.tuple.is(protocol::UDP) {
            let [source, destination, _, _] = self.transport_header::<[u16; 4]>(skb)?;
            (self.tuple.source_port, self.tuple.destination_port) = (source, destination);
            Some(Kind::Ports)
        } else if self.tuple.is(A::ICMP) {
            let [type_and_code, _, id, _] = skb.load::<[u16; 4]>(self.transport)?;
            let kind = A::icmp_kind(type_and_code.to_ne_bytes()[0]);
            self.tuple.source_port = if kind == Kind::EchoRequest { id } else { 0 };
            self.tuple.destination_port = if kind == Kind::EchoReply { id } else { 0 };
            Some(kind)
        } else {
            Some(Kind::Other)
        }
    }

    /// In place only at a known offset: the verifier would walk all that follows once for each.
    #[inline(always)]
    fn transport_header<T: Plain>(&self, skb: Skb) -> Option<T> {
        let is_usual = !self.has_options && !self.is_quoted;
        let usual = self.start + size_of::<A::Header>() as u32;
        is_usual.then(|| skb.in_place(usual)).flatten().or_else(|| skb.load(self.transport))
    }

    /// Whether its tuple can be a flow's.
    #[inline(always)]
    pub fn has_flow(&self) -> bool {
        matches!(self.kind, Kind::Ports | Kind::EchoRequest | Kind::EchoReply)
    }

    #[inline(always)]
    pub fn address(&self, end: End) -> A {
        end.pick(self.tuple.source, self.tuple.destination)
    }

    /// The same for all fragments of one packet.
    #[inline(always)]
    pub fn fragment_key(&self) -> Tuple<A> {
        Tuple {
            source_port: (self.fragment_id >> 16) as u16,
            destination_port: self.fragment_id as u16,
            protocol: self.fragment_protocol.into(),
            ..self.tuple
        }
    }

    /// Its size on the wire, where a large packet of the kernel's becomes several segments.
    #[inline(always)]
    pub fn wire_size(&self, skb: Skb) -> u32 {
        match skb.segment_size() {
            0 => self.length,
            segment => self.payload - self.start + segment,
        }
    }
}
