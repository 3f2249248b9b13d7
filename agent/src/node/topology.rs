//! The node's links, addresses and routes, read over rtnetlink.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnetwork::IpNetwork;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType,
};
use rtnetlink::{Handle, RouteMessageBuilder};
use wgnode_api::ObjectId;
use wgnode_core::desired::device_name;
use wgnode_core::guard::{ReservedKind, ReservedPrefix};
use wgnode_core::pool::Family;

/// wgnode marks its devices with a link alias: this prefix, then the network's `namespace/name`.
pub const ALIAS_PREFIX: &str = "wgnode:";

#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub kind: Option<InfoKind>,
    pub layer: LinkLayerType,
    pub mtu: u32,
    pub is_up: bool,
    /// The bridge or bond that this link is a port of.
    pub controller: Option<u32>,
    /// Whether this is a VXLAN device in external mode, which takes the remote address from each
    /// packet's route.
    pub is_external: bool,
}

#[derive(Clone, Debug)]
pub struct Address {
    pub link: u32,
    /// The address, with its subnet's prefix length.
    pub subnet: IpNetwork,
    /// False for a secondary, temporary, tentative or deprecated address.
    pub is_primary: bool,
}

#[derive(Clone, Debug)]
pub struct Route {
    pub destination: IpNetwork,
    /// `None` for a blackhole, unreachable or prohibit route.
    pub link: Option<u32>,
    pub router: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub in_main_table: bool,
    pub metric: u32,
    /// Whether the kernel added this route itself, for an address's subnet.
    pub is_implied: bool,
}

impl Link {
    /// The network that this device serves, if it is ours.
    pub fn network(&self) -> Option<ObjectId> {
        let id = ObjectId::try_from(self.alias.strip_prefix(ALIAS_PREFIX)?.to_owned()).ok()?;
        (device_name(&id) == self.name).then_some(id)
    }

    /// Whether wgnode has marked this link. This holds even where [`Self::network`] is `None`
    /// because a long name was cut to the 255 bytes of a link alias.
    pub fn is_ours(&self) -> bool {
        self.alias.starts_with(ALIAS_PREFIX)
    }
}

impl Topology {
    pub async fn read(handle: &Handle) -> Result<Self> {
        let links: Vec<_> =
            handle.link().get().execute().try_collect().await.context("listing links")?;
        let addresses: Vec<_> =
            handle.address().get().execute().try_collect().await.context("listing addresses")?;
        let routes = handle.route().get(RouteMessage::default()).execute();
        let routes: Vec<_> = routes.try_collect().await.context("listing routes")?;
        Ok(Self {
            links: links.into_iter().map(link).collect(),
            addresses: addresses.iter().filter_map(address).collect(),
            routes: routes.iter().flat_map(next_hops).collect(),
        })
    }

    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn addresses_on(&self, link: u32) -> impl Iterator<Item = &Address> {
        self.addresses.iter().filter(move |address| address.link == link)
    }

    pub fn routes_on(&self, link: u32) -> impl Iterator<Item = &Route> {
        self.routes.iter().filter(move |route| route.link == Some(link))
    }

    pub fn default_route(&self, family: Family) -> Option<&Route> {
        let is_default = |route: &&Route| {
            route.destination.prefix() == 0
                && Family::of(route.destination.ip()) == family
                && route.link.is_some()
        };
        self.routes
            .iter()
            .filter(is_default)
            .min_by_key(|route| (!route.in_main_table, route.metric))
    }

    /// The source for packets that leave by `link`, if it has an address of its own.
    pub fn source_on(&self, link: u32, family: Family) -> Option<IpAddr> {
        let default = self.default_route(family).filter(|route| route.link == Some(link));
        let candidates = self.addresses_on(link).filter(|a| Family::of(a.subnet.ip()) == family);
        let rank = |address: &&Address| {
            let router = default.and_then(|route| route.router);
            let is_local = matches!(address.subnet.ip(), IpAddr::V6(v6) if v6.is_unique_local());
            let is_host_prefix = address.subnet == IpNetwork::from(address.subnet.ip());
            let beside_router = router.is_some_and(|router| address.subnet.contains(router));
            // A /32 or /128 beside other addresses is usually a virtual IP, which may move to
            // another node.
            (!address.is_primary, !beside_router, is_local, is_host_prefix)
        };
        (default.and_then(|route| route.source))
            .or_else(|| candidates.min_by_key(rank).map(|address| address.subnet.ip()))
    }

    /// The source address on the default route's link, or else on the first link that has one.
    pub fn main_address(&self, family: Family) -> Option<IpAddr> {
        let others = self.links.iter().filter(|link| link.is_up && !link.is_ours());
        let preferred = self.default_route(family).and_then(|route| route.link);
        (preferred.into_iter().chain(others.map(|link| link.index)))
            .find_map(|link| self.source_on(link, family))
    }

    /// The node's addresses, routes and routers, without those of the link `except`.
    pub fn reserved(&self, except: Option<u32>) -> Vec<ReservedPrefix> {
        self.reserved_on(|link| except.is_none() || link != except)
    }

