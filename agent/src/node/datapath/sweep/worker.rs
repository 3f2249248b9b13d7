//! The thread that sweeps the maps.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use aya::maps::{Array, HashMap, MapData};
use wgnode_abi::flow::{Flow, Owner, Tuple};
use wgnode_abi::maps::PEERS;
use wgnode_abi::{Counter, DropKey, Drops, V4, V6};

use super::expiry::{Expiry, Scan, holder, is_orphan, is_stale_drop};
use super::schedule::{Schedule, Signals, Sweep};
use super::usage::{FlowCounts, Usage, corrected_ended, is_crowded, is_nearly_full};
use crate::node::datapath::clock::now;
use crate::node::datapath::conntrack::ConntrackCleanup;
use crate::node::datapath::maps::{HasMaps, Maps};
use crate::node::datapath::pins::Pins;
use crate::node::datapath::syscall::{self, NO_EXIST};

/// How many slots past those that had flows get their meters read before a sweep.
const SPARE_SLOTS: u32 = 1024;

const TICK: Duration = Duration::from_secs(1);
/// Deleting conntrack entries and returning memory to the kernel both cost a pass over all there is.
const TICKS_PER_CLEANUP: u32 = 5;
/// How many ports are freed with one system call.
const PORTS_AT_ONCE: usize = 256;

pub struct SweepWorker {
    maps: Arc<Maps>,
    v4: NatTables<V4>,
    v6: NatTables<V6>,
    ended: Array<MapData, u64>,
    drops: HashMap<MapData, DropKey, Drops>,
    cleanup: ConntrackCleanup,
    usage: Usage,
    flows_per_peer: u64,
}

impl SweepWorker {
    pub fn open(
        pins: &Pins,
        maps: Arc<Maps>,
        cleanup: ConntrackCleanup,
        flows_per_peer: u32,
    ) -> Result<Self> {
        Ok(Self {
            maps,
            v4: NatTables::open(pins)?,
            v6: NatTables::open(pins)?,
            ended: pins.map("ended")?,
            drops: pins.map("drops")?,
            cleanup,
            usage: Usage::default(),
            flows_per_peer: flows_per_peer.into(),
        })
    }

    pub fn run(mut self) {
        let mut schedule = Schedule::new(self.signals(), now());
        let capacity = V4::maps(&self.maps).capacity().into();
        for tick in 1u32.. {
            std::thread::sleep(TICK);
            let kept = self.v4.kept.max(self.v6.kept);
            if let Some(sweep) = schedule.due(self.signals(), kept, capacity, now())
                && let Err(error) = self.sweep(&sweep)
            {
                tracing::warn!("cannot remove expired NAT flows, and will try again: {error:#}");
            }
            if tick.is_multiple_of(TICKS_PER_CLEANUP) {
                self.cleanup.flush();
                crate::memory::trim();
            }
        }
    }

    fn signals(&self) -> Signals {
        Signals {
            opened: self.maps.count(Counter::Opened),
            pressure: self.maps.quota_pressure() + self.maps.count(Counter::TableFull),
            releases: self.cleanup.releases(),
        }
    }

    fn sweep(&mut self, sweep: &Sweep) -> Result<()> {
        let mut counts = self.usage.zeroed_counts();
        // Reading every meter twice would be slow. A higher slot is corrected by the next sweep.
        let known = counts.keys().max().map_or(0, |last| last + 1);
        let before = self.maps.meters((known + SPARE_SLOTS).min(PEERS))?;
        self.v4.expire(&self.maps, &self.usage, sweep, &mut counts)?;
        self.v6.expire(&self.maps, &self.usage, sweep, &mut counts)?;
        if sweep.is_full {
            self.v4.free_orphans()?;
            self.v6.free_orphans()?;
            self.remove_stale_drops()?;
        }
        let nodes_quota = self.maps.limits(0).flows;
        self.usage =
            Usage::new(&counts, |slot| if slot == 0 { nodes_quota } else { self.flows_per_peer });
        // An agent may have been killed between removing a slot's last flows and recording that.
        let last = if sweep.is_full { Some(PEERS - 1) } else { counts.keys().max().copied() };
        let slots = last.map_or(0, |last| last + 1);
        let (meters, ended) = (self.maps.meters(slots)?, syscall::first(&self.ended, slots)?);
        for ((slot, meter), ended) in (0..).zip(meters).zip(ended) {
            let flows = counts.get(&slot).copied().or(sweep.is_full.then_some(0));
            let opened = [before.get(slot as usize).unwrap_or(&meter).opened, meter.opened];
            if let Some(ended) = flows.and_then(|flows| corrected_ended(opened, ended, flows)) {
                self.ended.set(slot, ended, 0)?;
            }
        }
        Ok(())
    }

