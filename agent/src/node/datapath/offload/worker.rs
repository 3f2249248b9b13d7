//! The thread that reads the programs' requests, and runs rounds against conntrack and the maps.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{HashMap, MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use wgnode_abi::flow::{Flow, Tuple};
use wgnode_abi::offload::{Approval, Offload, OffloadRequest};
use wgnode_abi::{V4, V6};
use wgnode_core::alias::Alias;

use super::decide::{Facts, busiest};
use super::grants::{Direction, Grants};
use super::round::{self, Kernel};
use crate::node::datapath::clock;
use crate::node::datapath::conntrack::Conntrack;
use crate::node::datapath::maps::{HasMaps, Maps, unpinned};
use crate::node::datapath::syscall::NO_EXIST;

/// The pause between rounds. With the limit on flows in a round, it bounds the thread's CPU use.
const PAUSE: Duration = Duration::from_millis(50);
/// How often expired grants are looked for while no request arrives.
const EXPIRY_CHECK_MILLISECONDS: u16 = 250;

pub struct OffloadWorker {
    v4: FamilyWorker<V4>,
    v6: FamilyWorker<V6>,
}

impl OffloadWorker {
    pub fn open(ebpf: &mut Ebpf, maps: &Arc<Maps>) -> Result<Self> {
        Ok(Self { v4: FamilyWorker::open(ebpf, maps)?, v6: FamilyWorker::open(ebpf, maps)? })
    }

    /// Never returns. It does not wake at all while no flow is busy.
    pub fn run(mut self) {
        let mut has_warned = false;
        loop {
            let is_idle = self.v4.grants.is_empty() && self.v6.grants.is_empty();
            let timeout =
                if is_idle { PollTimeout::NONE } else { EXPIRY_CHECK_MILLISECONDS.into() };
            let rings = [self.v4.requests.as_fd(), self.v6.requests.as_fd()];
            poll(&mut rings.map(|ring| PollFd::new(ring, PollFlags::POLLIN)), timeout).ok();
            if let Err(error) = self.v4.round().and(self.v6.round())
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!(
                    "cannot approve flows for the direct path, so they take the kernel's slower \
                     one: {error:#}"
                );
            }
            std::thread::sleep(PAUSE);
        }
    }
}

struct FamilyWorker<A: HasMaps> {
    requests: RingBuf<MapData>,
    grants: Grants<A>,
    kernel: LiveKernel<A>,
}

impl<A: HasMaps> FamilyWorker<A> {
    fn open(ebpf: &mut Ebpf, maps: &Arc<Maps>) -> Result<Self> {
        let name = format!("requests{}", A::VERSION);
        let ring =
            ebpf.take_map(&name).with_context(|| format!("the eBPF object has no map {name}"))?;
        let kernel = LiveKernel {
            conntrack: Conntrack::default(),
            maps: Arc::clone(maps),
            offloads: unpinned::<A, _>(ebpf, "offloads")?,
            approvals: unpinned::<A, _>(ebpf, "approvals")?,
        };
        Ok(Self { requests: ring.try_into()?, grants: Grants::default(), kernel })
    }

    fn round(&mut self) -> Result<()> {
        let records = std::iter::from_fn(|| self.requests.next().map(|record| parse(&record)));
        round::run(&mut self.grants, &busiest(records.flatten()), &mut self.kernel)
    }
}

fn parse<A: HasMaps>(record: &[u8]) -> Option<OffloadRequest<A>> {
    (record.len() == size_of::<OffloadRequest<A>>()).then(|| {
        // SAFETY: the size is right, and a request consists of integers without padding.
        unsafe { record.as_ptr().cast::<OffloadRequest<A>>().read_unaligned() }
    })
}

struct LiveKernel<A: HasMaps> {
    conntrack: Conntrack,
    maps: Arc<Maps>,
    offloads: HashMap<MapData, Tuple<A>, Offload<A>>,
    approvals: HashMap<MapData, Tuple<A>, Approval<A>>,
}

impl<A: HasMaps> Facts<A> for LiveKernel<A> {
    fn alias_on(&self, device: u32) -> Option<Alias> {
        self.maps.alias_on(device)
    }

    fn is_peer(&self, address: A) -> bool {
        A::maps(&self.maps).peer_at(address).is_some()
    }

    fn nat_flow(&self, key: &Tuple<A>) -> Option<Flow<A>> {
        A::maps(&self.maps).flow(key)
    }

    fn conntrack_reply(&mut self, flow: &Tuple<A>) -> io::Result<Option<Tuple<A>>> {
        self.conntrack.offloadable_reply(flow)
    }
}

impl<A: HasMaps> Kernel<A> for LiveKernel<A> {
    fn now(&self) -> u64 {
        clock::now()
    }

    fn relax_conntrack(&mut self, flow: &Tuple<A>) {
        // This fails where conntrack tracks nothing, and then there is nothing to relax.
        self.conntrack.relax(flow).ok();
    }

    fn add_offload(&mut self, key: Tuple<A>, offload: Offload<A>) -> bool {
        self.offloads.insert(key, offload, NO_EXIST).is_ok()
    }

    fn set_approval(&mut self, key: Tuple<A>, approval: Approval<A>) -> Result<()> {
        self.approvals.insert(key, approval, 0).context("writing the approvals map")
    }

    fn remove(&mut self, direction: &Direction<A>) {
        // The programs may have removed the offload already, at the end of its connection.
        self.approvals.remove(&direction.approval_key).ok();
        self.offloads.remove(&direction.offload_key).ok();
    }
}
