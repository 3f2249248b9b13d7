//! One round of the worker: approves the flows that the programs ask about, and refreshes the conntrack
//! entries of those that are offloaded.

use std::collections::HashSet;
use std::io;

use wgnode_abi::flow::Tuple;
use wgnode_abi::offload::{Event, Offload, event, state, ticks};
use wgnode_abi::{Address, protocol};
use wgnode_core::alias::Alias;

use super::refresh::Refreshes;
use crate::node::datapath::conntrack::Timeouts;

/// The most refreshes of UDP flows in one round, so that no approval waits long behind them.
const FLOWS_PER_ROUND: usize = 1000;

pub trait Kernel<A> {
    fn alias_on(&mut self, device: u32) -> Option<Alias>;
    /// Whether the packets of the flow, as conntrack knows it, may bypass conntrack. Its entry must
    /// have `seconds` left.
    fn may_bypass(&mut self, flow: &Tuple<A>, seconds: u32) -> io::Result<bool>;
    /// Makes conntrack keep the flow's entry, and tolerate the packets that it misses.
    fn refresh(&mut self, flow: &Tuple<A>);
    fn cell(&self, index: u32) -> Option<Offload<A>>;
    fn set_cell(&mut self, index: u32, cell: Offload<A>);
}

#[derive(Default)]
pub struct Rounds<A> {
    udp: Refreshes<Tuple<A>>,
}

impl<A: Address> Rounds<A> {
    /// When a round is needed even if no event comes.
    pub fn next_at(&self, timeouts: Timeouts) -> Option<u64> {
        self.udp.next_at(udp_period(timeouts))
    }

    /// Goes on after a failed query, and returns the last failure.
    pub fn run(
        &mut self,
        events: &[Event<A>],
        timeouts: Timeouts,
        now: u64,
        kernel: &mut impl Kernel<A>,
    ) -> io::Result<()> {
        let (mut result, mut asked, mut connections) = (Ok(()), HashSet::new(), HashSet::new());
        for event @ Event { kind, flow, .. } in events {
            match *kind {
                event::ACTIVATED if is_tcp(flow) => _ = connections.insert(*flow),
                event::ACTIVATED => self.udp.add(*flow, now),
                event::REQUEST if asked.insert(event.cell) => {
                    result = approve(event, timeouts, now, kernel).and(result);
                }
                _ => {}
            }
        }
        // A connection cannot wait: until it is refreshed, conntrack may disbelieve its reset.
        let due = self.udp.take(FLOWS_PER_ROUND, udp_period(timeouts), now);
        for flow in connections.into_iter().chain(due) {
            // A connection that has closed meanwhile must keep the short timeout that it now has.
            let tracked = tracked(&flow, kernel);
            if !is_tcp(&flow) || kernel.may_bypass(&tracked, 0).unwrap_or(false) {
                kernel.refresh(&tracked);
            }
        }
        result
    }
}

/// How long the refresh of a UDP flow may wait. The packet that activates an offload gives the entry
/// at least the offload's lifetime.
fn udp_period(timeouts: Timeouts) -> u64 {
    timeouts.offload_lifetime() / 2
}

fn approve<A: Address>(
    request: &Event<A>,
    timeouts: Timeouts,
    now: u64,
    kernel: &mut impl Kernel<A>,
) -> io::Result<()> {
    let tracked = tracked(&request.flow, kernel);
    if !kernel.may_bypass(&tracked, timeouts.least_remaining())? {
        return Ok(());
    }
    if is_tcp(&tracked) {
        kernel.refresh(&tracked);
    }
    // The cell is read last. If a FIN or a reset has passed since the request, the programs have freed it.
    let is_same = |cell: &Offload<A>| {
        (cell.key, cell.seal, cell.state) == (request.flow, request.seal, state::COUNTING)
    };
    if let Some(cell) = kernel.cell(request.cell).filter(is_same) {
        // The cell has no route yet, so it must not look as if it had just been activated.
        let activated_at = ticks(now).wrapping_sub(1 << 30);
        kernel.set_cell(request.cell, Offload { state: state::APPROVED, activated_at, ..cell });
    }
    Ok(())
}

fn is_tcp<A: Address>(flow: &Tuple<A>) -> bool {
    flow.without_device().is(protocol::TCP)
}

