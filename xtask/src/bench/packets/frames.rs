//! The packets that the benchmark sends: UDP, in a given number of bytes of IP.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail, ensure};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};

pub const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const ETHERNET_HEADER: usize = 14;

/// An Ethernet frame, as the server sends it.
pub fn frame(from: SocketAddr, to: SocketAddr, size: usize) -> Result<Vec<u8>> {
    let link = PacketBuilder::ethernet2(SERVER_MAC, GATEWAY_MAC);
    let net = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), 64),
        _ => bail!("{from} and {to} are of different address families"),
    };
    let (builder, mut bytes) = (net.udp(from.port(), to.port()), Vec::new());
    let payload = vec![0x5a; ETHERNET_HEADER + size - builder.size(0)];
    builder.write(&mut bytes, &payload)?;
    Ok(bytes)
}

/// An IP packet with no link header, as it comes out of the tunnel.
pub fn packet(from: SocketAddr, to: SocketAddr, size: usize) -> Result<Vec<u8>> {
    Ok(frame(from, to, size)?.split_off(ETHERNET_HEADER))
}

/// Makes the kernel drop the packet as soon as it looks at it: in IPv4 this byte is under the
/// header's checksum, and in IPv6 it makes the length too great.
pub fn corrupt(packet: &mut [u8]) {
    packet[4] ^= 0x40;
}

/// The source and destination of a request that left the uplink. Fails if a server would not accept
/// it. `None` for a frame that is not UDP, which the kernel sent itself.
pub fn endpoints_of(frame: &[u8]) -> Result<Option<(SocketAddr, SocketAddr)>> {
    let packet = SlicedPacket::from_ethernet(frame)?;
    let Some(TransportSlice::Udp(udp)) = packet.transport else { return Ok(None) };
    let (from, to, checksum): (IpAddr, IpAddr, _) = match packet.net {
        Some(NetSlice::Ipv4(net)) => {
            let header = net.header().to_header();
            ensure!(
                header.header_checksum == header.calc_header_checksum(),
                "the IP checksum is wrong"
            );
            (
                header.source.into(),
                header.destination.into(),
                udp.to_header().calc_checksum_ipv4(&header, udp.payload())?,
            )
        }
        Some(NetSlice::Ipv6(net)) => {
            let header = net.header().to_header();
            (
                header.source.into(),
                header.destination.into(),
                udp.to_header().calc_checksum_ipv6(&header, udp.payload())?,
            )
        }
        _ => return Ok(None),
    };
    ensure!(frame.starts_with(&SERVER_MAC), "the request is not addressed to the server's MAC");
    ensure!(udp.checksum() == checksum, "the UDP checksum is wrong");
    Ok(Some(((from, udp.source_port()).into(), (to, udp.destination_port()).into())))
}

pub fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
