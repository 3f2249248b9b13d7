//! All that differs between IPv4 and IPv6. The rest of the programs is generic over it.

use aya_ebpf::bindings::{__sk_buff, BPF_F_RECOMPUTE_CSUM};
use wgnode_abi::flow::{Tuple, Way};
use wgnode_abi::{Address, Counter, V4, V6, protocol};

use crate::maps::Tables;
use crate::packet::checksum::Sum;
use crate::packet::{End, Ipv4Header, Ipv6Header, Kind, Packet, Piece};
use crate::skb::{Plain, Skb};

pub trait Family: Address + Tables + Plain {
    /// In network order.
    const ETHER_TYPE: u32;
    const ICMP: u8;
    /// Whether ICMP's checksum covers the addresses, as TCP's and UDP's do.
    const ICMP_COVERS_ADDRESSES: bool;
    /// The type and the code of "port unreachable".
    const PORT_UNREACHABLE: [u8; 2];
    type Header: Plain;

    /// Reads the IP header at `packet.start`, and leaves `packet.transport` after it.
    fn parse(skb: Skb, packet: &mut Packet<Self>) -> Option<()>;
    /// [`Packet::read`], in the way that suits the verifier.
    fn read(skb: Skb, packet: &mut Packet<Self>) -> bool;
    fn icmp_kind(icmp_type: u8) -> Kind;

    /// Writes one address. Returns by how much the header's bytes changed, which matters to an ICMP
    /// error that quotes them.
    fn set_address(skb: Skb, packet: &Packet<Self>, end: End, to: Self) -> Result<Sum, Counter>;

    /// Writes both addresses and both ports of a packet without options, and takes one hop off.
    fn set_tuple(
        skb: Skb,
        packet: &Packet<Self>,
        to: &Tuple<Self>,
        way: Way,
    ) -> Result<(), Counter>;

