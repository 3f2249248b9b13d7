//! The maps of peers' addresses and sites, for both families.

use anyhow::Result;
use aya::Ebpf;
use aya::maps::Array;
use ipnetwork::IpNetwork;
use wgnode_abi::peer::OtherPrefixes;
use wgnode_abi::{Address, PeerEntry, V4, V6};

use super::entry::{CommonEntry, Peer, PeerKey, entry_for, with_gateway};
use crate::node::datapath::maps::HasMaps;
use crate::node::datapath::pins::{Pins, take_unpinned_of};
use crate::node::datapath::table::{PrefixTable, Table};

pub struct PeerTables {
    pub v4: FamilyTables<V4>,
    pub v6: FamilyTables<V6>,
}

impl PeerTables {
    pub fn open(ebpf: &mut Ebpf, pins: &Pins) -> Result<Self> {
        Ok(Self { v4: FamilyTables::open(ebpf, pins)?, v6: FamilyTables::open(ebpf, pins)? })
    }

    pub fn entries(&self) -> impl Iterator<Item = (PeerKey, CommonEntry)> {
        self.v4.entries().chain(self.v6.entries())
    }

    /// The id of the peer that has exactly this key.
    pub fn holder(&self, key: PeerKey) -> Option<u64> {
        self.v4.holder(key).or(self.v6.holder(key))
    }

    pub fn set(&mut self, key: PeerKey, common: &CommonEntry, peer: Peer<'_>) -> Result<()> {
        self.v4.set(key, common, peer).and(self.v6.set(key, common, peer))
    }

    pub fn repair(&mut self) -> Result<usize> {
        Ok(self.v4.repair()? + self.v6.repair()?)
    }

    /// Tells the programs which prefixes hold no peer. Only this adds any, so it may come late.
    pub fn mark_other_prefixes(&mut self) -> Result<()> {
        self.v4.mark_other_prefixes().and(self.v6.mark_other_prefixes())
    }

    pub fn remove(&mut self, key: PeerKey) -> Result<()> {
        self.v4.remove(key).and(self.v6.remove(key))
    }
}

/// Its methods ignore keys of the other family.
pub struct FamilyTables<A> {
    pub peers: Table<A, PeerEntry<A>>,
    pub sites: PrefixTable<A, PeerEntry<A>>,
    /// It has one entry.
    pub others: Table<u32, OtherPrefixes>,
}

impl<A: HasMaps> FamilyTables<A> {
    fn open(ebpf: &mut Ebpf, pins: &Pins) -> Result<Self> {
        Ok(Self {
            peers: Table::of_hash_map(pins.map_of::<A, _>("peers")?)?,
            sites: Table::of_trie(pins.map_of::<A, _>("sites")?)?,
            others: Table::adopt(take_unpinned_of::<A, Array<_, _>>(ebpf, "others")?)?,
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

    fn repair(&mut self) -> Result<usize> {
        Ok(self.others.repair()? + self.peers.repair()? + self.sites.repair()?)
    }

    fn mark_other_prefixes(&mut self) -> Result<()> {
        let mut others = OtherPrefixes::ALL;
        self.entries().for_each(|(key, _)| _ = remove_prefix::<A>(&mut others, key.prefix()));
        self.others.set(0, others)
    }

    fn holder(&self, key: PeerKey) -> Option<u64> {
        let address = A::from_ip(key.prefix().ip())?;
        let entry = match key {
            PeerKey::Address(_) => self.peers.get(&address),
            PeerKey::Site(prefix) => self.sites.get(&(prefix.prefix().into(), address)),
        };
        entry.map(|entry| entry.id)
    }

    fn set(&mut self, key: PeerKey, common: &CommonEntry, peer: Peer<'_>) -> Result<()> {
        let Some(address) = A::from_ip(key.prefix().ip()) else { return Ok(()) };
        // This comes first, or the peer's packets would leave without being masqueraded.
        // Most addresses need no change, and so no copy of the 8 KiB.
        let is_site = matches!(key, PeerKey::Site(_));
        let others = self.others.get(&0).filter(|others| is_site || others.contains(&address));
        if let Some(mut others) = others.copied()
            && remove_prefix::<A>(&mut others, key.prefix())
        {
            self.others.set(0, others)?;
        }
        let entry = entry_for(key, common, peer);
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

/// Returns whether any address of `prefix` was in `others`.
fn remove_prefix<A: Address>(others: &mut OtherPrefixes, prefix: IpNetwork) -> bool {
    let ends = A::from_ip(prefix.network()).zip(A::from_ip(prefix.broadcast()));
    ends.is_some_and(|(first, last)| others.remove(&first, &last))
}
