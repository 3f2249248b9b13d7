//! Tells a link that an address is now here: by gratuitous ARP (RFC 5227), or by an unsolicited
//! neighbour advertisement (RFC 4861, 7.2.6). Both need `CAP_NET_RAW`.

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use etherparse::icmpv6::NeighborAdvertisementHeader;
use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, Ethernet2Header, Icmpv6Type, PacketBuilder,
};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, sendto, socket};

use super::placement::Placed;

type Mac = [u8; 6];

const EVERYONE: Mac = [0xff; 6];
const ALL_NODES: (Mac, Ipv6Addr) =
    ([0x33, 0x33, 0, 0, 0, 1], Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1));
/// The type and the length of the option "target link-layer address".
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

pub fn announce(Placed { address, link }: Placed) -> Result<()> {
    send(link, |mac| announcement(address, mac))
        .with_context(|| format!("cannot announce {address}"))
}

/// Sends `payload` to every host on the link.
pub fn broadcast(link: u32, ether_type: u16, payload: &[u8]) -> Result<()> {
    send(link, |source| {
        let header =
            Ethernet2Header { source, destination: EVERYONE, ether_type: ether_type.into() };
        Ok([&header.to_bytes(), payload].concat())
    })
}

fn announcement(address: IpAddr, mac: Mac) -> Result<Vec<u8>> {
    let mut frame = Vec::new();
    match address {
        IpAddr::V4(address) => {
            let (kinds, own) = ((ArpHardwareId::ETHERNET, EtherType::IPV4), address.octets());
            let request =
                ArpPacket::new(kinds.0, kinds.1, ArpOperation::REQUEST, &mac, &own, &[0; 6], &own)?;
            PacketBuilder::ethernet2(mac, EVERYONE).arp(request).write(&mut frame)?;
        }
        IpAddr::V6(address) => {
            let flags =
                NeighborAdvertisementHeader { router: false, solicited: false, r#override: true };
            PacketBuilder::ethernet2(mac, ALL_NODES.0)
                .ipv6(address.octets(), ALL_NODES.1.octets(), u8::MAX)
                .icmpv6(Icmpv6Type::NeighborAdvertisement(flags))
                .write(&mut frame, &[&address.octets()[..], &TARGET_MAC_OPTION, &mac].concat())?;
        }
    }
    Ok(frame)
}

/// A link without a MAC has no neighbours to tell.
fn send(link: u32, frame: impl FnOnce(Mac) -> Result<Vec<u8>>) -> Result<()> {
    let mut links = getifaddrs()?.filter_map(|entry| entry.address?.as_link_addr().copied());
    let found =
        links.find(|own| own.ifindex() == link as usize && own.hatype() == libc::ARPHRD_ETHER);
    let Some((own, mac)) = found.and_then(|own| Some((own, own.addr()?))) else { return Ok(()) };
    let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)
        .context("opening a packet socket, which needs CAP_NET_RAW")?;
    sendto(socket.as_raw_fd(), &frame(mac)?, &own, MsgFlags::MSG_DONTWAIT)?;
    // Closing a packet socket waits for an RCU grace period, which a takeover must not.
    tokio::task::spawn_blocking(move || drop(socket));
    Ok(())
}
