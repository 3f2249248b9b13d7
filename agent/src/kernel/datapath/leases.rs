//! Approves flows for the direct path. The programs nominate the busy ones, and conntrack decides.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use wgnode_abi::flow::{APPROVAL, Approval, Nomination, Tuple};
use wgnode_abi::{Address, V4, V6, protocol};

use super::conntrack::Conntrack;
use super::now;
use super::pins::Pins;

/// The pause between rounds, and the most flows of a family that one round asks about. Together
/// they bound the CPU that leases take; beyond some 2,000 busy flows, the busiest go direct.
const PAUSE: Duration = Duration::from_millis(50);
const FLOWS_IN_A_ROUND: usize = 200;
const RETIRE_AFTER_MILLISECONDS: u16 = 250;

pub struct Approver {
    conntrack: Conntrack,
    v4: Approvals<V4>,
    v6: Approvals<V6>,
}

impl Approver {
    pub fn open(ebpf: &mut Ebpf, pins: &Pins) -> Result<Self> {
        Ok(Self {
            conntrack: Conntrack::new(),
            v4: Approvals::open(ebpf, pins)?,
            v6: Approvals::open(ebpf, pins)?,
        })
    }

    /// Sleeps while no flow is busy.
    pub fn run(mut self) {
        let mut has_warned = false;
        loop {
            let is_idle = self.v4.granted.is_empty() && self.v6.granted.is_empty();
            let timeout =
                if is_idle { PollTimeout::NONE } else { RETIRE_AFTER_MILLISECONDS.into() };
            let mut rings =
                [self.v4.ring(), self.v6.ring()].map(|ring| PollFd::new(ring, PollFlags::POLLIN));
            poll(&mut rings, timeout).ok();
            let round = self.v4.round(&mut self.conntrack).and(self.v6.round(&mut self.conntrack));
            if let Err(error) = round
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("flows stay on the kernel's path, which is slower: {error:#}");
            }
            std::thread::sleep(PAUSE);
        }
    }
}

struct Approvals<A: Address> {
    nominations: RingBuf<MapData>,
    map: aya::maps::HashMap<MapData, Tuple<A>, Approval>,
    /// When each approval in the map ends.
    granted: HashMap<Tuple<A>, u64>,
}

impl<A: Address> Approvals<A> {
    fn open(ebpf: &mut Ebpf, pins: &Pins) -> Result<Self> {
        let ring = ebpf
            .take_map(&format!("nominations{}", A::VERSION))
            .context("no ring of nominations")?;
        let map = pins.hash_map::<A, Tuple<A>, Approval>("approvals")?;
        let granted = map.iter().flatten().map(|(flow, approval)| (flow, approval.until)).collect();
        Ok(Self { nominations: ring.try_into()?, map, granted })
    }

    fn ring(&self) -> BorrowedFd<'_> {
        self.nominations.as_fd()
    }

    fn round(&mut self, conntrack: &mut Conntrack) -> Result<()> {
        let mut nominees = Vec::new();
        while let Some(item) = self.nominations.next() {
            if item.len() == size_of::<Nomination<A>>() {
                // SAFETY: the size is right, and a nomination is integers without padding.
                nominees.push(unsafe { item.as_ptr().cast::<Nomination<A>>().read_unaligned() });
            }
        }
        nominees.sort_by_key(|nominee| Reverse(nominee.packets));

        let time = now();
        for (flow, _) in self.granted.extract_if(|_, until| *until < time) {
            self.map.remove(&flow).ok();
            // Packets that crossed during the lease have set the entry by conntrack's stale view.
            if flow.is(protocol::TCP) {
                conntrack.releases(&flow).ok();
            }
        }
        for Nomination { flow, epoch, packets } in nominees.into_iter().take(FLOWS_IN_A_ROUND) {
            if conntrack.releases(&flow).context("asking conntrack")? && packets > 0 {
                let approval = Approval { until: now() + APPROVAL, epoch, padding: 0 };
                self.map.insert(flow, approval, 0).context("approving a flow")?;
                self.granted.insert(flow, approval.until);
            }
        }
        Ok(())
    }
}
