//! The node's links, addresses, routes and routing rules, as plain data.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use netlink_packet_route::link::{InfoKind, LinkLayerType};
use wgnode_api::ObjectId;
use wgnode_core::desired::device_name;
use wgnode_core::guard::{ReservedKind, ReservedPrefix};
use wgnode_core::pool::{Family, is_single_address};

use super::rule::{MAIN_TABLE, Rule};

/// wgnode marks its devices with a link alias: this prefix, then the network's `namespace/name`.
pub const ALIAS_PREFIX: &str = "wgnode:";

/// wgnode marks the floating addresses that it adds with this protocol, "w" in ASCII.
pub const FLOATING_PROTOCOL: u8 = 0x77;

/// The device that carries cluster routes between the nodes.
pub const TRANSIT_DEVICE: &str = "wgtransit";

#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    /// The floating addresses that wgnode has added. They are not among `addresses`.
    pub floating: Vec<Address>,
    pub routes: Vec<Route>,
    /// The prefixes that the node delivers to itself, each with its table.
    pub local_routes: Vec<(u32, IpNetwork)>,
    /// In the order in which the kernel tries them.
    pub rules: Vec<Rule>,
    /// Whether programs attach with clsact, since Linux before 6.6 has no tcx.
    pub lacks_tcx: bool,
    /// Neither this device nor what it has is in the lists above: it is no uplink, and its routes
    /// conflict with no pool.
    pub transit: Option<TransitDevice>,
}

#[derive(Clone, Debug)]
pub struct TransitDevice {
    pub link: Link,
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
    pub has_carrier: bool,
    /// The bridge or bond that this link is a port of.
    pub controller: Option<u32>,
    /// Whether this is a VXLAN device in external mode, which takes the remote address from each
    /// packet's route.
    pub is_external: bool,
    /// A VXLAN device's UDP port.
    pub port: Option<u16>,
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
    pub table: u32,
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
    pub(super) fn with_transit_set_apart(mut self) -> Self {
        let is_it = |link: &mut Link| link.name == TRANSIT_DEVICE && link.is_external;
        let link = self.links.extract_if(.., is_it).next();
        self.transit = link.map(|link| TransitDevice {
            addresses: self.addresses.extract_if(.., |one| one.link == link.index).collect(),
            routes: self.routes.extract_if(.., |one| one.link == Some(link.index)).collect(),
            link,
        });
        self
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
            .min_by_key(|route| (route.table != MAIN_TABLE, route.metric))
    }

    /// The usual source for packets that leave by `link`, if it has an address of its own.
    pub fn source_on(&self, link: u32, family: Family) -> Option<IpAddr> {
        let default = self.default_route(family).filter(|route| route.link == Some(link));
        let candidates = self.addresses_on(link).filter(|a| Family::of(a.subnet.ip()) == family);
        let rank = |address: &&Address| {
            let router = default.and_then(|route| route.router);
            let is_local = matches!(address.subnet.ip(), IpAddr::V6(v6) if v6.is_unique_local());
            let is_host_prefix = is_single_address(address.subnet);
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
