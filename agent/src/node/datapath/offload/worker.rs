//! The thread that reads the programs' events, and runs rounds against conntrack and the table.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use wgnode_abi::flow::Tuple;
use wgnode_abi::offload::{Event, Offload, event};
use wgnode_abi::{MILLISECOND, SECOND, V4, V6};
use wgnode_core::alias::Alias;

use super::growth::Growth;
use super::round::{Kernel, Rounds};
use crate::node::datapath::clock::now;
use crate::node::datapath::conntrack::{CachedTimeouts, Conntrack, Timeouts};
use crate::node::datapath::maps::{HasMaps, Maps};
use crate::node::datapath::pins::take_unpinned_of;
use crate::node::datapath::syscall::read_record;

/// The pause between rounds, in which events collect.
const PAUSE: Duration = Duration::from_millis(10);
/// About what the ring holds. A round must end even if the programs fill it as fast as it is read.
const EVENTS_PER_ROUND: usize = 8192;

pub struct OffloadWorker {
    maps: Arc<Maps>,
    conntrack: Conntrack,
    timeouts: CachedTimeouts,
    v4: FamilyWorker<V4>,
    v6: FamilyWorker<V6>,
}

impl OffloadWorker {
    pub fn open(ebpf: &mut Ebpf, maps: Arc<Maps>, max_flows: u32) -> Result<Self> {
        Ok(Self {
            maps,
            conntrack: Conntrack::default(),
            timeouts: CachedTimeouts::default(),
            v4: FamilyWorker::open(ebpf, max_flows)?,
            v6: FamilyWorker::open(ebpf, max_flows)?,
        })
    }

    /// Never returns. It does not wake at all while there is no traffic.
    pub fn run(mut self) {
        let mut has_warned = false;
        loop {
            self.wait();
            let timeouts = self.timeouts.at(now());
            let (maps, conntrack) = (&*self.maps, &mut self.conntrack);
            let mut kernel = LiveKernel { maps, conntrack, timeouts, aliases: HashMap::new() };
            if let Err(error) = self.v4.round(&mut kernel).and(self.v6.round(&mut kernel))
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("some flows cannot take the direct path: {error:#}");
            }
            std::thread::sleep(PAUSE);
        }
    }

    /// Returns when there is an event, or a refresh is due.
    fn wait(&mut self) {
        let timeouts = self.timeouts.at(now());
        let due = [self.v4.rounds.next_at(timeouts), self.v6.rounds.next_at(timeouts)];
        let timeout = due.into_iter().flatten().min().map_or(PollTimeout::NONE, |time| {
            // Conntrack's timeouts may be shortened meanwhile.
            let milliseconds = time.saturating_sub(now()).min(SECOND) / MILLISECOND;
            milliseconds.try_into().unwrap_or(PollTimeout::MAX)
        });
        let rings = [self.v4.events.as_fd(), self.v6.events.as_fd()];
        poll(&mut rings.map(|ring| PollFd::new(ring, PollFlags::POLLIN)), timeout).ok();
    }
}

struct FamilyWorker<A> {
    events: RingBuf<MapData>,
    rounds: Rounds<A>,
    growth: Growth,
}

impl<A: HasMaps> FamilyWorker<A> {
    fn open(ebpf: &mut Ebpf, max_flows: u32) -> Result<Self> {
        let events = take_unpinned_of::<A, _>(ebpf, "events")?;
        Ok(Self { events, rounds: Rounds::default(), growth: Growth::new(max_flows) })
    }

    fn round(&mut self, kernel: &mut LiveKernel<'_>) -> Result<()> {
        let records = std::iter::from_fn(|| self.events.next().map(|record| read_record(&record)));
        let events: Vec<Event<A>> = records.take(EVENTS_PER_ROUND).flatten().collect();
        let approved = self.rounds.run(&events, kernel.timeouts, now(), kernel);

        let table = A::offloads(kernel.maps);
        let crowded = events.iter().filter(|event| event.kind == event::CROWDED).count();
        if let Some(pages) = self.growth.note(crowded as u32, table.pages(), now()) {
            table.grow(pages)?;
        }
        approved.context("querying conntrack")
    }
}

/// Lives for one round.
struct LiveKernel<'a> {
    maps: &'a Maps,
    conntrack: &'a mut Conntrack,
    timeouts: Timeouts,
    aliases: HashMap<u32, Option<Alias>>,
}

impl<A: HasMaps> Kernel<A> for LiveKernel<'_> {
    fn alias_on(&mut self, device: u32) -> Option<Alias> {
        *self.aliases.entry(device).or_insert_with(|| self.maps.alias_on(device))
    }

    fn may_bypass(&mut self, flow: &Tuple<A>, seconds: u32) -> io::Result<bool> {
        self.conntrack.may_bypass(flow, seconds)
    }

    fn refresh(&mut self, flow: &Tuple<A>) {
        // This fails where conntrack has no entry, and then there is nothing to refresh.
        self.conntrack.refresh(flow, self.timeouts).ok();
    }

    fn cell(&self, index: u32) -> Option<Offload<A>> {
        A::offloads(self.maps).cell(index)
    }

    fn set_cell(&mut self, index: u32, cell: Offload<A>) {
        A::offloads(self.maps).set_cell(index, cell);
    }
}
