//! The maps that describe the node and its networks: uplinks, tunnels, aliases and ranges.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use aya::Pod;
use ipnetwork::IpNetwork;
use wgnode_abi::peer::{RangeKey, range};
use wgnode_abi::{self as abi, Address, Uplink, V4, V6};
use wgnode_core::alias::Alias;
use wgnode_core::pool::{Family, Pool};

use super::pins::Pins;
use super::table::{HashTable, PrefixTable, Table};
use crate::node::BoundNetwork;
use crate::node::topology::Topology;
use crate::node::uplinks::{takes_redirects, uplinks};

pub struct NodeTables {
    tunnels: HashTable<u32, u32>,
    aliases: HashTable<u32, abi::Alias<V4>>,
    v4: FamilyTables<V4>,
    v6: FamilyTables<V6>,
}

struct FamilyTables<A: Address + Pod> {
    uplinks: HashTable<u32, Uplink<A>>,
    ranges: PrefixTable<RangeKey<A>, u32>,
}

impl NodeTables {
    pub fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            tunnels: Table::adopt(pins.map("tunnels")?)?,
            aliases: Table::adopt(pins.map_of::<V4, _>("aliases")?)?,
            v4: FamilyTables::open(pins)?,
            v6: FamilyTables::open(pins)?,
        })
    }

    pub fn apply(
        &mut self,
        topology: &Topology,
        networks_bound: &[&BoundNetwork],
        closed: &[IpNetwork],
        untouched: &BTreeSet<u32>,
    ) -> Result<()> {
        let devices =
            networks_bound.iter().map(|bound| bound.device).chain(untouched.iter().copied());
        self.tunnels
            .replace(devices.map(|device| (device, 1)).collect(), |_| false)
            .context("entering a device")?;

        let entry = |Alias { pool, range }: Alias| {
            let [from, to, mask] =
                [pool.prefix().ip(), range.prefix().ip(), pool.prefix().mask()].map(V4::from_ip);
            Some(abi::Alias { from: from?, to: to?, mask: mask? })
        };
        let aliases = networks_bound
            .iter()
            .filter_map(|bound| Some((bound.device, entry(bound.admitted.alias?)?)));
        self.aliases
            .replace(aliases.collect(), |device| untouched.contains(device))
            .context("entering an alias")?;

        let excluded = networks_bound.iter().flat_map(|bound| {
            bound
                .admitted
                .network
                .settings
                .excluded
                .iter()
                .map(|prefix| (bound.device, *prefix, range::LISTED))
        });
        let held = untouched.iter().flat_map(|device| topology.addresses_on(*device));
        let pools = (networks_bound.iter().flat_map(|bound| bound.admitted.ranges.clone()))
            .chain(held.filter_map(|address| Pool::new(address.subnet).ok()));
        let reserved = pools.flat_map(Pool::reserved).map(|own| (0, own.into(), range::RESERVED));
        let closed = closed.iter().map(|prefix| (0, *prefix, range::LISTED));
        let ranges: Vec<_> = closed.chain(excluded).chain(reserved).collect();
        self.v4.apply(topology, &ranges, untouched)?;
        self.v6.apply(topology, &ranges, untouched)
    }
}

impl<A: Address + Pod> FamilyTables<A> {
    fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            uplinks: Table::adopt(pins.map_of::<A, _>("uplinks")?)?,
            ranges: Table::adopt(pins.map_of::<A, _>("ranges")?)?,
        })
    }

    fn apply(
        &mut self,
        topology: &Topology,
        ranges: &[(u32, IpNetwork, u32)],
        untouched: &BTreeSet<u32>,
    ) -> Result<()> {
        let family = Family::of(A::default().ip());
        let fallback = topology.main_address(family);
        let wanted = uplinks(topology).filter_map(|link| {
            let address = A::from_ip(topology.source_on(link.index, family).or(fallback)?)?;
            Some((
                link.index,
                Uplink { address, takes_redirects: takes_redirects(link).into(), mtu: link.mtu },
            ))
        });
        self.uplinks.replace(wanted.collect(), |_| false).context("entering an uplink")?;

        let wanted: HashMap<_, _> = (ranges.iter())
            .filter_map(|(device, prefix, kind)| {
                let key = RangeKey { device: *device, address: A::from_ip(prefix.ip())? };
                Some(((RangeKey::<A>::DEVICE_BITS + u32::from(prefix.prefix()), key), *kind))
            })
            .collect();
        self.ranges
            .replace(wanted, |(_, key)| untouched.contains(&key.device))
            .context("entering a range")
    }
}