    fn remove_stale_drops(&mut self) -> Result<()> {
        // Read the records before the peers, so that a peer that is added in between keeps its own.
        let drops = self.maps.drops()?;
        let mut peer_ids = BTreeSet::new();
        V4::maps(&self.maps).for_each_peer(|_, peer| _ = peer_ids.insert(peer.id))?;
        V6::maps(&self.maps).for_each_peer(|_, peer| _ = peer_ids.insert(peer.id))?;
        for (key, _) in drops.iter().filter(|(key, _)| is_stale_drop(key, &peer_ids)) {
            self.drops.remove(key).ok();
        }
        Ok(())
    }
}

struct NatTables<A: HasMaps> {
    flows: HashMap<MapData, Tuple<A>, Flow<A>>,
    ports: HashMap<MapData, Tuple<A>, Owner<A>>,
    /// How many flows the last sweep has left.
    kept: u64,
}

impl<A: HasMaps> NatTables<A> {
    fn open(pins: &Pins) -> Result<Self> {
        let (flows, ports) = (pins.map_of::<A, _>("flows")?, pins.map_of::<A, _>("ports")?);
        Ok(Self { flows, ports, kept: 0 })
    }

    fn expire(
        &mut self,
        maps: &Maps,
        usage: &Usage,
        sweep: &Sweep,
        counts: &mut FlowCounts,
    ) -> Result<()> {
        let maps = A::maps(maps);
        let (holder_of, capacity) =
            (|address| maps.peer_at(address).map(|peer| peer.id), maps.capacity());
        let expiry = Expiry {
            now: now(),
            is_table_crowded: is_crowded(self.kept, capacity.into()),
            crowded_slots: &usage.crowded,
            is_table_nearly_full: is_nearly_full(self.kept, capacity.into()),
            nearly_full_slots: &usage.nearly_full,
        };
        let mut scan = Scan::new(expiry, counts, sweep.checks_peers);
        maps.for_each_flow(|key, flow| scan.visit(key, &flow, holder_of))?;
        self.kept = scan.kept.into();
        // The scan takes a while, in which a flow may have had a packet or its peer been added.
        let still_goes = |key: &Tuple<A>, flow: &Flow<A>| {
            expiry.should_remove(key, flow, Some(flow.peer))
                || expiry.should_remove(key, flow, holder(key, flow, holder_of))
        };
        for keys in scan.to_remove.chunks(PORTS_AT_ONCE) {
            let ports: Vec<_> =
                keys.iter().filter_map(|key| self.remove(key, still_goes)).collect();
            syscall::remove_all(&self.ports, &ports)?;
        }
        Ok(())
    }

    /// Returns the key of the port to free. As in the programs, only whoever removes a flow frees its
    /// port: a second removal could hit the port after a new flow has taken it.
    fn remove(
        &mut self,
        key: &Tuple<A>,
        should_remove: impl Fn(&Tuple<A>, &Flow<A>) -> bool,
    ) -> Option<Tuple<A>> {
        let flow = syscall::take(&self.flows, key).ok()?;
        let is_back = !should_remove(key, &flow) && self.flows.insert(key, flow, NO_EXIST).is_ok();
        (!is_back).then(|| key.reply_to(flow.address, flow.port))
    }

    fn free_orphans(&mut self) -> Result<()> {
        let (time, mut orphans) = (now(), Vec::new());
        syscall::for_each(&self.ports, |reply: Tuple<A>, owner: Owner<A>| {
            if is_orphan(&reply, &owner, time, |key| self.flows.get(key, 0).ok()) {
                orphans.push((reply, owner));
            }
        })?;
        for (reply, owner) in orphans {
            // A new flow may have taken the port since it was read.
            if self.ports.get(&reply, 0).is_ok_and(|current| current == owner) {
                self.ports.remove(&reply).ok();
            }
        }
        Ok(())
    }
}
