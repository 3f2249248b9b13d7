//! Decides which peers to wake, and where. It does no I/O.
//!
//! A client of a floating address is woken at its last endpoint. Behind a Service that endpoint is the
//! load balancer's, and dead. So such a client is woken at the source of its next packet, whose index
//! names the peer. Anyone can forge such a packet, so it gets few tries, and those soon end.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::time::Instant;
use wgnode_core::keys::PublicKey;

use crate::failover::wire::PeerSession;

/// With 512 handshake messages queued, the kernel's WireGuard answers with cookies, which costs 5 s.
const MOST_OPEN: usize = 250;
/// How long an unanswered handshake counts as open, and keeps another source waiting.
const OPEN_FOR: Duration = Duration::from_millis(300);
/// How long it keeps the same source waiting, whose response may be on a slow way.
const REPEAT_AFTER: Duration = Duration::from_secs(1);
/// WireGuard would go on sending initiations to a forged source for 90 s.
const GIVE_UP_AFTER: Duration = Duration::from_secs(2);
const TRIES_BY_INDEX: u8 = 3;
/// The embedded device answers with cookies after 100 messages from one address in 1 to 1.25 s.
const EMBEDDED_LIMIT: (usize, Duration) = (90, Duration::from_millis(1300));

/// One attempt to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub peer: PublicKey,
    pub client: SocketAddr,
    /// The address at which the client has reached a gateway.
    pub gateway: IpAddr,
    pub kind: CallKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallKind {
    ByEndpoint,
    ByIndex,
    /// The session had expired, so the peer only gets its endpoint.
    EndpointOnly,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Round {
    /// To do before `calls`.
    pub resets: Vec<PublicKey>,
    pub calls: Vec<Call>,
    /// The indices that can wake nobody any more.
    pub spent_indices: Vec<u32>,
    /// Earlier calls that have been answered, replaced or given up.
    pub ended_calls: Vec<Call>,
}

#[derive(Default)]
struct Sleeper {
    indices: [Option<u32>; 3],
    last_call: Option<(Call, Instant)>,
    tries_by_index: u8,
}

pub struct Schedule {
    sleepers: HashMap<PublicKey, Sleeper>,
    by_index: HashMap<u32, PublicKey>,
    /// Busiest first.
    queue: VecDeque<Call>,
    /// The peers whose clients are sending now. They go before the queue.
    requested: HashMap<PublicKey, Call>,
    /// For the embedded device, when each address was called lately.
    called: Option<HashMap<IpAddr, Vec<Instant>>>,
    has_begun: bool,
}

impl Schedule {
    pub fn new(mut sessions: Vec<PeerSession>, floating: &[IpAddr], is_embedded: bool) -> Self {
        sessions.sort_by_key(|session| Reverse(session.activity));
        let (mut sleepers, mut by_index, mut queue) =
            (HashMap::new(), HashMap::new(), VecDeque::new());
        for PeerSession { public_key, endpoint, gateway, indices, activity } in sessions {
            let peer = PublicKey(public_key);
            let indices = if activity > 0 { indices } else { [None; 3] };
            sleepers.insert(peer, Sleeper { indices, ..Sleeper::default() });
            by_index.extend(indices.into_iter().flatten().map(|index| (index, peer)));
            let was_used = |own: &&IpAddr| {
                gateway.map_or(own.is_ipv4() == endpoint.is_ipv4(), |used| used == **own)
            };
            let kind = if activity > 0 { CallKind::ByEndpoint } else { CallKind::EndpointOnly };
            queue.extend(floating.iter().find(was_used).map(|own| Call {
                peer,
                client: endpoint,
                gateway: *own,
                kind,
            }));
        }
        let called = is_embedded.then(HashMap::new);
        Self { sleepers, by_index, queue, requested: HashMap::new(), called, has_begun: false }
    }

    pub fn dead_indices(&self) -> impl Iterator<Item = u32> {
        self.by_index.keys().copied()
    }

    /// A source that has not been called yet wins over one that has.
    pub fn note_data(&mut self, index: u32, client: SocketAddr, gateway: IpAddr, now: Instant) {
        let Some((peer, sleeper)) =
            self.by_index.get(&index).and_then(|peer| self.sleepers.get_key_value(peer))
        else {
            return;
        };
        let call = Call { peer: *peer, client, gateway, kind: CallKind::ByIndex };
        match sleeper.last_call {
            Some((last, at)) if last.client == client && now < at + REPEAT_AFTER => {}
            Some((last, _)) if last.client == client => {
                _ = self.requested.entry(*peer).or_insert(call)
            }
            _ => _ = self.requested.insert(*peer, call),
        }
    }

    /// When the next round has something to do without a further packet.
    pub fn next_round(&self, now: Instant) -> Option<Instant> {
        let calls = self.sleepers.values().filter_map(|sleeper| sleeper.last_call);
        let ends = calls
            .filter(|(call, _)| call.kind == CallKind::ByIndex)
            .map(|(_, at)| at + GIVE_UP_AFTER);
        if self.has_begun && self.queue.is_empty() && self.requested.is_empty() {
            ends.min()
        } else {
            Some(now)
        }
    }

    pub fn round(&mut self, has_session: impl Fn(&PublicKey) -> bool, now: Instant) -> Round {
        let mut round = Round::default();
        // A session from before the takeover is one that the client has left.
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        round.resets.extend(self.sleepers.keys().filter(|peer| is_first && has_session(peer)));
        for (_, sleeper) in self.sleepers.extract_if(|peer, _| !is_first && has_session(peer)) {
            round.spent_indices.extend(sleeper.indices.into_iter().flatten());
            round.ended_calls.extend(sleeper.last_call.map(|(call, _)| call));
        }
        let mut open = 0;
        for (peer, Sleeper { last_call, .. }) in &mut self.sleepers {
            let given_up = last_call
                .take_if(|(call, at)| call.kind == CallKind::ByIndex && now >= *at + GIVE_UP_AFTER);
            round.resets.extend(given_up.map(|_| *peer));
            round.ended_calls.extend(given_up.map(|(call, _)| call));
            open += usize::from(last_call.is_some_and(|(call, at)| {
                call.kind != CallKind::EndpointOnly && now < at + OPEN_FOR
            }));
        }
        let mut requested = std::mem::take(&mut self.requested);
        requested.retain(|_, call| !self.try_call(*call, &mut open, &mut round, now));
        let mut queue = std::mem::take(&mut self.queue);
        queue.retain(|call| !self.try_call(*call, &mut open, &mut round, now));
        (self.requested, self.queue) = (requested, queue);
        round.spent_indices.iter().for_each(|index| _ = self.by_index.remove(index));
        round
    }

    /// Returns false if the call must wait.
    fn try_call(&mut self, call: Call, open: &mut usize, round: &mut Round, now: Instant) -> bool {
        let Some(sleeper) = self.sleepers.get_mut(&call.peer) else { return true };
        let is_by_index = call.kind == CallKind::ByIndex;
        if sleeper.tries_by_index >= if is_by_index { TRIES_BY_INDEX } else { 1 } {
            return true;
        }
        if *open >= MOST_OPEN || sleeper.last_call.is_some_and(|(_, at)| now < at + OPEN_FOR) {
            return false;
        }
        if let Some(called) = self.called.as_mut().filter(|_| call.kind != CallKind::EndpointOnly) {
            let times = called.entry(call.client.ip()).or_default();
            times.retain(|at| now < *at + EMBEDDED_LIMIT.1);
            if times.len() >= EMBEDDED_LIMIT.0 {
                return false;
            }
            times.push(now);
        }
        // WireGuard sends one initiation for a peer in 5 s, unless the peer is added anew.
        if let Some((last, _)) = sleeper.last_call.replace((call, now)) {
            round.resets.push(call.peer);
            round.ended_calls.push(last);
        }
        sleeper.tries_by_index += u8::from(is_by_index);
        if sleeper.tries_by_index == TRIES_BY_INDEX {
            round.spent_indices.extend(sleeper.indices.into_iter().flatten());
        }
        *open += 1;
        round.calls.push(call);
        true
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const FLOATING: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 7));
    const NODE: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

    fn source(port: u16) -> SocketAddr {
        ([198, 51, 100, 2], port).into()
    }

    /// The peer's number is also its port and its index.
    fn session(number: u16, gateway: IpAddr, activity: u8) -> PeerSession {
        let mut public_key = [0; 32];
        public_key[..2].copy_from_slice(&number.to_be_bytes());
        let indices = [Some(number.into()), None, None];
        PeerSession {
            public_key,
            endpoint: source(number),
            gateway: Some(gateway),
            indices,
            activity,
        }
    }

    fn ports(round: &Round) -> Vec<u16> {
        round.calls.iter().map(|call| call.client.port()).collect()
    }

    #[test]
    fn clients_of_the_floating_address_are_called_busiest_first_and_others_not_at_all() {
        let sessions = [(1, FLOATING, 1), (2, NODE, 9), (3, FLOATING, 0), (4, FLOATING, 5)];
        let sessions =
            sessions.map(|(number, gateway, activity)| session(number, gateway, activity));
        let (mut schedule, now) =
            (Schedule::new(sessions.into(), &[FLOATING], false), Instant::now());
        let round = schedule.round(|peer| peer.0[1] == 1, now);
        assert_eq!((ports(&round), round.calls[2].kind), (vec![4, 1, 3], CallKind::EndpointOnly));
        assert_eq!(round.resets, [PublicKey(sessions[0].public_key)], "an old session");
        assert_eq!(schedule.next_round(now), None);
    }

    #[test]
    fn only_so_many_handshakes_are_open_and_the_embedded_device_gets_few_from_one_address() {
        let (all, now) =
            (|| (1..=600).map(|number| session(number, FLOATING, 1)).collect(), Instant::now());
        let mut schedule = Schedule::new(all(), &[FLOATING], false);
        assert_eq!(schedule.round(|_| false, now).calls.len(), MOST_OPEN);
        assert_eq!(schedule.round(|peer| peer.0[..2] <= [0, 10][..], now).calls.len(), 10);
        assert_eq!(schedule.round(|_| false, now + OPEN_FOR).calls.len(), MOST_OPEN);

        let mut schedule = Schedule::new(all(), &[FLOATING], true);
        let calls = [0, 1000, 1300]
            .map(|time| schedule.round(|_| false, now + Duration::from_millis(time)).calls.len());
        assert_eq!(calls, [90, 0, 90]);
    }

    #[test]
    fn a_forged_packet_delays_the_client_briefly_and_a_flood_draws_three_initiations() {
        for (client_sends, expected) in [(true, vec![1000, 7]), (false, vec![1000, 1030, 1060])] {
            let (mut schedule, start) =
                (Schedule::new(vec![session(1, NODE, 1)], &[], false), Instant::now());
            let (mut called, mut resets) = (Vec::new(), 0);
            for step in 0..500 {
                let now = start + Duration::from_millis(10) * u32::from(step);
                schedule.note_data(2, source(9), NODE, now);
                schedule.note_data(
                    1,
                    source(if client_sends && step > 0 { 7 } else { 1000 + step }),
                    NODE,
                    now,
                );
                let round = schedule.round(|_| called.contains(&7), now);
                called.extend(ports(&round));
                resets += round.resets.len();
            }
            assert_eq!((called, resets), (expected, if client_sends { 1 } else { 3 }));
            assert_eq!(schedule.dead_indices().count(), 0);
        }
    }
}
