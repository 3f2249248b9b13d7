//! The packets that the benchmark sends: UDP in 64 bytes of IPv4.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Result, bail, ensure};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};

pub const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 2), 9000);
pub const ETHERNET_HEADER: usize = 14;
const PAYLOAD: [u8; 36] = [0x5a; 36];

fn frame(from: SocketAddrV4, to: SocketAddrV4) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let net = PacketBuilder::ethernet2(SERVER_MAC, GATEWAY_MAC).ipv4(
        from.ip().octets(),
        to.ip().octets(),
        64,
    );
    net.udp(from.port(), to.port()).write(&mut bytes, &PAYLOAD)?;
    Ok(bytes)
}

/// As it comes out of the tunnel, with no link header.
pub fn request(from: SocketAddrV4) -> Result<Vec<u8>> {
    Ok(frame(from, SERVER)?.split_off(ETHERNET_HEADER))
}

pub fn reply(to: SocketAddrV4) -> Result<Vec<u8>> {
    frame(SERVER, to)
}

/// Spoils the header checksum, so that the kernel drops the packet as soon as it looks at it.
pub fn spoil(packet: &mut [u8]) {
    packet[10] ^= 0x55;
}

/// The source of a request as it left the uplink, which must be one that a server would accept.
pub fn source_of(frame: &[u8]) -> Result<SocketAddrV4> {
    let packet = SlicedPacket::from_ethernet(frame)?;
    let (Some(NetSlice::Ipv4(net)), Some(TransportSlice::Udp(udp))) =
        (packet.net, packet.transport)
    else {
        bail!("the uplink sent something other than UDP");
    };
    let header = net.header().to_header();
    ensure!(frame.starts_with(&SERVER_MAC), "the request is not addressed to the server's MAC");
    ensure!(header.header_checksum == header.calc_header_checksum(), "the IP checksum is wrong");
    ensure!(
        udp.checksum() == udp.to_header().calc_checksum_ipv4(&header, udp.payload())?,
        "the UDP checksum is wrong"
    );
    Ok(SocketAddrV4::new(header.source.into(), udp.source_port()))
}

pub fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
