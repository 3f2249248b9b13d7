//! Turns rtnetlink's messages into the topology's plain data.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;
use netlink_packet_core::{NlasIterator, Parseable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{
    AddressAttribute, AddressFlags, AddressMessage, AddressProtocol, AddressScope,
};
use netlink_packet_route::link::{
    InfoData, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteType,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};

use super::model::{Address, FLOATING_PROTOCOL, Link, Route};
use super::rule::Rule;

/// Decodes a message whose fixed header has this many bytes. An attribute that a newer kernel has
/// changed is left out, since a link that is left out would get no programs.
pub fn decode<M: Parseable<[u8]>>(payload: &[u8], header: usize) -> Option<M> {
    M::parse(payload).ok().or_else(|| {
        let (header, attributes) = payload.split_at_checked(header)?;
        let mut kept = header.to_vec();
        for attribute in NlasIterator::new(attributes).map_while(Result::ok) {
            let length = usize::from(attribute.length());
            let bytes = &attribute.into_inner()[..length];
            if M::parse(&[header, bytes].concat()).is_ok() {
                kept.extend(bytes);
                kept.resize(kept.len().next_multiple_of(4), 0);
            }
        }
        M::parse(&kept).ok()
    })
}

pub fn link(message: LinkMessage) -> Link {
    let mut link = Link {
        index: message.header.index,
        name: String::new(),
        alias: String::new(),
        kind: None,
        layer: message.header.link_layer_type,
        mtu: 0,
        is_up: message.header.flags.contains(LinkFlags::Up),
        has_carrier: message.header.flags.contains(LinkFlags::LowerUp),
        controller: None,
        is_external: false,
        port: None,
    };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::IfAlias(alias) => link.alias = alias,
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Controller(index) => link.controller = Some(index),
            LinkAttribute::LinkInfo(infos) => infos.into_iter().for_each(|info| match info {
                LinkInfo::Kind(kind) => link.kind = Some(kind),
                LinkInfo::Data(InfoData::Vxlan(options)) => {
                    link.is_external = options.contains(&InfoVxlan::CollectMetadata(true));
                    link.port = options.iter().find_map(|option| match option {
                        InfoVxlan::Port(port) => Some(*port),
                        _ => None,
                    });
                }
                _ => {}
            }),
            _ => {}
        }
    }
    link
}

/// Only addresses of global scope: the others are never a source for forwarded packets.
pub fn address(message: &AddressMessage) -> Option<Address> {
    let (mut local, mut other, mut flags) = (None, None, AddressFlags::empty());
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(address) => local = Some(*address),
            // On a point-to-point link, IFA_ADDRESS is the remote end's address.
            AddressAttribute::Address(address) => other = Some(*address),
            AddressAttribute::Flags(all) => flags = *all,
            _ => {}
        }
    }
    let not_primary = AddressFlags::Secondary | AddressFlags::Tentative | AddressFlags::Deprecated;
    let subnet = IpNetwork::new(local.or(other)?, message.header.prefix_len).ok()?;
    (message.header.scope == AddressScope::Universe).then_some(Address {
        link: message.header.index,
        subnet,
        is_primary: !flags.intersects(not_primary),
    })
}

/// Whether the address is one that wgnode holds for a network. The kernel reports each renewal of
/// its lifetime as a new address, and its coming and going also as a change of routes.
pub fn is_floating(message: &AddressMessage) -> bool {
    let mark = AddressAttribute::Protocol(AddressProtocol::Other(FLOATING_PROTOCOL));
    message.attributes.contains(&mark)
}

