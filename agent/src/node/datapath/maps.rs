//! Access to the maps in the kernel, for diagnostics and for the worker threads.

use std::io;

use anyhow::{Context, Result};
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{Array, HashMap, IterableMap, MapData, PerCpuArray};
use aya::{Ebpf, Pod};
use ipnetwork::IpNetwork;
use wgnode_abi::flow::{Flow, Tuple};
use wgnode_abi::offload::{Offload, config_of_both, exit};
use wgnode_abi::peer::{Meter, PeerLimits, RangeKey, range};
use wgnode_abi::policy::{ACCEPT, PolicyKey, REJECT, UNRESTRICTED};
use wgnode_abi::{
    self as abi, Address, Counter, DropKey, Drops, PeerEntry, SourceKey, Uplink, V4, V6,
};
use wgnode_core::alias::Alias;
use wgnode_core::pool::Pool;

use super::clock::now;
use super::offload_table::{OffloadTable, Offloads};
use super::pins::{Pins, take_unpinned};
use super::syscall;

pub struct Maps {
    v4: FamilyMaps<V4>,
    v6: FamilyMaps<V6>,
    offloads: Offloads,
    aliases: HashMap<MapData, u32, abi::Alias<V4>>,
    policy: LpmTrie<MapData, PolicyKey, u64>,
    limits: Array<MapData, PeerLimits>,
    meters: Array<MapData, Meter>,
    ended: Array<MapData, u64>,
    drops: HashMap<MapData, DropKey, Drops>,
    counters: PerCpuArray<MapData, u64>,
    quota_pressure: PerCpuArray<MapData, u64>,
}

pub struct FamilyMaps<A: Address + Pod> {
    peers: HashMap<MapData, A, PeerEntry<A>>,
    sites: LpmTrie<MapData, A, PeerEntry<A>>,
    ranges: LpmTrie<MapData, RangeKey<A>, u32>,
    uplinks: HashMap<MapData, u32, Uplink<A>>,
    sources: LpmTrie<MapData, SourceKey<A>, A>,
    flows: HashMap<MapData, Tuple<A>, Flow<A>>,
}

/// An address family, which selects its own maps.
pub trait HasMaps: Address + Pod + Send + Sync {
    fn maps(all: &Maps) -> &FamilyMaps<Self>;
    fn offloads(all: &Maps) -> &OffloadTable<Self>;
}

impl HasMaps for V4 {
    fn maps(all: &Maps) -> &FamilyMaps<Self> {
        &all.v4
    }

    fn offloads(all: &Maps) -> &OffloadTable<Self> {
        &all.offloads.v4
    }
}

impl HasMaps for V6 {
    fn maps(all: &Maps) -> &FamilyMaps<Self> {
        &all.v6
    }

    fn offloads(all: &Maps) -> &OffloadTable<Self> {
        &all.offloads.v6
    }
}

impl Maps {
    pub(super) fn open(ebpf: &mut Ebpf, pins: &Pins) -> Result<Self> {
        Ok(Self {
            v4: FamilyMaps::open(pins)?,
            v6: FamilyMaps::open(pins)?,
            offloads: Offloads::open(ebpf)?,
            aliases: pins.map_of::<V4, _>("aliases")?,
            policy: pins.map("policy")?,
            limits: pins.map("terms")?,
            meters: pins.map("meters")?,
            ended: pins.map("ended")?,
            drops: pins.map("drops")?,
            counters: pins.map("counters")?,
            quota_pressure: take_unpinned(ebpf, "quota_pressure")?,
        })
    }

    /// The alias of the network on `device`, which an earlier process may have chosen.
    pub fn alias_on(&self, device: u32) -> Option<Alias> {
        let entry = self.aliases.get(&device, 0).ok()?;
        let pool =
            |base: V4| Pool::new(IpNetwork::with_netmask(base.ip(), entry.mask.ip()).ok()?).ok();
        Some(Alias { pool: pool(entry.from)?, range: pool(entry.to)? })
    }

    pub fn count(&self, counter: Counter) -> u64 {
        self.counters.get(&(counter as u32), 0).map_or(0, |counts| counts.iter().sum())
    }

    pub fn drops(&self) -> Result<Vec<(DropKey, Drops)>> {
        let mut all = Vec::new();
        syscall::for_each(&self.drops, |key, drops| all.push((key, drops)))
            .context("reading the drops map")?;
        Ok(all)
    }

