//! The map of aliases, which is also how a restarted agent knows which network has which.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use wgnode_abi::{self as abi, Address, V4};
use wgnode_core::alias::Alias;
use wgnode_core::pool::Pool;

use super::pins::Pins;
use super::table::{HashTable, Table};
use crate::kernel::admission::Admitted;

pub struct Aliases(HashTable<u32, abi::Alias<V4>>);

impl Aliases {
    pub fn open(pins: &Pins) -> Result<Self> {
        Table::adopt(pins.hash_map::<V4, _, _>("aliases")?).map(Self)
    }

    pub fn on(&self, device: u32) -> Option<Alias> {
        let entry = self.0.get(&device)?;
        let pool =
            |base: V4| Pool::new(IpNetwork::with_netmask(base.ip(), entry.mask.ip()).ok()?).ok();
        Some(Alias { pool: pool(entry.from)?, range: pool(entry.to)? })
    }

    pub fn apply(&mut self, served: &[(u32, &Admitted)], untouched: &BTreeSet<u32>) -> Result<()> {
        let entry = |Alias { pool, range }: Alias| {
            let [from, to, mask] =
                [pool.prefix().ip(), range.prefix().ip(), pool.prefix().mask()].map(V4::from_ip);
            Some(abi::Alias { from: from?, to: to?, mask: mask? })
        };
        let wanted: HashMap<u32, _> = served
            .iter()
            .filter_map(|(device, admitted)| Some((*device, entry(admitted.alias?)?)))
            .collect();
        self.0.retain(|device, _| wanted.contains_key(device) || untouched.contains(device))?;
        wanted
            .into_iter()
            .try_for_each(|(device, alias)| self.0.set(device, alias).context("entering an alias"))
    }
}
