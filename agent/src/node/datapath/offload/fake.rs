//! Conntrack and the maps in memory, for tests.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddrV4;

use anyhow::Result;
use wgnode_abi::V4;
use wgnode_abi::flow::{Flow, Tuple};
use wgnode_abi::offload::{Approval, Offload, OffloadRequest};
use wgnode_core::alias::Alias;

use super::decide::Facts;
use super::grants::Direction;
use super::round::Kernel;

pub const DEVICE: u32 = 5;

pub fn request(sent: Tuple<V4>, packets: u32) -> OffloadRequest<V4> {
    OffloadRequest { flow: sent.in_tunnel(DEVICE), device: DEVICE, packets }
}

#[derive(Default)]
pub struct FakeKernel {
    pub now: u64,
    pub alias: Option<Alias>,
    pub peers: Vec<V4>,
    pub nat: HashMap<Tuple<V4>, Flow<V4>>,
    /// The reply tuple of each flow that may bypass conntrack.
    pub conntrack: HashMap<Tuple<V4>, Tuple<V4>>,
    /// Each connection closes just after conntrack has reported it as established.
    pub closes_after_query: bool,
    /// Every conntrack query fails.
    pub is_broken: bool,
    pub queries: usize,
    pub relaxed: Vec<Tuple<V4>>,
    pub offloads: HashMap<Tuple<V4>, Offload<V4>>,
    pub approvals: HashMap<Tuple<V4>, Approval<V4>>,
}

impl FakeKernel {
    /// Adds an answered flow that conntrack tracks unchanged, and that our NAT gives `source`.
    pub fn masquerade(&mut self, flow: Tuple<V4>, source: &str) {
        let source: SocketAddrV4 = source.parse().unwrap();
        let (address, port) = (V4::new(*source.ip()), source.port().to_be());
        self.nat.insert(flow, Flow { address, port, answered_at: 1, ..Flow::default() });
        self.conntrack.insert(flow, flow.reversed());
    }
}

impl Facts<V4> for FakeKernel {
    fn alias_on(&self, device: u32) -> Option<Alias> {
        self.alias.filter(|_| device == DEVICE)
    }

    fn is_peer(&self, address: V4) -> bool {
        self.peers.contains(&address)
    }

    fn nat_flow(&self, key: &Tuple<V4>) -> Option<Flow<V4>> {
        self.nat.get(key).copied()
    }

    fn conntrack_reply(&mut self, flow: &Tuple<V4>) -> io::Result<Option<Tuple<V4>>> {
        self.queries += 1;
        match (self.is_broken, self.closes_after_query) {
            (true, _) => Err(io::ErrorKind::PermissionDenied.into()),
            (false, true) => Ok(self.conntrack.remove(flow)),
            (false, false) => Ok(self.conntrack.get(flow).copied()),
        }
    }
}

impl Kernel<V4> for FakeKernel {
    fn now(&self) -> u64 {
        self.now
    }

    fn relax_conntrack(&mut self, flow: &Tuple<V4>) {
        self.relaxed.push(*flow);
    }

    fn add_offload(&mut self, key: Tuple<V4>, offload: Offload<V4>) -> bool {
        let is_new = !self.offloads.contains_key(&key);
        self.offloads.entry(key).or_insert(offload);
        is_new
    }

    fn set_approval(&mut self, key: Tuple<V4>, approval: Approval<V4>) -> Result<()> {
        self.approvals.insert(key, approval);
        Ok(())
    }

    fn remove(&mut self, direction: &Direction<V4>) {
        self.approvals.remove(&direction.approval_key);
        self.offloads.remove(&direction.offload_key);
    }
}
