//! Changes a packet's addresses and ports, and every checksum that covers them.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use wgnode_abi::flow::{Tuple, Way};
use wgnode_abi::{Counter, protocol};

use super::checksum::Sum;
use super::family::Family;
use super::fields::{End, Fragment, Kind, Packet};
use super::headers::{
    DESTINATION_PORT, ECHO_ID, ICMP_CHECKSUM, SOURCE_PORT, TCP_CHECKSUM, UDP_CHECKSUM,
};
use crate::skb::{Skb, Write};

impl<A: Family> Packet<A> {
    /// Sets an address and, if the packet has one, its port.
    #[inline(always)]
    pub fn rewrite(&self, skb: Skb, end: End, address: A, port: u16) -> Result<(), Counter> {
        A::set_address(skb, self, end, address)?;
        if self.fragment == Fragment::Later {
            return Ok(());
        }
        if self.checksum_covers_addresses() {
            self.adjust(skb, Sum::of_change(self.address(end).words(), address.words()), true)?;
        }
        if self.has_flow() && port != self.port(end) {
            self.adjust(skb, Sum::ZERO.and_change(self.port(end), port), false)?;
            skb.store(self.port_offset(end), &port, 0)?;
        }
        Ok(())
    }

    /// Like [`Self::rewrite`], but most packets take one call into the kernel, not four.
    #[inline(always)]
    pub fn translate(&self, skb: Skb, end: End, address: A, port: u16) -> Result<(), Counter> {
        let to = match end {
            End::Source => Tuple { source: address, source_port: port, ..self.tuple },
            End::Destination => {
                Tuple { destination: address, destination_port: port, ..self.tuple }
            }
        };
        let is_plain =
            self.kind == Kind::Ports && self.fragment == Fragment::Whole && !self.has_options;
        is_plain
            .then(|| A::set_tuple_and_checksum(skb, self, &to, 0, Write::ByHelper))
            .flatten()
            .unwrap_or_else(|| self.rewrite(skb, end, address, port))
    }

    /// Gives a TCP or UDP packet without IP options a new tuple, and decrements its hop limit.
    #[inline(always)]
    pub fn forward_as(&self, skb: Skb, to: &Tuple<A>, way: Way) -> Result<(), Counter> {
        let write = way.pick(Write::Directly, Write::ByHelper);
        if let Some(written) = A::set_tuple_and_checksum(skb, self, to, 1, write) {
            return written;
        }
        A::set_tuple(skb, self, to, way)?;
        self.adjust(skb, Sum::of_addresses(&self.tuple, to), true)?;
        self.adjust(skb, Sum::of_change(&[self.tuple.ports()], &[to.ports()]), false)
    }

    /// Updates the transport checksum for a change to the bytes that it covers.
    #[inline(always)]
    pub(super) fn adjust(&self, skb: Skb, change: Sum, is_address: bool) -> Result<(), Counter> {
        // The helper handles checksums that the network card will finish. This flag makes it leave
        // a UDP checksum of 0 ("none") alone, and write a computed 0 as 0xffff.
        let zero = if self.tuple.is(protocol::UDP) { BPF_F_MARK_MANGLED_0 } else { 0 };
        let pseudo = if is_address { BPF_F_PSEUDO_HDR } else { 0 };
        skb.adjust_checksum(self.checksum_offset(), change.folded(), zero | pseudo)
    }

    /// Sets an address and its port in the packet that this ICMP error quotes.
    #[inline(always)]
    pub fn rewrite_quoted(
        &self,
        skb: Skb,
        quoted: &Self,
        end: End,
        address: A,
        port: u16,
    ) -> Result<(), Counter> {
        let port_change = Sum::ZERO.and_change(quoted.port(end), port);
        let mut change = A::set_address(skb, quoted, end, address)?.and(port_change);
        if port != quoted.port(end) {
            skb.store(quoted.port_offset(end), &port, 0)?;
        }

        // The quote may end before TCP's checksum.
        let is_udp = quoted.tuple.is(protocol::UDP);
        if let Some(old) =
            skb.load::<u16>(quoted.checksum_offset()).filter(|old| *old != 0 || !is_udp)
        {
            let mut covered = port_change;
            if quoted.checksum_covers_addresses() {
                covered = covered.and(Sum::of_change(quoted.address(end).words(), address.words()));
            }
            let new = match covered.applied_to(old) {
                0 if is_udp => 0xffff,
                new => new,
            };
            skb.store(quoted.checksum_offset(), &new, 0)?;
            change = change.and_change(old, new);
        }
        skb.adjust_checksum(self.checksum_offset(), change.folded(), 0)
    }

    #[inline(always)]
    pub fn port(&self, end: End) -> u16 {
        end.pick(self.tuple.source_port, self.tuple.destination_port)
    }

    #[inline(always)]
    fn port_offset(&self, end: End) -> u32 {
        let ports = self.kind == Kind::Ports;
        self.transport + if ports { end.pick(SOURCE_PORT, DESTINATION_PORT) } else { ECHO_ID }
    }

    #[inline(always)]
    fn checksum_offset(&self) -> u32 {
        self.transport
            + match self.tuple.protocol as u8 {
                protocol::TCP => TCP_CHECKSUM,
                protocol::UDP => UDP_CHECKSUM,
                _ => ICMP_CHECKSUM,
            }
    }

    #[inline(always)]
    fn checksum_covers_addresses(&self) -> bool {
        self.kind == Kind::Ports || A::ICMP_COVERS_ADDRESSES
    }
}