    pub fn limits(&self, slot: u32) -> PeerLimits {
        self.limits.get(&slot, 0).unwrap_or_default()
    }

    /// How many flows the slot has ever opened.
    pub fn opened(&self, slot: u32) -> u64 {
        self.meters.get(&slot, 0).map_or(0, |meter| meter.opened)
    }

    /// How many flows count against the slot's quota.
    pub fn flows_of(&self, slot: u32) -> u64 {
        self.opened(slot).saturating_sub(self.ended.get(&slot, 0).unwrap_or(0))
    }

    /// The meters of the first `slots` slots.
    pub(super) fn meters(&self, slots: u32) -> io::Result<Vec<Meter>> {
        syscall::first(&self.meters, slots)
    }

    /// How often a new flow has found half of its quota used.
    pub(super) fn quota_pressure(&self) -> u64 {
        self.quota_pressure.get(&0, 0).map_or(0, |counts| counts.iter().sum())
    }

    /// The verdict of the peer's compiled policy, by the lookups that the programs make.
    pub fn verdict<A: Address>(&self, peer: &PeerEntry<A>, packet: &Tuple<A>) -> u64 {
        if peer.policy == UNRESTRICTED {
            return ACCEPT;
        }
        let lookup = |key| self.policy.get(&Key::new(PolicyKey::BITS, key), 0).unwrap_or(REJECT);
        let ports = lookup(PolicyKey::destination(peer.policy, packet.destination));
        lookup(PolicyKey::port::<A>(ports, packet.protocol as u8, packet.destination_port))
    }

    pub(super) fn offloads(&self) -> &Offloads {
        &self.offloads
    }

    /// The offloads that would carry a packet now.
    pub fn active_offloads<A: HasMaps>(&self) -> Result<Vec<Offload<A>>> {
        let (table, time, mut found) = (A::offloads(self), now(), Vec::new());
        let control = table.control();
        table.for_each(|cell| found.extend(cell.is_current(&control, time).then_some(cell)))?;
        found.retain(|Offload { key, route, seal, exit, .. }| {
            let config = |slot| self.limits(slot).config_hash;
            let receiver = if *exit == exit::OTHER_PEER { config(route.link[0]) } else { 0 };
            let config = config_of_both(config(route.slot.into()), receiver);
            route.seal(*exit, key.digest(control.seed.into()), control.generation, config) == *seal
        });
        Ok(found)
    }
}

impl<A: Address + Pod> FamilyMaps<A> {
    fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            peers: pins.map_of::<A, _>("peers")?,
            sites: pins.map_of::<A, _>("sites")?,
            ranges: pins.map_of::<A, _>("ranges")?,
            uplinks: pins.map_of::<A, _>("uplinks")?,
            sources: pins.map_of::<A, _>("sources")?,
            flows: pins.map_of::<A, _>("flows")?,
        })
    }

    pub fn peer_at(&self, address: A) -> Option<PeerEntry<A>> {
        let site = |_| self.sites.get(&Key::new(8 * size_of::<A>() as u32, address), 0);
        self.peers.get(&address, 0).or_else(site).ok()
    }

    pub fn for_each_peer(&self, visit: impl FnMut(A, PeerEntry<A>)) -> io::Result<()> {
        syscall::for_each(&self.peers, visit)
    }

    pub fn range_of(&self, device: u32, address: A) -> u32 {
        let key = Key::new(RangeKey::<A>::BITS, RangeKey { device, address });
        self.ranges.get(&key, 0).unwrap_or(range::NONE)
    }

    /// The source that a new flow gets, or the unspecified address if it keeps its own.
    pub fn source(&self, key: SourceKey<A>) -> Option<A> {
        let usual = self.uplinks.get(&key.uplink, 0).ok()?.address;
        Some(self.sources.get(&Key::new(SourceKey::<A>::BITS, key), 0).unwrap_or(usual))
    }

    pub fn for_each_flow(&self, visit: impl FnMut(Tuple<A>, Flow<A>)) -> io::Result<()> {
        syscall::for_each(&self.flows, visit)
    }

    pub fn capacity(&self) -> u32 {
        self.flows.map().info().map_or(0, |info| info.max_entries())
    }
}
