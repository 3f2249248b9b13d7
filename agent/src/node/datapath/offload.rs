//! Approves flows for the direct path. The programs nominate the busy ones, and conntrack decides.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{self, MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use wgnode_abi::flow::Tuple;
use wgnode_abi::lease::{APPROVAL, Approval, Lease, Nomination};
use wgnode_abi::{V4, V6, protocol};

use super::conntrack::Conntrack;
use super::maps::{HasMaps, Maps, unpinned};
use super::now;
use super::upgrade::NO_EXIST;

/// The pause between rounds, and the most flows of a family that one round asks about. Together
/// they bound the CPU that leases take; beyond some 2,000 busy flows, the busiest go direct.
const PAUSE: Duration = Duration::from_millis(50);
const FLOWS_IN_A_ROUND: usize = 200;
const RETIRE_AFTER_MILLISECONDS: u16 = 250;
/// A lease that carried fewer packets is not worth another approval.
const WORTH_RENEWING: u32 = 2;

pub struct Approver {
    conntrack: Conntrack,
    v4: Approvals<V4>,
    v6: Approvals<V6>,
}

impl Approver {
    pub fn open(ebpf: &mut Ebpf, maps: &Arc<Maps>) -> Result<Self> {
        Ok(Self {
            conntrack: Conntrack::default(),
            v4: Approvals::open(ebpf, maps)?,
            v6: Approvals::open(ebpf, maps)?,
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

/// Both directions of an approved flow.
#[derive(Clone, Copy, PartialEq)]
struct Grant<A> {
    /// As the peer sends it, through the tunnel on `device`.
    sent: Tuple<A>,
    device: u32,
    /// As conntrack knows it.
    tracked: Tuple<A>,
    /// As its replies arrive at the node.
    reply: Tuple<A>,
}

impl<A: HasMaps> Grant<A> {
    /// For each direction: the key of its lease, the lease before it is given, and its approval's key.
    fn entries(&self) -> [(Tuple<A>, Lease<A>, Tuple<A>); 2] {
        let (out, back) = (self.reply.reversed(), self.sent.reversed());
        [
            (self.sent.in_tunnel(self.device), Lease { leaves_as: out, ..Lease::default() }, out),
            (
                self.reply,
                Lease { leaves_as: back, to: self.device, ..Lease::default() },
                back.in_tunnel(self.device),
            ),
        ]
    }
}

struct Approvals<A: HasMaps> {
    nominations: RingBuf<MapData>,
    leases: maps::HashMap<MapData, Tuple<A>, Lease<A>>,
    approvals: maps::HashMap<MapData, Tuple<A>, Approval<A>>,
    maps: Arc<Maps>,
    /// Each grant and when it ends, under its outbound lease's key.
    granted: HashMap<Tuple<A>, (Grant<A>, u64)>,
    /// Those keys, by reply.
    replies: HashMap<Tuple<A>, Tuple<A>>,
}

impl<A: HasMaps> Approvals<A> {
    fn open(ebpf: &mut Ebpf, maps: &Arc<Maps>) -> Result<Self> {
        let ring = ebpf
            .take_map(&format!("nominations{}", A::VERSION))
            .context("no ring of nominations")?;
        Ok(Self {
            nominations: ring.try_into()?,
            leases: unpinned::<A, _>(ebpf, "leases")?,
            approvals: unpinned::<A, _>(ebpf, "approvals")?,
            maps: Arc::clone(maps),
            granted: HashMap::new(),
            replies: HashMap::new(),
        })
    }

    fn ring(&self) -> BorrowedFd<'_> {
        self.nominations.as_fd()
    }

    fn round(&mut self, conntrack: &mut Conntrack) -> Result<()> {
        let mut nominees = HashMap::new();
        while let Some(item) = self.nominations.next() {
            if item.len() == size_of::<Nomination<A>>() {
                // SAFETY: the size is right, and a nomination is integers without padding.
                let nominee = unsafe { item.as_ptr().cast::<Nomination<A>>().read_unaligned() };
                let known =
                    nominees.entry(nominee.flow).or_insert(Nomination { packets: 0, ..nominee });
                known.packets = known.packets.saturating_add(nominee.packets);
            }
        }
        let mut nominees: Vec<_> = nominees.into_values().collect();
        nominees.sort_by_key(|nominee| Reverse(nominee.packets));

        let time = now();
        let ended: Vec<_> = self
            .granted
            .values()
            .filter(|(_, until)| *until < time)
            .map(|(grant, _)| *grant)
            .collect();
        for grant in ended {
            self.revoke(&grant.sent.in_tunnel(grant.device));
            // Packets that crossed during the lease have set the entry by conntrack's stale view.
            if grant.sent.is(protocol::TCP) && conntrack.replies_to(&grant.tracked)?.is_some() {
                conntrack.loosen(&grant.tracked).ok();
            }
        }
        nominees
            .iter()
            .take(FLOWS_IN_A_ROUND)
            .try_for_each(|nominee| self.consider(nominee, conntrack))
    }

    fn consider(&mut self, nominee: &Nomination<A>, conntrack: &mut Conntrack) -> Result<()> {
        let is_tcp = nominee.flow.protocol as u8 == protocol::TCP;
        if nominee.packets < WORTH_RENEWING && !is_tcp {
            return Ok(());
        }
        let Some(grant) = self.grant_for(nominee, conntrack).context("asking conntrack")? else {
            self.revoke(&nominee.flow);
            return Ok(());
        };
        // Where conntrack tracks nothing, there is no entry to loosen.
        if is_tcp {
            conntrack.loosen(&grant.tracked).ok();
        }
        if nominee.packets < WORTH_RENEWING {
            return Ok(());
        }
        // The flow's translation has changed, or another flow has given its own up to it.
        for key in
            [Some(nominee.flow), self.replies.get(&grant.reply).copied()].into_iter().flatten()
        {
            if self.granted.get(&key).is_some_and(|(other, _)| *other != grant) {
                self.revoke(&key);
            }
        }
        let until = now() + APPROVAL;
        self.granted.insert(nominee.flow, (grant, until));
        self.replies.insert(grant.reply, nominee.flow);
        let mut is_new = false;
        for (key, lease, _) in grant.entries() {
            is_new |= self.leases.insert(key, lease, NO_EXIST).is_ok();
        }
        // From now on the end of the connection removes the leases. It may have come just before.
        if is_new && is_tcp && conntrack.replies_to(&grant.tracked)?.is_none() {
            self.revoke(&nominee.flow);
            return Ok(());
        }
        for (lease, _, leaving) in grant.entries() {
            self.approvals
                .insert(leaving, Approval { until, lease }, 0)
                .context("approving a flow")?;
        }
        Ok(())
    }

    fn grant_for(
        &self,
        nominee: &Nomination<A>,
        conntrack: &mut Conntrack,
    ) -> Result<Option<Grant<A>>> {
        let (maps, device) = (A::maps(&self.maps), nominee.device);
        let sent = Tuple { protocol: nominee.flow.protocol & 0xff, ..nominee.flow };
        let alias = self.maps.alias_on(device);
        let on_node = |address: A| {
            alias.and_then(|alias| A::from_ip(alias.on_node(address.ip()))).unwrap_or(address)
        };
        // Between peers there is no direct path.
        if maps.peer_at(on_node(sent.destination)).is_some() {
            return Ok(None);
        }
        let tracked = Tuple { source: on_node(sent.source), ..sent };
        let Some(reply) = conntrack.replies_to(&tracked)? else { return Ok(None) };
        let reply = match maps.flow(&reply.reversed()) {
            Some(flow) if !flow.is_answered() => return Ok(None),
            Some(flow) => reply.reversed().reply_to(flow.address, flow.port),
            None => reply,
        };
        Ok(Some(Grant { sent, device, tracked, reply }))
    }

    fn revoke(&mut self, key: &Tuple<A>) {
        let Some((grant, _)) = self.granted.remove(key) else { return };
        self.replies.remove(&grant.reply);
        for (lease, _, leaving) in grant.entries() {
            self.approvals.remove(&leaving).ok();
            self.leases.remove(&lease).ok();
        }
    }
}
