//! Removes flows that have expired or whose peer is gone, and gives their ports and their share of
//! the quota back.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use aya::maps::{self, Array, MapData};
use wgnode_abi::flow::{Flow, NODE, Owner, Tuple};
use wgnode_abi::{DropKey, Drops, SECOND, V4, V6};

use super::departures::Departures;
use super::maps::{HasMaps, Maps};
use super::pins::Pins;
use super::{now, syscall};

const INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL_WHEN_CROWDED: Duration = Duration::from_secs(1);
/// A port with no flow is left by a kill between two removals, so it is rarely worth a search.
const ROUNDS_BETWEEN_DEEP_CLEANS: u32 = 60;
const ORPHAN_AGE_SECONDS: u32 = 5;

/// How many flows each slot has.
type Census = HashMap<u32, u64>;

pub struct Sweeper {
    maps: Arc<Maps>,
    v4: Tables<V4>,
    v6: Tables<V6>,
    ended: Array<MapData, u64>,
    drops: maps::HashMap<MapData, DropKey, Drops>,
    departures: Departures,
    /// The slots that had flows at the last sweep.
    occupied: Vec<u32>,
    /// The slots that have used half their quota.
    crowded: BTreeSet<u32>,
}

impl Sweeper {
    pub fn open(pins: &Pins, maps: Arc<Maps>, departures: Departures) -> Result<Self> {
        Ok(Self {
            maps,
            v4: Tables::open(pins)?,
            v6: Tables::open(pins)?,
            ended: pins.map("ended")?,
            drops: pins.map("drops")?,
            departures,
            occupied: Vec::new(),
            crowded: BTreeSet::new(),
        })
    }

    pub fn run(mut self) {
        for round in 0u32.. {
            let is_crowded = self.v4.is_crowded || self.v6.is_crowded || !self.crowded.is_empty();
            std::thread::sleep(if is_crowded { INTERVAL_WHEN_CROWDED } else { INTERVAL });
            self.departures.settle();
            crate::memory::trim();
            if let Err(error) = self.sweep(round % ROUNDS_BETWEEN_DEEP_CLEANS == 0) {
                tracing::warn!("expired flows stay in the table for now: {error:#}");
            }
        }
    }

    fn sweep(&mut self, is_deep: bool) -> Result<()> {
        // The programs may have taken a slot's last flows for others.
        let mut census: Census = self.occupied.drain(..).map(|slot| (slot, 0)).collect();
        self.v4.expire(&self.maps, &self.crowded, &mut census)?;
        self.v6.expire(&self.maps, &self.crowded, &mut census)?;
        if is_deep {
            self.v4.free_orphans()?;
            self.v6.free_orphans()?;
            // A kill may have come between removing a peer's last flows and saying so.
            self.maps.for_each_meter(|slot, meter| {
                _ = (meter.opened > 0).then(|| census.entry(slot).or_default())
            })?;
            self.forget_drops_of_departed()?;
        }
        self.crowded.clear();
        for (slot, flows) in census {
            self.occupied.extend((flows > 0).then_some(slot));
            if self.maps.flows_of(slot) != flows {
                self.ended.set(slot, self.maps.opened(slot).saturating_sub(flows), 0)?;
            }
            self.crowded
                .extend((flows > 0 && 2 * flows >= self.maps.limits(slot).flows).then_some(slot));
        }
        Ok(())
    }

    fn forget_drops_of_departed(&mut self) -> Result<()> {
        // First, so that a peer that comes meanwhile keeps its own.
        let drops = self.maps.drops()?;
        let mut present = BTreeSet::from([0]);
        V4::maps(&self.maps).for_each_peer(|_, peer| _ = present.insert(peer.id))?;
        V6::maps(&self.maps).for_each_peer(|_, peer| _ = present.insert(peer.id))?;
        for (key, _) in drops.iter().filter(|(key, _)| !present.contains(&key.peer)) {
            self.drops.remove(key).ok();
        }
        Ok(())
    }
}

struct Tables<A: HasMaps> {
    flows: maps::HashMap<MapData, Tuple<A>, Flow<A>>,
    ports: maps::HashMap<MapData, Tuple<A>, Owner<A>>,
    /// Whether half of the table was in use after the last sweep.
    is_crowded: bool,
}

impl<A: HasMaps> Tables<A> {
    fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            flows: pins.map_of::<A, _>("flows")?,
            ports: pins.map_of::<A, _>("ports")?,
            is_crowded: false,
        })
    }

    fn expire(&mut self, maps: &Maps, crowded: &BTreeSet<u32>, census: &mut Census) -> Result<()> {
        let (maps, time, is_crowded) = (A::maps(maps), now(), self.is_crowded);
        let peer_at = |address| maps.peer_at(address).map(|peer| peer.id);
        let is_over = |key: &Tuple<A>, flow: &Flow<A>, peer: Option<u64>| {
            let is_spent = flow.is_spent(key.protocol, key.destination_port, time);
            flow.expires_at(key.protocol) < time
                || flow.peer != NODE && peer != Some(flow.peer)
                || is_spent && (is_crowded || crowded.contains(&flow.slot))
        };
        let (mut peers, mut suspects, mut kept) = (HashMap::new(), Vec::new(), 0);
        maps.for_each_flow(|key, flow| {
            let flows = census.entry(flow.slot).or_default();
            match is_over(
                &key,
                &flow,
                *peers.entry(key.source).or_insert_with(|| peer_at(key.source)),
            ) {
                true => suspects.push(key),
                false => (*flows, kept) = (*flows + 1, kept + 1),
            }
        })?;
        for key in suspects {
            // The walk took a while, in which the flow may have woken or its peer have come.
            let Some(flow) = maps.flow(&key) else { continue };
            // Whoever removes the flow removes its port, here as in the programs.
            if is_over(&key, &flow, peer_at(key.source)) && self.flows.remove(&key).is_ok() {
                self.ports.remove(&key.reply_to(flow.address, flow.port)).ok();
            }
        }
        self.is_crowded = 2 * kept >= maps.capacity();
        Ok(())
    }

    fn free_orphans(&mut self) -> Result<()> {
        let (seconds, mut orphans) = ((now() / SECOND) as u32, Vec::new());
        syscall::for_each(&self.ports, |reply: Tuple<A>, owner: Owner<A>| {
            let has_port = |flow: Flow<A>| flow.has_port_of(&reply);
            if owner.taken_at + ORPHAN_AGE_SECONDS < seconds
                && !self.flows.get(&owner.flow(&reply), 0).is_ok_and(has_port)
            {
                orphans.push((reply, owner));
            }
        })?;
        for (reply, owner) in orphans {
            if self.ports.get(&reply, 0).is_ok_and(|current| current == owner) {
                self.ports.remove(&reply).ok();
            }
        }
        Ok(())
    }
}
