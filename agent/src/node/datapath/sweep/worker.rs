//! The thread that sweeps the maps.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use aya::maps::{Array, HashMap, MapData};
use wgnode_abi::flow::{Flow, Owner, Tuple};
use wgnode_abi::{DropKey, Drops, V4, V6};

use super::expiry::{Expiry, Scan, is_orphan, is_stale_drop};
use super::usage::{FlowCounts, Usage, corrected_ended, is_crowded, is_nearly_full};
use crate::node::datapath::clock::now;
use crate::node::datapath::conntrack::ConntrackCleanup;
use crate::node::datapath::maps::{HasMaps, Maps};
use crate::node::datapath::pins::Pins;
use crate::node::datapath::syscall;

/// A full sweep also looks for what a killed agent left behind, and for removed peers' drop records.
/// That reads several more maps whole, and is rarely needed.
const SWEEPS_PER_FULL_SWEEP: u32 = 60;

pub struct SweepWorker {
    maps: Arc<Maps>,
    v4: NatTables<V4>,
    v6: NatTables<V6>,
    ended: Array<MapData, u64>,
    drops: HashMap<MapData, DropKey, Drops>,
    cleanup: ConntrackCleanup,
    usage: Usage,
}

impl SweepWorker {
    pub fn open(pins: &Pins, maps: Arc<Maps>, cleanup: ConntrackCleanup) -> Result<Self> {
        Ok(Self {
            maps,
            v4: NatTables::open(pins)?,
            v6: NatTables::open(pins)?,
            ended: pins.map("ended")?,
            drops: pins.map("drops")?,
            cleanup,
            usage: Usage::default(),
        })
    }

    pub fn run(mut self) {
        for round in 0u32.. {
            std::thread::sleep(self.usage.interval(self.v4.is_crowded || self.v6.is_crowded));
            self.cleanup.flush();
            crate::memory::trim();
            if let Err(error) = self.sweep(round % SWEEPS_PER_FULL_SWEEP == 0) {
                tracing::warn!("cannot remove expired NAT flows, and will try again: {error:#}");
            }
        }
    }

    fn sweep(&mut self, is_full: bool) -> Result<()> {
        let mut counts = self.usage.zeroed_counts();
        self.v4.expire(&self.maps, &self.usage, &mut counts)?;
        self.v6.expire(&self.maps, &self.usage, &mut counts)?;
        if is_full {
            self.v4.free_orphans()?;
            self.v6.free_orphans()?;
            // An agent may have been killed between removing a slot's last flows and recording that.
            self.maps.for_each_meter(|slot, meter| {
                if meter.opened > 0 {
                    counts.entry(slot).or_default();
                }
            })?;
            self.remove_stale_drops()?;
        }
        self.usage = Usage::new(&counts, |slot| self.maps.limits(slot).flows);
        for (slot, flows) in counts {
            let ended = self.ended.get(&slot, 0).unwrap_or(0);
            if let Some(ended) = corrected_ended(self.maps.opened(slot), ended, flows) {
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
    /// Whether half of the table was in use after the last sweep.
    is_crowded: bool,
    is_nearly_full: bool,
}

impl<A: HasMaps> NatTables<A> {
    fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            flows: pins.map_of::<A, _>("flows")?,
            ports: pins.map_of::<A, _>("ports")?,
            is_crowded: false,
            is_nearly_full: false,
        })
    }

    fn expire(&mut self, maps: &Maps, usage: &Usage, counts: &mut FlowCounts) -> Result<()> {
        let maps = A::maps(maps);
        let holder_of = |address| maps.peer_at(address).map(|peer| peer.id);
        let expiry = Expiry {
            now: now(),
            is_table_crowded: self.is_crowded,
            crowded_slots: &usage.crowded,
            is_table_nearly_full: self.is_nearly_full,
            nearly_full_slots: &usage.nearly_full,
        };
        let mut scan = Scan::new(expiry, counts);
        maps.for_each_flow(|key, flow| scan.visit(key, &flow, holder_of))?;
        for key in scan.to_remove {
            // The scan takes a while, in which the flow may have had a packet or its peer been added.
            let Some(flow) = maps.flow(&key) else { continue };
            // As in the programs, only whoever removes the flow removes its port. A second removal
            // could hit the port after a new flow has taken it.
            if expiry.should_remove(&key, &flow, holder_of(key.source))
                && self.flows.remove(&key).is_ok()
            {
                self.ports.remove(&key.reply_to(flow.address, flow.port)).ok();
            }
        }
        let (kept, capacity) = (scan.kept.into(), maps.capacity().into());
        (self.is_crowded, self.is_nearly_full) =
            (is_crowded(kept, capacity), is_nearly_full(kept, capacity));
        Ok(())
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
