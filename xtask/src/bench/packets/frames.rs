//! The packets that the benchmark sends, and the checks of those that it reads back.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail, ensure};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TcpOptionElement, TransportSlice};

pub const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const ETHERNET_HEADER: usize = 14;
/// A SYN's frame is shorter than this, and that of any other TCP segment is longer.
pub const LONGEST_OPENING: usize = 64;

/// What an IP packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// A UDP datagram, in an IP packet of this many bytes.
    Datagram(usize),
    /// Each side's first sequence number is 0.
    Syn {
        is_answer: bool,
    },
    Segment {
        sequence: u32,
        acknowledged: u32,
        bytes: u32,
        is_last: bool,
    },
}

/// An Ethernet frame, as a neighbour of the gateway sends it.
pub fn frame(from: SocketAddr, to: SocketAddr, content: Content) -> Result<Vec<u8>> {
    use TcpOptionElement::{MaximumSegmentSize, Noop, Timestamp, WindowScale};
    let link = PacketBuilder::ethernet2(SERVER_MAC, GATEWAY_MAC);
    let net = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), 64),
        _ => bail!("{from} and {to} are of different address families"),
    };
    let (from, to, mut out) = (from.port(), to.port(), Vec::new());
    match content {
        Content::Datagram(size) => {
            let builder = net.udp(from, to);
            let payload = vec![0x5a; ETHERNET_HEADER + size - builder.size(0)];
            builder.write(&mut out, &payload)?
        }
        Content::Syn { is_answer } => {
            let syn = net.tcp(from, to, 0, u16::MAX).syn();
            let options = [MaximumSegmentSize(1380), Noop, WindowScale(7)];
            (if is_answer { syn.ack(1) } else { syn }).options(&options)?.write(&mut out, &[])?
        }
        Content::Segment { sequence, acknowledged, bytes, is_last } => {
            let segment = net.tcp(from, to, sequence, 4096).ack(acknowledged);
            (if is_last { segment.fin() } else { segment })
                .options(&[Noop, Noop, Timestamp(1, 1)])?
                .write(&mut out, &vec![0x5a; bytes as usize])?
        }
    }
    Ok(out)
}

/// Makes the kernel drop the frame's packet as soon as it looks at it: in IPv4 this byte is under the
/// header's checksum, and in IPv6 it makes the length too great.
pub fn corrupt(frame: &mut [u8]) {
    frame[ETHERNET_HEADER + 4] ^= 0x40;
}

/// The source and destination of a request that left the uplink. Fails if a server would not accept
/// it. `None` for a frame that is neither TCP nor UDP, which the kernel sent itself.
pub fn endpoints_of(frame: &[u8]) -> Result<Option<(SocketAddr, SocketAddr)>> {
    let packet = SlicedPacket::from_ethernet(frame)?;
    let (from, to, is_intact): (IpAddr, IpAddr, _) = match (&packet.net, &packet.transport) {
        (Some(NetSlice::Ipv4(net)), Some(transport)) => {
            let header = net.header().to_header();
            let is_intact = match transport {
                TransportSlice::Udp(udp) => {
                    udp.checksum() == udp.to_header().calc_checksum_ipv4(&header, udp.payload())?
                }
                TransportSlice::Tcp(tcp) => {
                    tcp.checksum() == tcp.calc_checksum_ipv4(header.source, header.destination)?
                }
                _ => return Ok(None),
            };
            let is_intact = is_intact && header.header_checksum == header.calc_header_checksum();
            (header.source.into(), header.destination.into(), is_intact)
        }
        (Some(NetSlice::Ipv6(net)), Some(TransportSlice::Udp(udp))) => {
            let header = net.header().to_header();
            let sum = udp.to_header().calc_checksum_ipv6(&header, udp.payload())?;
            (header.source.into(), header.destination.into(), udp.checksum() == sum)
        }
        _ => return Ok(None),
    };
    ensure!(frame.starts_with(&SERVER_MAC), "the request is not addressed to the server's MAC");
    ensure!(is_intact, "a checksum is wrong");
    Ok(match packet.transport {
        Some(TransportSlice::Udp(udp)) => Some((udp.source_port(), udp.destination_port())),
        Some(TransportSlice::Tcp(tcp)) => Some((tcp.source_port(), tcp.destination_port())),
        _ => None,
    }
    .map(|(source, destination)| ((from, source).into(), (to, destination).into())))
}

pub fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
