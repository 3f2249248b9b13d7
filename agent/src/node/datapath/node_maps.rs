//! The maps that describe the node and its networks: uplinks, sources, tunnels, aliases and
//! ranges.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use wgnode_abi::failover::GATEWAYS;
use wgnode_abi::peer::{RangeKey, range};
use wgnode_abi::{self as abi, Address, SourceKey, Uplink, V4, V6};
use wgnode_core::alias::Alias;
use wgnode_core::desired::device_name;

use super::maps::HasMaps;
use super::pins::Pins;
use super::table::{PrefixTable, Table};
use crate::node::model::BoundNetwork;
use crate::node::topology::Topology;
use crate::node::{floating, sources, uplinks};

/// A device index (0 for the whole node), a prefix, and one of the values in [`range`].
type Range = (u32, IpNetwork, u32);

/// What no peer may reach.
pub struct Closed {
    pub ranges: Vec<IpNetwork>,
    /// The addresses on which only the failover port is closed.
    pub gateways: Vec<IpAddr>,
}

pub struct NodeMaps {
    tunnels: Table<u32, u32>,
    aliases: Table<u32, abi::Alias<V4>>,
    v4: FamilyTables<V4>,
    v6: FamilyTables<V6>,
}

impl NodeMaps {
    pub fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            tunnels: Table::of_hash_map(pins.map("tunnels")?)?,
            aliases: Table::of_hash_map(pins.map_of::<V4, _>("aliases")?)?,
            v4: FamilyTables::open(pins)?,
            v6: FamilyTables::open(pins)?,
        })
    }

    /// Writes what decides where peers may send: tunnels, aliases and ranges.
    pub fn apply(&mut self, networks: &[&BoundNetwork], closed: &Closed) -> Result<()> {
        let tunnels = networks.iter().map(|bound| (bound.device, 1));
        self.tunnels.replace(tunnels.collect()).context("writing the tunnels map")?;

        let aliases = networks
            .iter()
            .filter_map(|bound| Some((bound.device, alias_entry(bound.admitted.alias?)?)));
        self.aliases.replace(aliases.collect()).context("writing the aliases map")?;

        let mut ranges = ranges(networks, &closed.ranges);
        ranges.extend(closed.gateways.iter().map(|one| (GATEWAYS, (*one).into(), range::LISTED)));
        (self.v4.ranges.replace(range_entries(&ranges)))
            .and(self.v6.ranges.replace(range_entries(&ranges)))
            .context("writing the ranges map")
    }

    /// How many entries [`Self::apply`] has written or removed so far.
    pub fn changes(&self) -> u64 {
        self.tunnels.changes()
            + self.aliases.changes()
            + self.v4.ranges.changes()
            + self.v6.ranges.changes()
    }

    /// Writes what decides the address that peers are masqueraded to.
    pub fn apply_uplinks(&mut self, topology: &Topology, networks: &[&BoundNetwork]) -> Result<()> {
        (self.v4.apply_uplinks(topology, networks))
            .and(self.v6.apply_uplinks(topology, networks))
            .context("writing the maps of uplinks and sources")
    }

    /// Undoes what someone else has changed in the maps. Returns how many entries that were.
    pub fn repair(&mut self) -> Result<usize> {
        Ok(self.tunnels.repair()?
            + self.aliases.repair()?
            + self.v4.repair()?
            + self.v6.repair()?)
    }
}

struct FamilyTables<A> {
    uplinks: Table<u32, Uplink<A>>,
    sources: PrefixTable<SourceKey<A>, A>,
    ranges: PrefixTable<RangeKey<A>, u32>,
}

impl<A: HasMaps> FamilyTables<A> {
    fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            uplinks: Table::of_hash_map(pins.map_of::<A, _>("uplinks")?)?,
            sources: Table::of_trie(pins.map_of::<A, _>("sources")?)?,
            ranges: Table::of_trie(pins.map_of::<A, _>("ranges")?)?,
        })
    }

    fn apply_uplinks(&mut self, topology: &Topology, networks: &[&BoundNetwork]) -> Result<()> {
        let uplinks = uplinks::entries(topology);
        self.sources
            .replace(source_entries(topology, networks, &uplinks))
            .and(self.uplinks.replace(uplinks))
    }

    fn repair(&mut self) -> Result<usize> {
        Ok(self.uplinks.repair()? + self.sources.repair()? + self.ranges.repair()?)
    }
}