    fn icmp_header(source: Self, destination: Self, payload: u16) -> Self::Header;
}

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
        packet.piece = Piece::of(fragment & 0x1fff != 0, fragment & 0x2000 != 0);
        packet.fragment_id = header.id.into();
        packet.fragment_protocol = header.protocol;
        if header.version_and_length >> 4 != 4 || header_length < size_of::<Ipv4Header>() as u32 {
            packet.kind = Kind::Malformed;
        }
        Some(())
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
        let head = Ipv4Header::third_word(packet, 0, Sum::of_change(old.words(), to.words()));
        skb.store(
            packet.start + Ipv4Header::TIME_TO_LIVE,
            &[head, source.0[0], destination.0[0]],
            0,
        )?;
        // The header's own checksum has made up for the change.
        Ok(Sum::ZERO)
    }

    #[inline(always)]
    fn set_tuple(
        skb: Skb,
        packet: &Packet<Self>,
        to: &Tuple<Self>,
        way: Way,
    ) -> Result<(), Counter> {
        let head = Ipv4Header::third_word(packet, 1, Sum::of_addresses(&packet.tuple, to));
        let words = [head, to.source.0[0], to.destination.0[0], to.ports()];
        match way {
            Way::Outbound => skb.overwrite(packet.start + Ipv4Header::TIME_TO_LIVE, &words),
            Way::Inbound => skb.store(packet.start + Ipv4Header::TIME_TO_LIVE, &words, 0),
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

impl Family for V6 {
    const ETHER_TYPE: u32 = 0x86ddu16.to_be() as u32;
    const ICMP: u8 = protocol::ICMPV6;
    const ICMP_COVERS_ADDRESSES: bool = true;
    const PORT_UNREACHABLE: [u8; 2] = [1, 4];
    type Header = Ipv6Header;

    #[inline(always)]
    fn read(skb: Skb, packet: &mut Packet<Self>) -> bool {
        wgn_read_ipv6(skb.0, packet) != 0
    }

    #[inline(always)]
    fn parse(skb: Skb, packet: &mut Packet<Self>) -> Option<()> {
        const HOP_BY_HOP: u8 = 0;
        const ROUTING: u8 = 43;
        const FRAGMENT: u8 = 44;
        const AUTHENTICATION: u8 = 51;
        const DESTINATION_OPTIONS: u8 = 60;
        const MOST_HEADERS: usize = 4;

        let header: Ipv6Header = skb.load(packet.start)?;
        packet.tuple.source = header.source;
        packet.tuple.destination = header.destination;
        packet.transport = packet.start + size_of::<Ipv6Header>() as u32;
        packet.length =
            size_of::<Ipv6Header>() as u32 + u32::from(u16::from_be(header.payload_length));
        packet.hop_limit = header.hop_limit;

        let mut next = header.next_header;
        for _ in 0..=MOST_HEADERS {
            let chained = matches!(
                next,
                HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS
            );
            if !chained || packet.piece == Piece::Later {
                packet.tuple.protocol = next.into();
                return Some(());
            }
            let Some([first, second]) = skb.load::<[u32; 2]>(packet.transport) else { break };
            let [following, length, high, low] = first.to_ne_bytes();
            if next == FRAGMENT {
                let fragment = u16::from_be_bytes([high, low]);
                packet.piece = Piece::of(fragment & 0xfff8 != 0, true);
                packet.fragment_id = second;
                packet.fragment_protocol = following;
                packet.transport += 8;
            } else if next == ROUTING || next == AUTHENTICATION {
                // One hides the true destination, and the other would not survive translation.
                break;
            } else {
                packet.transport += (u32::from(length) + 1) * 8;
            }
            packet.has_options = true;
            next = following;
        }
        packet.kind = Kind::Malformed;
        Some(())
    }

    #[inline(always)]
    fn icmp_kind(icmp_type: u8) -> Kind {
        match icmp_type {
            128 => Kind::EchoRequest,
            129 => Kind::EchoReply,
            1..=4 => Kind::IcmpError,
            _ => Kind::Other,
        }
    }

    #[inline(always)]
    fn set_address(skb: Skb, packet: &Packet<Self>, end: End, to: Self) -> Result<Sum, Counter> {
        // With no header checksum to make up for it, the change must enter the sum that the network
        // card took of the whole packet. In a quoted header the ICMP checksum makes up for it.
        let flags = if packet.is_quoted { 0 } else { BPF_F_RECOMPUTE_CSUM };
        let offset = end.pick(Ipv6Header::SOURCE, Ipv6Header::DESTINATION);
        skb.store(packet.start + offset, &to, flags)?;
        Ok(Sum::of_change(packet.address(end).words(), to.words()))
    }

    #[inline(always)]
    fn set_tuple(skb: Skb, packet: &Packet<Self>, to: &Tuple<Self>, _: Way) -> Result<(), Counter> {
        let header = size_of::<Ipv6Header>() as u32;
        let [high, low] = ((packet.length - header) as u16).to_be_bytes();
        let head = [high, low, packet.tuple.protocol as u8, packet.hop_limit.wrapping_sub(1)];
        let ([a, b, c, d], [e, f, g, h]) = (to.source.0, to.destination.0);
        let words = [u32::from_ne_bytes(head), a, b, c, d, e, f, g, h];
        skb.store(packet.start + Ipv6Header::PAYLOAD_LENGTH, &words, BPF_F_RECOMPUTE_CSUM)?;
        skb.store(packet.start + header, &to.ports(), 0)
    }

    #[inline(always)]
    fn icmp_header(source: Self, destination: Self, payload: u16) -> Ipv6Header {
        Ipv6Header {
            version_and_label: 0x6000_0000u32.to_be(),
            payload_length: payload.to_be(),
            next_header: Self::ICMP,
            hop_limit: 64,
            source,
            destination,
        }
    }
}

/// A global function, which the verifier checks by itself. Inlined, it would walk the rest of each
/// program once for every chain of extension headers.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn wgn_read_ipv6(context: *mut __sk_buff, packet: *mut Packet<V6>) -> u32 {
    // SAFETY: its one caller passes a reference. The verifier wants the check for null.
    unsafe { packet.as_mut() }.and_then(|packet| packet.read_inline(Skb(context))).is_some().into()
}
