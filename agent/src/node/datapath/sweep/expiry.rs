//! Decides which flows, NAT ports and drop records to remove.

use std::collections::{BTreeSet, HashMap};

use wgnode_abi::flow::{Flow, NODE, Owner, Tuple, opener};
use wgnode_abi::{Address, DropKey, SECOND};

use super::usage::FlowCounts;

/// The programs insert a port just before its flow, so a younger port may still get one.
const ORPHAN_AGE_SECONDS: u32 = 5;

/// The facts that hold for all flows of one table in one sweep.
#[derive(Clone, Copy)]
pub struct Expiry<'a> {
    pub now: u64,
    pub is_table_crowded: bool,
    /// The slots that have used half of their quota.
    pub crowded_slots: &'a BTreeSet<u32>,
    pub is_table_nearly_full: bool,
    pub nearly_full_slots: &'a BTreeSet<u32>,
}

impl Expiry<'_> {
    /// `holder` is the result of [`holder`].
    pub fn should_remove<A: Address>(
        &self,
        key: &Tuple<A>,
        flow: &Flow<A>,
        holder: Option<u64>,
    ) -> bool {
        let has_expired = flow.expires_at(key.protocol) < self.now;
        let has_lost_peer = flow.peer != NODE && holder != Some(flow.peer);
        let is_room_short = || match flow.may_be_in_time_wait(self.now) {
            true => self.is_table_nearly_full || self.nearly_full_slots.contains(&flow.slot),
            false => self.is_table_crowded || self.crowded_slots.contains(&flow.slot),
        };
        has_expired
            || has_lost_peer
            || flow.is_reclaimable(key.protocol, key.destination_port, self.now) && is_room_short()
    }
}

/// The id of the peer that has the flow's source address. `None` if the peer that opened the flow
/// towards it is gone: the flow must neither admit packets for that address's next holder, nor count
/// against the quota of the slot's.
pub fn holder<A: Address>(
    key: &Tuple<A>,
    flow: &Flow<A>,
    mut holder_of: impl FnMut(A) -> Option<u64>,
) -> Option<u64> {
    let opened_by = flow.opener(key);
    let has_lost_opener = opener::is_peer(opened_by)
        && holder_of(key.destination).map(opener::peer) != Some(opened_by);
    holder_of(key.source).filter(|_| !has_lost_opener)
}

/// Sorts the flows of one table, as they are read, into those to keep and those to remove.
pub struct Scan<'a, A> {
    expiry: Expiry<'a>,
    counts: &'a mut FlowCounts,
    /// A cache, since looking up an address's holder costs a system call.
    holders: Option<HashMap<A, Option<u64>>>,
    pub to_remove: Vec<Tuple<A>>,
    pub kept: u32,
}

impl<'a, A: Address> Scan<'a, A> {
    /// Adds the kept flows to `counts`, which gets an entry for every slot that had a flow. Without
    /// `checks_peers`, every flow is taken to have its peer.
    pub fn new(expiry: Expiry<'a>, counts: &'a mut FlowCounts, checks_peers: bool) -> Self {
        Self {
            expiry,
            counts,
            holders: checks_peers.then(HashMap::new),
            to_remove: Vec::new(),
            kept: 0,
        }
    }

    pub fn visit(&mut self, key: Tuple<A>, flow: &Flow<A>, holder_of: impl Fn(A) -> Option<u64>) {
        let count = self.counts.entry(flow.slot).or_default();
        let holder = self.holders.as_mut().map_or(Some(flow.peer), |holders| {
            holder(&key, flow, |address| {
                *holders.entry(address).or_insert_with(|| holder_of(address))
            })
        });
        if self.expiry.should_remove(&key, flow, holder) {
            self.to_remove.push(key);
        } else {
            *count += 1;
            self.kept += 1;
        }
    }
}

/// Whether the port that `reply` is addressed to belongs to no flow. That happens when the agent is
/// killed between removing a flow and removing its port.
pub fn is_orphan<A: Address>(
    reply: &Tuple<A>,
    owner: &Owner<A>,
    now: u64,
    flow_at: impl FnOnce(&Tuple<A>) -> Option<Flow<A>>,
) -> bool {
    owner.taken_at + ORPHAN_AGE_SECONDS < (now / SECOND) as u32
        && !flow_at(&owner.flow(reply)).is_some_and(|flow| flow.has_port_of(reply))
}