fn source_entries<A: Address>(
    topology: &Topology,
    networks: &[&BoundNetwork],
    uplinks: &HashMap<u32, Uplink<A>>,
) -> HashMap<(u32, SourceKey<A>), A> {
    let entry = |tunnel, uplink, prefix: IpNetwork, source| {
        let key = SourceKey { tunnel, uplink, destination: A::from_ip(prefix.ip())? };
        Some(((SourceKey::<A>::DEVICE_BITS + u32::from(prefix.prefix()), key), A::from_ip(source)?))
    };
    let own = topology.addresses.iter().map(|address| address.subnet.ip());
    let mut entries: HashMap<_, _> = own.filter_map(|own| entry(0, 0, own.into(), own)).collect();
    for BoundNetwork { admitted, device, .. } in networks {
        let pools: Vec<_> = admitted.ranges.iter().map(|range| range.prefix()).collect();
        let name = device_name(&admitted.network.id);
        let of_family = |address: &&IpAddr| A::from_ip(**address).is_some();
        let fixed = admitted.network.settings.floating.masquerade.iter().find(of_family);
        let fixed = fixed.and_then(|address| floating::place(topology, *address));
        for link in &topology.links {
            let Some(uplink) = uplinks.get(&link.index) else { continue };
            // Replies to the masquerade address come by its link, so other uplinks keep their own.
            let found = match fixed.filter(|fixed| fixed.link == link.index) {
                Some(fixed) => IpNetwork::new(A::default().ip(), 0)
                    .map(|all| (all, fixed.address))
                    .into_iter()
                    .collect(),
                None => sources::exceptions(topology, (&name, &pools), link, uplink.address.ip()),
            };
            entries.extend(
                found.into_iter().filter_map(|(to, source)| entry(*device, link.index, to, source)),
            );
        }
    }
    entries
}

/// `None` for an IPv6 pool, which cannot have an alias.
fn alias_entry(Alias { pool, range }: Alias) -> Option<abi::Alias<V4>> {
    let [from, to, mask] =
        [pool.prefix().ip(), range.prefix().ip(), pool.prefix().mask()].map(V4::from_ip);
    Some(abi::Alias { from: from?, to: to?, mask: mask? })
}

/// The ranges that are closed to all peers, those that each network excludes from masquerade, and
/// the addresses of every pool that lead to the node itself. Of two equal prefixes the later counts.
fn ranges(networks: &[&BoundNetwork], closed: &[IpNetwork]) -> Vec<Range> {
    let closed = closed.iter().map(|prefix| (0, *prefix, range::LISTED));
    let excluded = networks.iter().flat_map(|bound| {
        let excluded = &bound.admitted.network.settings.excluded;
        excluded.iter().map(|prefix| (bound.device, *prefix, range::LISTED))
    });
    let own = networks.iter().flat_map(|BoundNetwork { admitted, .. }| {
        admitted.network.settings.reserved().map(|address| admitted.on_node(address))
    });
    let reserved = own.map(|address| (0, address.into(), range::RESERVED));
    closed.chain(excluded).chain(reserved).collect()
}

fn range_entries<A: Address>(ranges: &[Range]) -> HashMap<(u32, RangeKey<A>), u32> {
    let entry = |(device, prefix, kind): &Range| {
        let key = RangeKey { device: *device, address: A::from_ip(prefix.ip())? };
        Some(((RangeKey::<A>::DEVICE_BITS + u32::from(prefix.prefix()), key), *kind))
    };
    ranges.iter().filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::{bound, pool, prefix, v4};

    #[test]
    fn closed_ranges_apply_to_the_node_and_excluded_ones_to_their_network() {
        let network = bound(5, "masquerade: {exclude: [10.244.0.0/16]}", &[]);
        let closed = [prefix("10.31.0.9/32")];
        let mut found = ranges(&[&network], &closed);
        found.retain(|(_, _, kind)| *kind == range::LISTED);
        assert_eq!(
            found,
            [(0, closed[0], range::LISTED), (5, prefix("10.244.0.0/16"), range::LISTED)]
        );
    }

    #[test]
    fn the_nodes_addresses_in_every_pool_are_reserved() {
        let found = ranges(&[&bound(5, "", &[]), &bound(6, "peerCIDR: 10.9.0.0/24", &[])], &[]);
        let expected = ["10.8.0.0", "10.8.0.1", "10.8.0.255", "10.9.0.0", "10.9.0.1", "10.9.0.255"];
        assert_eq!(found, expected.map(|text| (0, prefix(text), range::RESERVED)));
    }

    #[test]
    fn a_range_goes_into_its_own_familys_map_with_the_device_in_its_prefix() {
        let ranges = [(5, prefix("10.244.0.0/16"), 1), (5, prefix("fd00::/8"), 1)];
        let key = RangeKey { device: 5, address: v4("10.244.0.0") };
        assert_eq!(range_entries::<V4>(&ranges), HashMap::from([((32 + 16, key), 1)]));
    }

    #[test]
    fn the_programs_alias_maps_the_pool_and_nothing_else() {
        let alias = Alias { pool: pool("10.8.0.0/23"), range: pool("250.0.2.0/23") };
        let entry = alias_entry(alias).unwrap();
        assert_eq!(entry.apply(v4("10.8.1.7")), v4("250.0.3.7"));
        assert_eq!(entry.reversed().apply(v4("250.0.3.7")), v4("10.8.1.7"));
        assert_eq!(entry.apply(v4("10.8.2.7")), v4("10.8.2.7"));
    }
}
