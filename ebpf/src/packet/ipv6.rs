//! Parses and rewrites IPv6 headers.

use aya_ebpf::bindings::{__sk_buff, BPF_F_RECOMPUTE_CSUM};
use wgnode_abi::flow::{Tuple, Way};
use wgnode_abi::{Address, Counter, V6, protocol};

use super::checksum::Sum;
use super::family::Family;
use super::fields::{End, Fragment, Kind, Packet};
use super::headers::Ipv6Header;
use crate::skb::{Skb, Write};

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
            if !chained || packet.fragment == Fragment::Later {
                packet.tuple.protocol = next.into();
                return Some(());
            }
            let Some([first, second]) = skb.load::<[u32; 2]>(packet.transport) else { break };
            let [following, length, high, low] = first.to_ne_bytes();
            if next == FRAGMENT {
                let fragment = u16::from_be_bytes([high, low]);
                packet.fragment = Fragment::of(fragment & 0xfff8 != 0, true);
                packet.fragment_id = second;
                packet.fragment_protocol = following;
                packet.transport += 8;
            } else if next == ROUTING || next == AUTHENTICATION {
                // A routing header hides the final destination, and translation would break an
                // authentication header.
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
    fn narrowed(address: &V6) -> Self {
        *address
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
        // IPv6 has no header checksum to cancel the change, so the sum that the network card took
        // of the whole packet (`CHECKSUM_COMPLETE`) must be updated. In a quoted header, the ICMP
        // checksum cancels it.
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

    /// The headers would not fit on the stack.
    #[inline(always)]
    fn set_tuple_and_checksum(
        _: Skb,
        _: &Packet<Self>,
        _: &Tuple<Self>,
        _: u8,
        _: Write,
    ) -> Option<Result<(), Counter>> {
        None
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

/// A global function, which the verifier checks once, on its own. If it were inlined, the verifier
/// would walk the rest of each program once for every chain of extension headers.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn wgn_read_ipv6(context: *mut __sk_buff, packet: *mut Packet<V6>) -> u32 {
    // SAFETY: the only caller passes a reference. The verifier requires the null check.
    unsafe { packet.as_mut() }.and_then(|packet| packet.read_inline(Skb(context))).is_some().into()
}