    /// The addresses, routes and routers of the links that `includes` selects by index. It is
    /// called with `None` for a route that has no link.
    pub fn reserved_on(&self, includes: impl Fn(Option<u32>) -> bool) -> Vec<ReservedPrefix> {
        let owner = |index: Option<u32>| match index.and_then(|index| self.link(index)) {
            Some(link) => link.network().map_or(link.name.clone(), |id| format!("Wireguard {id}")),
            None => "this node".to_owned(),
        };
        let is_ours = |index: Option<u32>| {
            index.and_then(|index| self.link(index)).is_some_and(Link::is_ours)
        };
        let mut reserved = Vec::new();
        let mut add =
            |prefix, kind, description| reserved.push(ReservedPrefix { prefix, kind, description });
        for route in self.routes.iter().filter(|route| includes(route.link)) {
            let is_on_link = route.router.is_none() && route.link.is_some();
            let kind = match (is_ours(route.link), is_on_link) {
                (true, _) => ReservedKind::Network,
                (false, true) => ReservedKind::OnLink,
                (false, false) => ReservedKind::Route,
            };
            add(route.destination, kind, format!("a route of {}", owner(route.link)));
            if let Some(router) = route.router {
                add(router.into(), ReservedKind::Vital, "a router that this node uses".to_owned());
            }
        }
        for address in self.addresses.iter().filter(|address| includes(Some(address.link))) {
            let description = format!("an address of {}", owner(Some(address.link)));
            let kind = if is_ours(Some(address.link)) {
                ReservedKind::Network
            } else {
                ReservedKind::Vital
            };
            add(address.subnet.ip().into(), kind, description);
        }
        reserved
    }
}

/// The errno of a failed rtnetlink request, if the kernel refused it.
pub fn errno(error: &rtnetlink::Error) -> Option<i32> {
    match error {
        rtnetlink::Error::NetlinkError(message) => Some(-message.raw_code()),
        _ => None,
    }
}

/// Opens an rtnetlink connection for requests. It subscribes to no events.
pub fn connect() -> Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection().context("opening rtnetlink")?;
    tokio::spawn(connection);
    Ok(handle)
}

/// This node's [`Topology::main_address`]: the IPv4 one, or else the IPv6 one.
pub async fn main_address() -> Result<Option<IpAddr>> {
    let topology = Topology::read(&connect()?).await?;
    Ok(Family::ALL.into_iter().find_map(|family| topology.main_address(family)))
}

/// The names of wgnode's devices on this node, served or not.
pub async fn device_names() -> Result<Vec<String>> {
    let links = Topology::read(&connect()?).await?.links.into_iter();
    Ok(links.filter(Link::is_ours).map(|link| link.name).collect())
}

pub enum NextHop {
    Local,
    Device { index: u32, router: Option<IpAddr> },
}

/// Asks the kernel how it would route a packet that arrives on `device`, like `ip route get`.
pub async fn next_hop(handle: &Handle, from: IpAddr, to: IpAddr, device: u32) -> Result<NextHop> {
    let bits = Family::of(to).bits();
    let question = RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(to, bits)?
        .source_prefix(from, bits)?;
    let answer =
        handle.route().get(question.input_interface(device).build()).execute().try_next().await;
    let answer = answer
        .map_err(|error| std::io::Error::from_raw_os_error(errno(&error).unwrap_or(libc::EIO)))?;
    match answer.context("no answer")? {
        route if route.header.kind == RouteType::Local => Ok(NextHop::Local),
        route => (next_hops(&route).into_iter())
            .find_map(|Route { link, router, .. }| Some(NextHop::Device { index: link?, router }))
            .context("it has no route"),
    }
}

fn link(message: LinkMessage) -> Link {
    let mut link = Link {
        index: message.header.index,
        name: String::new(),
        alias: String::new(),
        kind: None,
        layer: message.header.link_layer_type,
        mtu: 0,
        is_up: message.header.flags.contains(LinkFlags::Up),
        controller: None,
        is_external: false,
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
                }
                _ => {}
            }),
            _ => {}
        }
    }
    link
}

/// Only addresses of global scope: the others are never a source for forwarded packets.
fn address(message: &AddressMessage) -> Option<Address> {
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

/// Parses a route message into one [`Route`] for each next hop.
fn next_hops(message: &RouteMessage) -> Vec<Route> {
    let header = &message.header;
    let ip = |address: &RouteAddress| match address {
        RouteAddress::Inet(address) => Some(IpAddr::from(*address)),
        RouteAddress::Inet6(address) => Some(IpAddr::from(*address)),
        _ => None,
    };
    let router = |attributes: &[RouteAttribute]| {
        attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Gateway(address) => ip(address),
            _ => None,
        })
    };
    let mut base: IpAddr = match header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return Vec::new(),
    };
    let (mut source, mut metric, mut hops) = (None, 0, Vec::new());
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => base = ip(address).unwrap_or(base),
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::Oif(index) => hops.push((Some(*index), router(&message.attributes))),
            RouteAttribute::MultiPath(paths) => hops.extend(
                paths.iter().map(|hop| (Some(hop.interface_index), router(&hop.attributes))),
            ),
            _ => {}
        }
    }
    match header.kind {
        RouteType::Unicast => {}
        RouteType::BlackHole | RouteType::Unreachable | RouteType::Prohibit => {
            hops = vec![(None, None)]
        }
        _ => hops.clear(),
    }
    let is_link_local = matches!(base, IpAddr::V6(v6) if v6.is_unicast_link_local());
    let Ok(destination) = IpNetwork::new(base, header.destination_prefix_length) else {
        return Vec::new();
    };
    let route = |(link, router)| Route {
        destination,
        link,
        router,
        source,
        in_main_table: header.table == RouteHeader::RT_TABLE_MAIN,
        metric,
        is_implied: header.protocol == RouteProtocol::Kernel,
    };
    hops.into_iter().filter(|_| !is_link_local).map(route).collect()
}