/// The tuple under which conntrack knows the flow with this key.
fn tracked<A: Address>(key: &Tuple<A>, kernel: &mut impl Kernel<A>) -> Tuple<A> {
    let alias = kernel.alias_on(key.device());
    let on_node = |address: A| {
        alias.and_then(|alias| A::from_ip(alias.on_node(address.ip()))).unwrap_or(address)
    };
    let (source, destination) = (on_node(key.source), on_node(key.destination));
    Tuple { source, destination, ..key.without_device() }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use wgnode_abi::offload::Control;
    use wgnode_abi::{SECOND, V4};

    use super::*;
    use crate::node::testing::{pool, tcp, udp};

    const PEER: &str = "10.8.0.2:4000";
    const SERVER: &str = "192.0.2.2:7";
    const DEVICE: u32 = 5;
    const NOW: u64 = 1000 * SECOND;

    #[derive(Default)]
    struct Fake {
        alias: Option<Alias>,
        /// The flows that may bypass conntrack.
        eligible: Vec<Tuple<V4>>,
        unreadable: Vec<Tuple<V4>>,
        /// Every entry has less than a second left.
        is_expiring: bool,
        queries: usize,
        refreshed: Vec<Tuple<V4>>,
        cells: HashMap<u32, Offload<V4>>,
        rounds: Option<Rounds<V4>>,
    }

    impl Kernel<V4> for Fake {
        fn alias_on(&mut self, device: u32) -> Option<Alias> {
            self.alias.filter(|_| device == DEVICE)
        }

        fn may_bypass(&mut self, flow: &Tuple<V4>, seconds: u32) -> io::Result<bool> {
            self.queries += 1;
            match self.unreadable.contains(flow) {
                true => Err(io::ErrorKind::PermissionDenied.into()),
                false => Ok(self.eligible.contains(flow) && !(self.is_expiring && seconds > 0)),
            }
        }

        fn refresh(&mut self, flow: &Tuple<V4>) {
            self.refreshed.push(*flow);
        }

        fn cell(&self, index: u32) -> Option<Offload<V4>> {
            self.cells.get(&index).copied()
        }

        fn set_cell(&mut self, index: u32, cell: Offload<V4>) {
            self.cells.insert(index, cell);
        }
    }

    impl Fake {
        /// Gives the flow a cell, as the programs do, and returns their request.
        fn count(&mut self, sent: Tuple<V4>) -> Event<V4> {
            let (key, cell) = (sent.in_tunnel(DEVICE), self.cells.len() as u32);
            let (state, activated_at) = (state::COUNTING, ticks(NOW));
            self.cells
                .insert(cell, Offload { key, seal: 7, state, activated_at, ..<_>::default() });
            Event { kind: event::REQUEST, cell, seal: 7, flow: key }
        }

        fn round(&mut self, events: &[Event<V4>], seconds: u64) -> io::Result<()> {
            let mut rounds = self.rounds.take().unwrap_or_default();
            let result = rounds.run(events, Timeouts::default(), NOW + seconds * SECOND, self);
            self.rounds = Some(rounds);
            result
        }

        fn is_approved(&self, request: &Event<V4>) -> bool {
            self.cells[&request.cell].state == state::APPROVED
        }
    }

    #[test]
    fn a_flow_is_approved_only_if_conntrack_allows_and_a_connection_is_relaxed_first() {
        let flows = [udp(PEER, SERVER), tcp(PEER, SERVER), tcp(PEER, "192.0.2.2:21")];
        let mut kernel = Fake { eligible: flows[..2].to_vec(), ..Fake::default() };
        let requests = flows.map(|flow| kernel.count(flow));
        kernel.round(&[requests, requests].concat(), 0).unwrap();
        assert_eq!(requests.map(|request| kernel.is_approved(&request)), [true, true, false]);
        assert_eq!((kernel.queries, &kernel.refreshed[..]), (3, &flows[1..2]));

        let control =
            Control { watched_until: u64::MAX, lifetime: ticks(30 * SECOND), ..Control::default() };
        assert!(!kernel.cells[&0].is_current(&control, NOW), "no packet has activated it");
    }

    #[test]
    fn a_connection_that_has_closed_or_reopened_since_its_request_is_not_approved() {
        let changes: [fn(&mut Offload<V4>); _] = [
            |cell| cell.state = state::FREE,
            |cell| cell.seal = 8,
            |cell| cell.key.source_port = 1,
        ];
        for change in changes {
            let mut kernel = Fake { eligible: vec![tcp(PEER, SERVER)], ..Fake::default() };
            let request = kernel.count(tcp(PEER, SERVER));
            kernel.cells.values_mut().for_each(change);
            kernel.round(&[request], 0).unwrap();
            assert!(!kernel.is_approved(&request));
        }
    }

    #[test]
    fn an_aliased_networks_flows_are_looked_up_under_the_alias() {
        let alias = Some(Alias { pool: pool("10.8.0.0/24"), range: pool("250.0.0.0/24") });
        let eligible = vec![udp("250.0.0.2:4000", SERVER), udp("250.0.0.2:4000", "250.0.0.3:7")];
        let mut kernel = Fake { alias, eligible, ..Fake::default() };
        let requests = [SERVER, "10.8.0.3:7"].map(|to| kernel.count(udp(PEER, to)));
        kernel.round(&requests, 0).unwrap();
        assert!(requests.iter().all(|request| kernel.is_approved(request)));
    }

    #[test]
    fn a_failed_query_approves_nothing_and_holds_up_no_other_flow() {
        let flows = [udp(PEER, SERVER), tcp(PEER, SERVER)];
        let mut kernel =
            Fake { eligible: flows.to_vec(), unreadable: vec![flows[0]], ..Fake::default() };
        let requests = flows.map(|flow| kernel.count(flow));
        assert!(kernel.round(&requests, 0).is_err());
        assert_eq!(requests.map(|request| kernel.is_approved(&request)), [false, true]);
    }

    #[test]
    fn an_activated_flow_is_refreshed_before_conntrack_forgets_it_unless_it_has_closed() {
        let flows = [tcp(PEER, SERVER), udp(PEER, SERVER), tcp(PEER, "192.0.2.2:8")];
        let mut kernel = Fake { eligible: flows[..2].to_vec(), ..Fake::default() };
        kernel.is_expiring = true;
        let request = kernel.count(flows[0]);
        kernel.round(&[request], 0).unwrap();
        assert!(!kernel.is_approved(&request), "an approval needs more time than a refresh");

        let events = flows.map(|flow| Event { kind: event::ACTIVATED, ..kernel.count(flow) });
        kernel.round(&[events, events].concat(), 0).unwrap();
        for (seconds, refreshed) in [(0, 1), (14, 1), (15, 2), (99, 2)] {
            kernel.round(&[], seconds).unwrap();
            assert_eq!(kernel.refreshed, flows[..refreshed], "after {seconds} s");
        }
        assert_eq!(kernel.rounds.unwrap().next_at(Timeouts::default()), None);
    }
}
