//! Parses and rewrites IPv4 headers.

use wgnode_abi::flow::{Tuple, Way};
use wgnode_abi::{Address, Counter, V4, V6, protocol};

use super::checksum::Sum;
use super::family::Family;
use super::fields::{End, Fragment, Kind, Packet};
use super::headers::Ipv4Header;
use crate::skb::{Skb, Write};

impl Family for V4 {
    const ETHER_TYPE: u32 = 0x0800u16.to_be() as u32;
    const ICMP: u8 = protocol::ICMP;
    const ICMP_COVERS_ADDRESSES: bool = false;
    const PORT_UNREACHABLE: [u8; 2] = [3, 3];
    type Header = Ipv4Header;

    #[inline(always)]
    fn read(skb: Skb, packet: &mut Packet<Self>) -> bool {
        packet.read_inline(skb).is_some()
    }

    #[inline(always)]
    fn parse(skb: Skb, packet: &mut Packet<Self>) -> Option<()> {
        let header: Ipv4Header = skb.in_place(packet.start).or_else(|| skb.load(packet.start))?;
        let header_length = u32::from(header.version_and_length & 0xf) * 4;
        let fragment = u16::from_be(header.fragment);
        packet.tuple.source = header.source;
        packet.tuple.destination = header.destination;
        packet.tuple.protocol = header.protocol.into();
        packet.transport = packet.start + header_length;
        packet.length = u16::from_be(header.length).into();
        packet.hop_limit = header.time_to_live;
        packet.header_checksum = header.checksum;
        packet.has_options = header_length != size_of::<Ipv4Header>() as u32;
        packet.fragment = Fragment::of(fragment & 0x1fff != 0, fragment & 0x2000 != 0);
        packet.fragment_id = header.id.into();
        packet.fragment_protocol = header.protocol;
        if header.version_and_length >> 4 != 4 || header_length < size_of::<Ipv4Header>() as u32 {
            packet.kind = Kind::Malformed;
        }
        Some(())
    }

    #[inline(always)]
    fn narrowed(address: &V6) -> Self {
        Self([address.0[3]])
    }

    #[inline(always)]
    fn icmp_kind(icmp_type: u8) -> Kind {
        match icmp_type {
            8 => Kind::EchoRequest,
            0 => Kind::EchoReply,
            3 | 11 | 12 => Kind::IcmpError,
            _ => Kind::Other,
        }
    }

    #[inline(always)]
    fn set_address(skb: Skb, packet: &Packet<Self>, end: End, to: Self) -> Result<Sum, Counter> {
        let (mut source, mut destination) = (packet.tuple.source, packet.tuple.destination);
        let old = core::mem::replace(end.pick(&mut source, &mut destination), to);
        let head = third_word(packet, 0, Sum::of_change(old.words(), to.words()));
        skb.store(
            packet.start + Ipv4Header::TIME_TO_LIVE,
            &[head, source.0[0], destination.0[0]],
            0,
        )?;
        // The updated header checksum cancels the change, so the header's sum is the same.
        Ok(Sum::ZERO)
    }

    #[inline(always)]
    fn set_tuple(
        skb: Skb,
        packet: &Packet<Self>,
        to: &Tuple<Self>,
        way: Way,
    ) -> Result<(), Counter> {
        let head = third_word(packet, 1, Sum::of_addresses(&packet.tuple, to));
        let words = [head, to.source.0[0], to.destination.0[0], to.ports()];
        match way {
            Way::Outbound => skb.overwrite(packet.start + Ipv4Header::TIME_TO_LIVE, &words),
            Way::Inbound => skb.store(packet.start + Ipv4Header::TIME_TO_LIVE, &words, 0),
        }
    }

    #[inline(always)]
    fn set_tuple_and_checksum(
        skb: Skb,
        packet: &Packet<Self>,
        to: &Tuple<Self>,
        hops: u8,
        write: Write,
    ) -> Option<Result<(), Counter>> {
        let (from, at) = (&packet.tuple, packet.start + size_of::<Ipv4Header>() as u32);
        let addresses = Sum::of_addresses(from, to);
        let change = addresses.and(Sum::of_change(&[from.ports()], &[to.ports()]));
        let [head, source, destination] =
            [third_word(packet, hops, addresses), to.source.0[0], to.destination.0[0]];
        let offset = packet.start + Ipv4Header::TIME_TO_LIVE;
        if from.is(protocol::TCP) {
            let [_, sequence, acknowledged, flags, last] = skb.in_place::<[u32; 5]>(at)?;
            let [old, urgent] = halves(last);
            let last = word([change.applied_to(old), urgent]);
            let words =
                [head, source, destination, to.ports(), sequence, acknowledged, flags, last];
            is_finished(skb, packet, old).then(|| skb.write(offset, &words, write))
        } else {
            let [length, old] = halves(skb.in_place::<[u32; 2]>(at)?[1]);
            let new = match change.applied_to(old) {
                _ if old == 0 => 0,
                0 => 0xffff,
                new => new,
            };
            let words = [head, source, destination, to.ports(), word([length, new])];
            is_finished(skb, packet, old).then(|| skb.write(offset, &words, write))
        }
    }

    #[inline(always)]
    fn icmp_header(source: Self, destination: Self, payload: u16) -> Ipv4Header {
        let mut header = Ipv4Header {
            version_and_length: 0x45,
            service: 0,
            length: (size_of::<Ipv4Header>() as u16 + payload).to_be(),
            id: 0,
            fragment: 0,
            time_to_live: 64,
            protocol: Self::ICMP,
            checksum: 0,
            source,
            destination,
        };
        header.checksum = Sum::of(&header.words()).checksum();
        header
    }
}

/// The third word of the IPv4 header: the time to live less `hops`, the protocol, and the
/// checksum updated for that and for `change`.
#[inline(always)]
fn third_word(packet: &Packet<V4>, hops: u8, change: Sum) -> u32 {
    let half = |ttl: u8| u16::from_ne_bytes([ttl, packet.tuple.protocol as u8]);
    let (before, after) = (half(packet.hop_limit), half(packet.hop_limit.wrapping_sub(hops)));
    word([after, change.and_change(before, after).applied_to(packet.header_checksum)])
}

/// Whether a TCP or UDP checksum is certainly final. One that a device will finish holds just the sum
/// of the pseudo-header, and only the kernel's helpers know whether that is so by chance.
#[inline(always)]
fn is_finished(skb: Skb, packet: &Packet<V4>, checksum: u16) -> bool {
    let (tuple, length) =
        (&packet.tuple, packet.length.wrapping_sub(size_of::<Ipv4Header>() as u32));
    let rest = (tuple.protocol << 16 | length & 0xffff).to_be();
    let pseudo_header = !Sum::of(&[tuple.source.0[0], tuple.destination.0[0], rest]).checksum();
    skb.segment_size() == 0 && checksum != pseudo_header
}

/// The programs are built for little-endian machines only.
#[inline(always)]
fn halves(word: u32) -> [u16; 2] {
    [word as u16, (word >> 16) as u16]
}

#[inline(always)]
fn word([first, second]: [u16; 2]) -> u32 {
    u32::from(second) << 16 | u32::from(first)
}
