//! The maps of peers and of the prefixes behind them.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use aya::Pod;
use ipnetwork::IpNetwork;
use wgnode_abi::peer::{PeerLimits, Rate, flag};
use wgnode_abi::{Address, PeerEntry, V4, V6};
use wgnode_core::desired::Member;
use wgnode_core::pool::Family;

use super::Closed;
use super::departures::Departures;
use super::pins::Pins;
use super::policies::Policies;
use super::slots::Slots;
use super::table::{HashTable, PrefixTable, Table};
use crate::node::{BoundNetwork, Options};

/// Where a peer is entered.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Address(IpAddr),
    Site(IpNetwork),
}

impl Place {
    fn all(bound: &BoundNetwork, member: &Member) -> impl Iterator<Item = Self> {
        let alias = bound.admitted.alias;
        let addresses =
            member.addresses.iter().map(move |a| alias.map_or(*a, |alias| alias.on_node(*a)));
        addresses.map(Self::Address).chain(member.routes.iter().copied().map(Self::Site))
    }

    fn prefix(self) -> IpNetwork {
        match self {
            Self::Address(address) => address.into(),
            Self::Site(prefix) => prefix,
        }
    }
}

/// An entry of either family.
type Entered = PeerEntry<()>;

pub struct PeerMaps {
    v4: FamilyTables<V4>,
    v6: FamilyTables<V6>,
    slots: Slots,
    policies: Policies,
    departures: Departures,
    flows_per_peer: u64,
    has_closed_ranges: bool,
}

impl PeerMaps {
    pub fn open(pins: &Pins, options: &Options, departures: Departures) -> Result<Self> {
        Ok(Self {
            v4: FamilyTables::open(pins)?,
            v6: FamilyTables::open(pins)?,
            slots: Slots::open(pins, options.max_flows)?,
            policies: Policies::open(pins)?,
            departures,
            flows_per_peer: options.flows_per_peer.into(),
            has_closed_ranges: options.close_nodes || !options.closed_ranges.is_empty(),
        })
    }

    pub fn apply(
        &mut self,
        networks_bound: &[&BoundNetwork],
        untouched: &BTreeSet<u32>,
    ) -> Result<Closed> {
        let members = || {
            networks_bound.iter().flat_map(|bound| {
                bound.admitted.network.members().map(move |member| (*bound, member))
            })
        };
        let mut wanted = HashMap::new();
        for (bound, member) in members() {
            let id = bound.admitted.network.id_of(member);
            wanted.extend(Place::all(bound, member).map(|place| (place, id)));
        }
        let has_left = |(place, peer): &(Place, Entered)| {
            wanted.get(place).map_or(!untouched.contains(&peer.device), |id| *id != peer.id)
        };
        for (place, _) in self.entries().filter(has_left).collect::<Vec<_>>() {
            self.vacate(place)?;
        }
        // Before the new peers, who may need the room.
        self.slots.keep_only(&self.entries().map(|(_, peer)| peer.id).collect())?;

        let mut closed = Closed::new();
        for (bound, member) in members() {
            if let Err(cause) = self.enter(bound, member) {
                // What could not be written must not go on under its old policy.
                self.withdraw(bound, member, &[])?;
                closed.entry(bound.device).or_default().insert(member.name.clone(), cause);
            }
        }
        self.policies.prune(self.entries().map(|(_, peer)| peer.policy).collect())?;
        Ok(closed)
    }

    /// `None` if anything fails, or a third peer has one of the new addresses.
    pub fn change(
        &mut self,
        bound: &BoundNetwork,
        old: &[Arc<Member>],
        new: &[Arc<Member>],
    ) -> Option<()> {
        let network = &bound.admitted.network;
        let by_key: HashMap<_, _> = new.iter().map(|member| (member.public_key, member)).collect();
        for member in old {
            let kept =
                by_key.get(&member.public_key).into_iter().flat_map(|new| Place::all(bound, new));
            self.withdraw(bound, member, &kept.collect::<Vec<_>>()).ok()?;
        }
        new.iter().try_for_each(|member| {
            let id = network.id_of(member);
            let is_free = |place| self.holder(place).is_none_or(|holder| holder == id);
            Place::all(bound, member).all(is_free).then_some(())?;
            self.enter(bound, member).ok()
        })
    }