/// Parses a route message into one [`Route`] for each next hop.
pub fn next_hops(message: &RouteMessage) -> Vec<Route> {
    let Some((table, destination)) = table_and_destination(message) else { return Vec::new() };
    let router = |attributes: &[RouteAttribute]| {
        attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Gateway(address) => ip(address),
            _ => None,
        })
    };
    let (mut source, mut metric, mut hops) = (None, 0, Vec::new());
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::Oif(index) => hops.push((Some(*index), router(&message.attributes))),
            RouteAttribute::MultiPath(paths) => hops.extend(
                paths.iter().map(|hop| (Some(hop.interface_index), router(&hop.attributes))),
            ),
            _ => {}
        }
    }
    match message.header.kind {
        RouteType::Unicast => {}
        RouteType::BlackHole | RouteType::Unreachable | RouteType::Prohibit => {
            hops = vec![(None, None)]
        }
        _ => hops.clear(),
    }
    let is_link_local = matches!(destination.ip(), IpAddr::V6(v6) if v6.is_unicast_link_local());
    let is_implied = message.header.protocol == RouteProtocol::Kernel;
    let route =
        |(link, router)| Route { destination, link, router, source, table, metric, is_implied };
    hops.into_iter().filter(|_| !is_link_local).map(route).collect()
}

/// The table and the prefix of a route that delivers packets to the node itself.
pub fn local_route(message: &RouteMessage) -> Option<(u32, IpNetwork)> {
    let kinds = [RouteType::Local, RouteType::Broadcast, RouteType::Anycast];
    table_and_destination(message).filter(|_| kinds.contains(&message.header.kind))
}

fn table_and_destination(
    RouteMessage { header, attributes, .. }: &RouteMessage,
) -> Option<(u32, IpNetwork)> {
    let (mut table, mut base) = (header.table.into(), anywhere(header.address_family)?.ip());
    for attribute in attributes {
        match attribute {
            RouteAttribute::Table(number) => table = *number,
            RouteAttribute::Destination(address) => base = ip(address)?,
            _ => {}
        }
    }
    Some((table, IpNetwork::new(base, header.destination_prefix_length).ok()?))
}

/// `None` for a rule that looks into no table.
pub fn rule(RuleMessage { header, attributes, .. }: &RuleMessage) -> Option<Rule> {
    let mut rule = Rule::to_table(header.table.into(), anywhere(header.family)?);
    (rule.is_inverted, rule.has_other_selectors) =
        (header.flags.contains(RuleFlags::Invert), header.tos != 0);
    for attribute in attributes {
        match attribute {
            RuleAttribute::Priority(priority) => rule.priority = *priority,
            RuleAttribute::Table(number) => rule.table = *number,
            RuleAttribute::Destination(base) => {
                rule.to = IpNetwork::new(*base, header.dst_len).ok()?
            }
            RuleAttribute::Source(base) => {
                rule.from = IpNetwork::new(*base, header.src_len).ok()?
            }
            RuleAttribute::Iifname(name) => rule.input = Some(name.clone()),
            // Only the node's own packets have an output device, and the kernel sends them from `lo`.
            RuleAttribute::Oifname(_) => rule.input = Some("lo".to_owned()),
            RuleAttribute::FwMark(mark) => rule.needs_mark = *mark != 0,
            RuleAttribute::SuppressPrefixLen(length) => {
                rule.suppresses_up_to = u8::try_from(*length).ok()
            }
            RuleAttribute::UidRange(_)
            | RuleAttribute::IpProtocol(_)
            | RuleAttribute::SourcePortRange(_)
            | RuleAttribute::DestinationPortRange(_) => rule.has_other_selectors = true,
            _ => {}
        }
    }
    (header.action == RuleAction::ToTable).then_some(rule)
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}

fn anywhere(family: AddressFamily) -> Option<IpNetwork> {
    match family {
        AddressFamily::Inet => IpNetwork::new(Ipv4Addr::UNSPECIFIED.into(), 0).ok(),
        AddressFamily::Inet6 => IpNetwork::new(Ipv6Addr::UNSPECIFIED.into(), 0).ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use netlink_packet_core::{DefaultNla, Emitable};

    use super::*;

    #[test]
    fn an_attribute_that_cannot_be_decoded_does_not_hide_its_link() {
        const IFLA_TXQLEN: u16 = 13;
        let mut message = LinkMessage::default();
        message.attributes = vec![
            LinkAttribute::Other(DefaultNla::new(IFLA_TXQLEN, vec![1])),
            LinkAttribute::IfName("new0".to_owned()),
        ];
        let mut payload = vec![0; message.buffer_len()];
        message.emit(&mut payload);
        assert!(LinkMessage::parse(&payload[..]).is_err());
        assert_eq!(link(decode(&payload, 16).unwrap()).name, "new0");
    }
}
