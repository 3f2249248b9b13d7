//! Tells whether anything has changed that decides where the kernel sends a packet, or to which MAC.

use std::collections::HashMap;
use std::io;

use netlink_packet_core::{NetlinkBuffer, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use rtnetlink::MulticastGroup::{
    Ipv4Ifaddr, Ipv4Netconf, Ipv4Route, Ipv4Rule, Ipv6Ifaddr, Ipv6Netconf, Ipv6Route, Ipv6Rule,
    Link, Neigh, Nexthop, Tc,
};

use super::topology::is_floating;

/// A neighbour's or an address's message fits, and of any other only the type is read.
const BUFFER: usize = 1024;
/// A call returns after this many events, so that a flood of them cannot hold it up.
const MOST_EVENTS: usize = 4096;

pub struct RoutingEvents {
    socket: Socket,
    neighbours: Neighbours,
}

impl RoutingEvents {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        let v4 = [Ipv4Ifaddr, Ipv4Netconf, Ipv4Route, Ipv4Rule];
        let v6 = [Ipv6Ifaddr, Ipv6Netconf, Ipv6Route, Ipv6Rule];
        for group in [[Link, Neigh, Nexthop, Tc], v4, v6].concat() {
            socket.add_membership(group as u32)?;
        }
        Ok(Self { socket, neighbours: Neighbours::default() })
    }

    /// Since the last call. It does not wait.
    pub fn has_changed(&mut self) -> bool {
        let (mut has_changed, mut message) = (false, Vec::with_capacity(BUFFER));
        for _ in 0..MOST_EVENTS {
            message.clear();
            match self.socket.recv(&mut message, libc::MSG_DONTWAIT) {
                Ok(_) => has_changed |= self.is_change(&message),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return has_changed,
                // The socket has overflowed, so events are lost.
                Err(_) => (has_changed, self.neighbours) = (true, Neighbours::default()),
            }
        }
        true
    }

    fn is_change(&mut self, message: &[u8]) -> bool {
        let kind = NetlinkBuffer::new_checked(message).map(|message| message.message_type());
        if !matches!(kind, Ok(libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH | libc::RTM_NEWADDR)) {
            return true;
        }
        match NetlinkMessage::deserialize(message).map(|message| message.payload) {
            Ok(NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewNeighbour(neighbour))) => {
                self.neighbours.note(neighbour, true)
            }
            Ok(NetlinkPayload::InnerMessage(RouteNetlinkMessage::DelNeighbour(neighbour))) => {
                self.neighbours.note(neighbour, false)
            }
            Ok(NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewAddress(address))) => {
                !is_floating(&address)
            }
            _ => true,
        }
    }
}

/// The MAC of each neighbour that an event has named, by its device and address. Most events only say
/// that a neighbour has been confirmed, or has gone stale.
#[derive(Default)]
struct Neighbours(HashMap<(u32, String), Vec<u8>>);

impl Neighbours {
    /// Returns whether the neighbour's MAC may be another than before.
    fn note(
        &mut self,
        NeighbourMessage { header, attributes, .. }: NeighbourMessage,
        exists: bool,
    ) -> bool {
        // A bridge looks up its forwarding database after our redirect.
        if header.family == AddressFamily::Bridge {
            return false;
        }
        let (mut key, mut mac) = ((header.ifindex, String::new()), None);
        for attribute in attributes {
            match attribute {
                NeighbourAttribute::Destination(address) => key.1 = format!("{address:?}"),
                NeighbourAttribute::LinkLayerAddress(found) if exists => mac = Some(found),
                _ => {}
            }
        }
        match mac {
            Some(mac) => self.0.insert(key, mac.clone()) != Some(mac),
            None => self.0.remove(&key).is_some() || !exists,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use netlink_packet_route::neighbour::NeighbourAddress;

    use super::*;

    #[test]
    fn a_neighbour_counts_when_its_mac_is_new_or_gone_and_not_when_it_is_confirmed() {
        let mut neighbours = Neighbours::default();
        for (step, (host, mac, exists, is_change)) in [
            (2, Some(1), true, true),
            (2, Some(1), true, false),
            (3, None, true, false),
            (2, Some(9), true, true),
            (2, None, true, true),
            (2, Some(9), true, true),
            (2, Some(9), false, true),
        ]
        .into_iter()
        .enumerate()
        {
            let mut message = NeighbourMessage::default();
            let address = NeighbourAddress::Inet(Ipv4Addr::new(192, 0, 2, host));
            message.attributes.push(NeighbourAttribute::Destination(address));
            message
                .attributes
                .extend(mac.map(|mac| NeighbourAttribute::LinkLayerAddress(vec![mac; 6])));
            assert_eq!(neighbours.note(message, exists), is_change, "step {step}");
        }
    }
}
