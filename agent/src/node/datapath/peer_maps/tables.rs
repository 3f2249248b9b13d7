//! The maps of peers' addresses and sites, for both families.

use anyhow::Result;
use ipnetwork::IpNetwork;
use wgnode_abi::{Address, PeerEntry, V4, V6};
use wgnode_core::desired::Member;

use super::entry::{CommonEntry, PeerKey, entry_for, with_gateway};
use crate::node::datapath::maps::HasMaps;
use crate::node::datapath::pins::Pins;
use crate::node::datapath::table::{PrefixTable, Table};
use crate::node::model::BoundNetwork;

pub struct PeerTables {
    pub v4: FamilyTables<V4>,
    pub v6: FamilyTables<V6>,
}

impl PeerTables {
    pub fn open(pins: &Pins) -> Result<Self> {
        Ok(Self { v4: FamilyTables::open(pins)?, v6: FamilyTables::open(pins)? })
    }

    pub fn entries(&self) -> impl Iterator<Item = (PeerKey, CommonEntry)> {
        self.v4.entries().chain(self.v6.entries())
    }

    /// The id of the peer that has exactly this key.
    pub fn holder(&self, key: PeerKey) -> Option<u64> {
        self.v4.holder(key).or(self.v6.holder(key))
    }

    pub fn set(
        &mut self,
        key: PeerKey,
        common: &CommonEntry,
        bound: &BoundNetwork,
        member: &Member,
    ) -> Result<()> {
        self.v4.set(key, common, bound, member).and(self.v6.set(key, common, bound, member))
    }

    pub fn repair(&mut self) -> Result<usize> {
        let Self { v4, v6 } = self;
        Ok(v4.peers.repair()? + v4.sites.repair()? + v6.peers.repair()? + v6.sites.repair()?)
    }

    pub fn remove(&mut self, key: PeerKey) -> Result<()> {
        self.v4.remove(key).and(self.v6.remove(key))
    }
}

/// Its methods ignore keys of the other family.
pub struct FamilyTables<A> {
    pub peers: Table<A, PeerEntry<A>>,
    pub sites: PrefixTable<A, PeerEntry<A>>,
}

impl<A: HasMaps> FamilyTables<A> {
    fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            peers: Table::of_hash_map(pins.map_of::<A, _>("peers")?)?,
            sites: Table::of_trie(pins.map_of::<A, _>("sites")?)?,
        })
    }
}

impl<A: Address> FamilyTables<A> {
    fn entries(&self) -> impl Iterator<Item = (PeerKey, CommonEntry)> {
        let site = |(bits, base): &(u32, A)| IpNetwork::new(base.ip(), *bits as u8).ok();
        let sites = self
            .sites
            .iter()
            .filter_map(move |(key, entry)| Some((PeerKey::Site(site(key)?), entry)));
        let peers = self.peers.iter().map(|(key, entry)| (PeerKey::Address(key.ip()), entry));
        peers.chain(sites).map(|(key, entry)| (key, with_gateway(entry, ())))
    }

    fn holder(&self, key: PeerKey) -> Option<u64> {
        let address = A::from_ip(key.prefix().ip())?;
        let entry = match key {
            PeerKey::Address(_) => self.peers.get(&address),
            PeerKey::Site(prefix) => self.sites.get(&(prefix.prefix().into(), address)),
        };
        entry.map(|entry| entry.id)
    }

    fn set(
        &mut self,
        key: PeerKey,
        common: &CommonEntry,
        bound: &BoundNetwork,
        member: &Member,
    ) -> Result<()> {
        let Some(address) = A::from_ip(key.prefix().ip()) else { return Ok(()) };
        let entry = entry_for(key, common, bound, member);
        match key {
            PeerKey::Address(_) => self.peers.set(address, entry),
            PeerKey::Site(prefix) => self.sites.set((prefix.prefix().into(), address), entry),
        }
    }

    fn remove(&mut self, key: PeerKey) -> Result<()> {
        let Some(address) = A::from_ip(key.prefix().ip()) else { return Ok(()) };
        match key {
            PeerKey::Address(_) => self.peers.remove(&address),
            PeerKey::Site(prefix) => self.sites.remove(&(prefix.prefix().into(), address)),
        }
    }
}
