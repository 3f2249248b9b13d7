//! The maps that describe the node and its networks: uplinks, tunnels, aliases and ranges.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use wgnode_abi::peer::{RangeKey, range};
use wgnode_abi::{self as abi, Address, Uplink, V4, V6};
use wgnode_core::alias::Alias;
use wgnode_core::pool::Pool;

use super::maps::HasMaps;
use super::pins::Pins;
use super::table::{PrefixTable, Table};
use crate::node::model::BoundNetwork;
use crate::node::topology::Topology;
use crate::node::uplinks;

/// A device index (0 for the whole node), a prefix, and one of the values in [`range`].
type Range = (u32, IpNetwork, u32);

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

    /// The entries of the `untouched` devices stay as they are.
    pub fn apply(
        &mut self,
        topology: &Topology,
        networks: &[&BoundNetwork],
        closed: &[IpNetwork],
        untouched: &BTreeSet<u32>,
    ) -> Result<()> {
        let devices = networks.iter().map(|bound| bound.device).chain(untouched.iter().copied());
        self.tunnels
            .replace(devices.map(|device| (device, 1)).collect(), |_| false)
            .context("writing the tunnels map")?;

        let aliases = networks
            .iter()
            .filter_map(|bound| Some((bound.device, alias_entry(bound.admitted.alias?)?)));
        self.aliases
            .replace(aliases.collect(), |device| untouched.contains(device))
            .context("writing the aliases map")?;

        let ranges = ranges(topology, networks, closed, untouched);
        self.v4.apply(topology, &ranges, untouched)?;
        self.v6.apply(topology, &ranges, untouched)
    }
}

struct FamilyTables<A> {
    uplinks: Table<u32, Uplink<A>>,
    ranges: PrefixTable<RangeKey<A>, u32>,
}

impl<A: HasMaps> FamilyTables<A> {
    fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            uplinks: Table::of_hash_map(pins.map_of::<A, _>("uplinks")?)?,
            ranges: Table::of_trie(pins.map_of::<A, _>("ranges")?)?,
        })
    }

    fn apply(
        &mut self,
        topology: &Topology,
        ranges: &[Range],
        untouched: &BTreeSet<u32>,
    ) -> Result<()> {
        self.uplinks
            .replace(uplinks::entries(topology), |_| false)
            .context("writing the uplinks map")?;
        self.ranges
            .replace(range_entries(ranges), |(_, key)| untouched.contains(&key.device))
            .context("writing the ranges map")
    }
}

/// `None` for an IPv6 pool, which cannot have an alias.
fn alias_entry(Alias { pool, range }: Alias) -> Option<abi::Alias<V4>> {
    let [from, to, mask] =
        [pool.prefix().ip(), range.prefix().ip(), pool.prefix().mask()].map(V4::from_ip);
    Some(abi::Alias { from: from?, to: to?, mask: mask? })
}

/// The ranges that are closed to all peers, those that each network excludes from masquerade, and
/// the addresses of every pool that lead to the node itself. Of two equal prefixes the later counts.
fn ranges(
    topology: &Topology,
    networks: &[&BoundNetwork],
    closed: &[IpNetwork],
    untouched: &BTreeSet<u32>,
) -> Vec<Range> {
    let closed = closed.iter().map(|prefix| (0, *prefix, range::LISTED));
    let excluded = networks.iter().flat_map(|bound| {
        let excluded = &bound.admitted.network.settings.excluded;
        excluded.iter().map(|prefix| (bound.device, *prefix, range::LISTED))
    });
    // An untouched network's pools are known only from the addresses on its device.
    let held = untouched.iter().flat_map(|device| topology.addresses_on(*device));
    let pools = (networks.iter().flat_map(|bound| bound.admitted.ranges.iter().copied()))
        .chain(held.filter_map(|address| Pool::new(address.subnet).ok()));
    let reserved = pools.flat_map(Pool::reserved).map(|own| (0, own.into(), range::RESERVED));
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
    use crate::node::testing::{address, bound, pool, prefix, v4};

    #[test]
    fn closed_ranges_apply_to_the_node_and_excluded_ones_to_their_network() {
        let network = bound(5, "masquerade: {exclude: [10.244.0.0/16]}", &[]);
        let closed = [prefix("10.31.0.9/32")];
        let mut found = ranges(&Topology::default(), &[&network], &closed, &BTreeSet::new());
        found.retain(|(_, _, kind)| *kind == range::LISTED);
        assert_eq!(
            found,
            [(0, closed[0], range::LISTED), (5, prefix("10.244.0.0/16"), range::LISTED)]
        );
    }

    #[test]
    fn the_nodes_addresses_in_every_pool_are_reserved_also_in_an_untouched_one() {
        let addresses = vec![address(2, "192.0.2.1/24"), address(6, "10.9.0.1/24")];
        let topology = Topology { addresses, ..Topology::default() };
        let found = ranges(&topology, &[&bound(5, "", &[])], &[], &BTreeSet::from([6]));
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