/// Whether the drop record is of a removed peer. The records of no known peer (id 0) always stay.
pub fn is_stale_drop(key: &DropKey, peer_ids: &BTreeSet<u64>) -> bool {
    key.peer != 0 && !peer_ids.contains(&key.peer)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use wgnode_abi::V4;
    use wgnode_abi::flow::RESET;

    use super::*;
    use crate::node::testing::{tcp, udp, v4};

    const NOW: u64 = 10_000 * SECOND;
    const ALICE: u64 = 11;
    const SLOT: u32 = 1;
    const PEER: &str = "10.8.0.2:4000";
    const SERVER: &str = "192.0.2.2:7";
    static NO_SLOTS: BTreeSet<u32> = BTreeSet::new();
    static ROOMY: Expiry = Expiry {
        now: NOW,
        is_table_crowded: false,
        crowded_slots: &NO_SLOTS,
        is_table_nearly_full: false,
        nearly_full_slots: &NO_SLOTS,
    };

    /// An answered flow of Alice's.
    fn idle_for(seconds: u64) -> Flow<V4> {
        let time = NOW - seconds * SECOND;
        Flow { peer: ALICE, slot: SLOT, sent_at: time, answered_at: time, ..Flow::default() }
    }

    #[test]
    fn a_flow_is_removed_only_after_its_protocols_idle_time() {
        for (key, timeout) in [(udp(PEER, SERVER), 300), (tcp(PEER, SERVER), 7440)] {
            assert!(!ROOMY.should_remove(&key, &idle_for(timeout), Some(ALICE)));
            assert!(ROOMY.should_remove(&key, &idle_for(timeout + 1), Some(ALICE)));
        }
    }

    #[test]
    fn a_packet_that_arrives_during_the_sweep_keeps_its_flow() {
        let flow = Flow { answered_at: NOW + SECOND, ..idle_for(1000) };
        assert!(!ROOMY.should_remove(&udp(PEER, SERVER), &flow, Some(ALICE)));
    }

    #[test]
    fn a_live_flow_is_removed_when_its_address_is_free_or_another_peers() {
        let removes = |holder| ROOMY.should_remove(&udp(PEER, SERVER), &idle_for(0), holder);
        assert_eq!([Some(ALICE), Some(13), None].map(removes), [false, true, true]);
    }

    #[test]
    fn the_nodes_own_flows_need_no_peer_but_do_expire() {
        let removes = |idle| {
            let flow = Flow { peer: NODE, slot: 0, ..idle_for(idle) };
            ROOMY.should_remove(&udp("192.0.2.1:15000", SERVER), &flow, None)
        };
        assert_eq!([0, 301].map(removes), [false, true]);
    }

    #[test]
    fn finished_flows_go_early_only_when_the_table_or_their_own_quota_is_crowded() {
        let (own, other) = (BTreeSet::from([SLOT]), BTreeSet::from([SLOT + 1]));
        let situations = [
            ROOMY,
            Expiry { crowded_slots: &other, ..ROOMY },
            Expiry { crowded_slots: &own, ..ROOMY },
            Expiry { is_table_crowded: true, ..ROOMY },
        ];
        let removes =
            |key, flow| situations.map(|expiry| expiry.should_remove(&key, &flow, Some(ALICE)));
        let reset = |idle| Flow { inbound_ended: RESET, ..idle_for(idle) };
        assert_eq!(removes(tcp(PEER, SERVER), reset(3)), [false, false, true, true]);
        assert_eq!(removes(udp(PEER, "192.0.2.2:53"), idle_for(3)), [false, false, true, true]);
        assert_eq!(removes(tcp(PEER, SERVER), reset(1)), [false; 4], "closed just now");
        assert_eq!(removes(tcp(PEER, SERVER), idle_for(100)), [false; 4], "still open");
    }

    #[test]
    fn a_scan_counts_kept_flows_by_slot_and_looks_each_address_up_once() {
        let (mut counts, lookups) = (FlowCounts::new(), Cell::new(0));
        let holder_of = |address| {
            lookups.set(lookups.get() + 1);
            (address == v4("10.8.0.2")).then_some(ALICE)
        };
        let flows = [
            (udp("10.8.0.2:1", SERVER), idle_for(0)),
            (udp("10.8.0.2:2", SERVER), idle_for(0)),
            (udp("10.8.0.2:3", SERVER), idle_for(301)),
            (udp("10.8.0.3:1", SERVER), Flow { peer: 13, slot: 2, ..idle_for(0) }),
        ];
        let mut scan = Scan::new(ROOMY, &mut counts, true);
        flows.iter().for_each(|(key, flow)| scan.visit(*key, flow, holder_of));
        assert_eq!((scan.kept, scan.to_remove), (2, vec![flows[2].0, flows[3].0]));
        assert_eq!(counts, FlowCounts::from([(SLOT, 2), (2, 0)]));
        assert_eq!(lookups.get(), 2);

        let mut scan = Scan::new(ROOMY, &mut counts, false);
        flows.iter().for_each(|(key, flow)| scan.visit(*key, flow, holder_of));
        assert_eq!((scan.to_remove, lookups.get()), (vec![flows[2].0], 2));
    }

    #[test]
    fn a_port_is_an_orphan_once_it_is_old_and_no_flow_uses_it() {
        let reply = udp(SERVER, "192.0.2.1:12000");
        let is_orphan = |age: u32, flows_port: Option<u16>| {
            let (address, port, taken_at) = (v4("10.8.0.2"), 4000u16.to_be(), 10_000 - age);
            let owner = Owner { address, port, taken_at, ..Owner::default() };
            is_orphan(&reply, &owner, NOW, |key| {
                assert_eq!(*key, udp(PEER, SERVER));
                Some(Flow { address: v4("192.0.2.1"), port: flows_port?.to_be(), ..idle_for(0) })
            })
        };
        assert!(is_orphan(6, None) && is_orphan(6, Some(12_001)));
        assert!(!is_orphan(6, Some(12_000)) && !is_orphan(5, None));
    }

    #[test]
    fn only_the_drop_records_of_removed_peers_are_stale() {
        let is_stale = |peer| is_stale_drop(&DropKey { peer, reason: 3 }, &BTreeSet::from([ALICE]));
        assert_eq!([0, ALICE, 13].map(is_stale), [false, false, true]);
    }
}
