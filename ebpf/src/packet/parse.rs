//! Parses a packet: the IP header by its family, and then the transport header.

use wgnode_abi::protocol;

use super::family::Family;
use super::fields::{Fragment, Kind, Packet};
use super::headers::{SHORT_TRANSPORT_HEADER, TcpHeader};
use crate::skb::{Plain, Skb};

impl<A: Family> Packet<A> {
    /// Parses the headers into `self`, since a returned copy would not fit on the stack. Fails only
    /// if the packet is too short to have addresses.
    #[inline(always)]
    pub fn read(&mut self, skb: Skb) -> Option<()> {
        A::read(skb, self).then_some(())
    }

    /// Like [`Self::read`] but always inlined, for callers that have no stack left for another
    /// frame.
    #[inline(always)]
    pub fn read_inline(&mut self, skb: Skb) -> Option<()> {
        A::parse(skb, self)?;
        if self.kind != Kind::Malformed && self.fragment != Fragment::Later {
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

    /// Reads directly from the packet only at the usual, constant offset. With a variable offset
    /// the verifier would walk the rest of the program once for each value.
    #[inline(always)]
    fn transport_header<T: Plain>(&self, skb: Skb) -> Option<T> {
        let is_usual = !self.has_options && !self.is_quoted;
        let usual = self.start + size_of::<A::Header>() as u32;
        is_usual.then(|| skb.in_place(usual)).flatten().or_else(|| skb.load(self.transport))
    }
}
