//! Turns the flows that the programs count into records of the history.

mod records;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{HashMap, MapData, PerCpuArray};
use jiff::Timestamp;
use parking_lot::Mutex;
use wgnode_abi::flow_log::{LogKey, LoggedFlow};

use self::records::{Clock, Due, due, record};
use super::clock::now;
use super::hosts::OpenedAddresses;
use super::pins::{Pins, take_unpinned};
use super::syscall;
use crate::history::{History, Record};

/// It is pinned, so that a restart loses no flow.
pub const MAP: &str = "logged_flows_1";
/// Each scan reads every open flow.
const TICK: Duration = Duration::from_secs(4);
/// How many records are written with one call.
const BATCH: usize = 512;

pub struct FlowLog {
    flows: HashMap<MapData, LogKey, LoggedFlow>,
    unlogged: PerCpuArray<MapData, u64>,
    history: History,
    opened: Arc<OpenedAddresses>,
    /// When the last scan began. The lock keeps a reader from missing a flow on its way to the file.
    scanned_at: Mutex<u64>,
}

impl FlowLog {
    pub(super) fn open(
        ebpf: &mut Ebpf,
        pins: &Pins,
        history: History,
        opened: Arc<OpenedAddresses>,
    ) -> Result<Self> {
        let (flows, unlogged) = (pins.map("logged_flows")?, take_unpinned(ebpf, "unlogged")?);
        Ok(Self { flows, unlogged, history, opened, scanned_at: Mutex::new(now()) })
    }

    pub(super) fn run(&self) {
        let mut has_flows = true;
        loop {
            std::thread::sleep(TICK);
            // Until the first pass, no flow's peer is known.
            if self.history.logs_flows().is_some_and(|logs_flows| logs_flows || has_flows) {
                has_flows = self.write_ended().unwrap_or_else(|error| {
                    tracing::warn!("cannot read the logged flows, and will try again: {error}");
                    true
                });
            }
        }
    }

    /// Writes the flows that have ended, and the progress of long ones. Returns whether any is left.
    pub fn write_ended(&self) -> io::Result<bool> {
        let mut scanned_at = self.scanned_at.lock();
        let (clock, peers) =
            (Clock { monotonic: now(), wall: Timestamp::now() }, self.history.flow_peers());
        let (mut found, mut has_flows) = (Vec::new(), false);
        syscall::for_each(&self.flows, |key, flow: LoggedFlow| {
            let is_served = peers.get(flow.peer).map(|peer| peer.is_served);
            let due = due(&key, &flow, is_served, *scanned_at, clock.monotonic);
            has_flows |= due != Some(Due::End);
            found.extend(due.map(|due| (key, due)));
        })?;
        for batch in found.chunks(BATCH) {
            let read = |(key, due): &(LogKey, Due)| match due {
                Due::End => syscall::take(&self.flows, key).ok(),
                Due::Progress => self.flows.get(key, 0).ok(),
            };
            self.history.write_flows(batch.iter().filter_map(|entry @ (key, due)| {
                let flow = read(entry)?;
                Some(
                    self.with_host(
                        flow.peer,
                        record(key, &flow, *due == Due::Progress, &peers, clock),
                    ),
                )
            }));
        }
        self.history.forget_flow_peers(&peers);
        *scanned_at = clock.monotonic;
        Ok(has_flows)
    }

    /// Visits the flows that are not written yet.
    pub fn for_each_open(&self, mut visit: impl FnMut(Record)) -> io::Result<()> {
        let _scanned_at = self.scanned_at.lock();
        let (clock, peers) =
            (Clock { monotonic: now(), wall: Timestamp::now() }, self.history.flow_peers());
        syscall::for_each(&self.flows, |key, flow: LoggedFlow| {
            visit(self.with_host(flow.peer, record(&key, &flow, !flow.is_closed(), &peers, clock)));
        })
    }

    /// Adds the name that last led to the destination, if a rule has that name.
    fn with_host(&self, peer: u64, record: Record) -> Record {
        let askers = [Some(peer), record.network.as_ref().map(OpenedAddresses::gateway_of)];
        let name = |asker| self.opened.names(asker, record.destination?.ip()).into_iter().next();
        Record { host: askers.into_iter().flatten().find_map(name).map(|(name, _)| name), ..record }
    }

    /// How many packets were not counted, since the map was full or their peer was rejected too often.
    pub fn unlogged(&self) -> u64 {
        self.unlogged.get(&0, 0).map_or(0, |counts| counts.iter().sum())
    }
}