    /// Fails with why the peer must get no traffic.
    fn enter(&mut self, bound: &BoundNetwork, member: &Member) -> Result<(), String> {
        let network = &bound.admitted.network;
        let (id, settings) = (network.id_of(member), &network.settings);
        let policy = self.policies.install(network.rules_for(member))?;
        let flags = flags([
            (flag::DIRECT_PATH, settings.direct_path),
            (flag::LIMITED, member.upload.or(member.download).is_some()),
            (flag::ISOLATED, settings.peer_isolation),
            (flag::UNMASQUERADED, !settings.masquerade),
            (flag::HAS_EXCLUDED_RANGES, !settings.excluded.is_empty()),
            (flag::HAS_CLOSED_RANGES, self.has_closed_ranges),
        ]);
        let places: Vec<Place> = Place::all(bound, member).collect();
        let decisive = (id, policy, flags & !flag::LIMITED, bound.device, &places);
        let stamp = BuildHasherDefault::<DefaultHasher>::new().hash_one(decisive) | 1;
        let [upload, download] =
            [member.upload, member.download].map(|speed| speed.map(Rate::of).unwrap_or_default());
        let no_room = |error: anyhow::Error| {
            format!("the node has no room for more peers or routes: {error}")
        };
        let slot = self
            .slots
            .set(PeerLimits { id, stamp, upload, download, flows: self.flows_per_peer })
            .map_err(no_room)?;

        let BoundNetwork { device, mtu, .. } = *bound;
        let peer =
            Entered { id, policy, stamp, slot, device, mtu, flags, gateway: (), padding: () };
        for place in places {
            if self.holder(place) != Some(id) {
                self.departures.make_way_for(place.prefix());
            }
            let written = self.v4.set(place, peer, bound, member);
            written.and(self.v6.set(place, peer, bound, member)).map_err(no_room)?;
        }
        Ok(())
    }

    /// Takes the peer out of all its places but `kept`.
    fn withdraw(&mut self, bound: &BoundNetwork, member: &Member, kept: &[Place]) -> Result<()> {
        let id = bound.admitted.network.id_of(member);
        if kept.is_empty() {
            self.slots.free(id)?;
        }
        for place in Place::all(bound, member).filter(|place| !kept.contains(place)) {
            if self.holder(place) == Some(id) {
                self.vacate(place)?;
            }
        }
        Ok(())
    }

    fn vacate(&mut self, place: Place) -> Result<()> {
        self.departures.add(place.prefix());
        self.v4.remove(place).and(self.v6.remove(place))
    }

    fn holder(&self, place: Place) -> Option<u64> {
        self.v4.holder(place).or(self.v6.holder(place))
    }

    fn entries(&self) -> impl Iterator<Item = (Place, Entered)> {
        self.v4.entries().chain(self.v6.entries())
    }
}

fn flags<const N: usize>(all: [(u32, bool); N]) -> u32 {
    all.into_iter().filter(|(_, is_set)| *is_set).fold(0, |flags, (flag, _)| flags | flag)
}

fn with_gateway<A, B: Default>(peer: &PeerEntry<A>, gateway: B) -> PeerEntry<B> {
    let PeerEntry { id, policy, stamp, slot, device, mtu, flags, .. } = *peer;
    PeerEntry { id, policy, stamp, slot, device, mtu, flags, gateway, padding: B::default() }
}

/// Each ignores the places of the other family.
struct FamilyTables<A: Address + Pod> {
    peers: HashTable<A, PeerEntry<A>>,
    sites: PrefixTable<A, PeerEntry<A>>,
}

impl<A: Address + Pod> FamilyTables<A> {
    fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            peers: Table::adopt(pins.map_of::<A, _>("peers")?)?,
            sites: Table::adopt(pins.map_of::<A, _>("sites")?)?,
        })
    }

    fn entries(&self) -> impl Iterator<Item = (Place, Entered)> {
        let site =
            |(bits, base): &(u32, A)| IpNetwork::new(base.ip(), *bits as u8).ok().map(Place::Site);
        let sites = self.sites.iter().filter_map(move |(key, peer)| Some((site(key)?, peer)));
        let peers = self.peers.iter().map(|(address, peer)| (Place::Address(address.ip()), peer));
        peers.chain(sites).map(|(place, peer)| (place, with_gateway(peer, ())))
    }

    fn holder(&self, place: Place) -> Option<u64> {
        let address = A::from_ip(place.prefix().ip())?;
        let peer = match place {
            Place::Address(_) => self.peers.get(&address),
            Place::Site(prefix) => self.sites.get(&(prefix.prefix().into(), address)),
        };
        peer.map(|peer| peer.id)
    }

    fn set(
        &mut self,
        place: Place,
        peer: Entered,
        bound: &BoundNetwork,
        member: &Member,
    ) -> Result<()> {
        let Some(address) = A::from_ip(place.prefix().ip()) else { return Ok(()) };
        let (network, family) = (&bound.admitted.network, Family::of(address.ip()));
        let gateway = network.settings.pool(family).map(|pool| pool.gateway());
        let mut peer = with_gateway(&peer, gateway.and_then(A::from_ip).unwrap_or_default());
        peer.flags |= flags([
            (flag::ALIASED, bound.admitted.alias.is_some() && family == Family::V4),
            (
                flag::GATEWAY_DNS,
                gateway.is_some_and(|gateway| network.dns_servers(member).contains(&gateway)),
            ),
            (flag::SITE, matches!(place, Place::Site(_))),
        ]);
        Ok(match place {
            Place::Address(_) => self.peers.set(address, peer),
            Place::Site(prefix) => self.sites.set((prefix.prefix().into(), address), peer),
        }?)
    }

    fn remove(&mut self, place: Place) -> Result<()> {
        match (A::from_ip(place.prefix().ip()), place) {
            (Some(address), Place::Address(_)) => self.peers.remove(&address),
            (Some(address), Place::Site(prefix)) => {
                self.sites.remove(&(prefix.prefix().into(), address))
            }
            (None, _) => Ok(()),
        }
    }
}
