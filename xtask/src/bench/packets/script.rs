//! Which packets short-lived flows send in each turn. Every gateway gets the same.

use std::net::SocketAddr;

use super::frames::{Content, ETHERNET_HEADER, LONGEST_OPENING};
use super::gateway::{address, destination};

/// TCP flows by length: how many in a million, and their mean number of packets in one direction.
/// From the histogram of Jurkiewicz, Rzym and Boryło, which docs/performance.md cites.
const LENGTHS: [(u32, u32); 11] = [
    (589_240, 2),
    (142_296, 6),
    (107_159, 12),
    (63_864, 23),
    (36_260, 45),
    (22_330, 90),
    (24_029, 250),
    (9299, 992),
    (3490, 3960),
    (1378, 16_215),
    (655, 94_915),
];
/// How many turns a connection lasts. With the openings in each, 11,700 are open at once.
pub const CONNECTION_TURNS: usize = 450;
const CONNECTIONS_IN_TURN: usize = 26;
/// That measurement's share of UDP flows, all taken to be DNS queries.
const QUERIES_IN_TURN: usize = 21;
/// A length counts the packets that open and close a connection: three a side on average.
const CONTROL_PACKETS: u32 = 3;
/// The payload that makes a segment's packet 64 bytes long.
const PAYLOAD: u32 = 12;
const REQUEST: Content = Content::Datagram(LONGEST_OPENING - ETHERNET_HEADER);
const REPLY: Content = Content::Datagram(64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub peer: SocketAddr,
    pub server: SocketAddr,
}

impl Flow {
    /// Flows with neighbouring numbers share neither a peer nor a destination.
    fn new(number: usize, peers: u32, port: u16) -> Self {
        let (number, pass) = (number as u32, number as u32 / peers);
        Self {
            peer: (address(number % peers, false), 33_000 + pass as u16).into(),
            server: (destination(7 * number + 13 * pass), port).into(),
        }
    }
}

/// The requests of one turn, and then its replies.
pub type Packets = [Vec<(Flow, Content)>; 2];

/// Each of `flows` new UDP flows sends one request and gets one reply.
pub fn new_flows(turn: usize, flows: usize, peers: u32, port: u16) -> Packets {
    let flows = (turn * flows..(turn + 1) * flows).map(|number| Flow::new(number, peers, port));
    [REQUEST, REPLY].map(|content| flows.clone().map(|flow| (flow, content)).collect())
}

/// DNS queries, and TCP connections that open, spread their data evenly over their turns, and close.
/// The mix is steady from [`CONNECTION_TURNS`] on, and repeats with that period.
pub fn mixed(turn: usize, peers: u32) -> Packets {
    let mut packets = new_flows(turn, QUERIES_IN_TURN, peers, 53);
    for age in 0..CONNECTION_TURNS.min(turn + 1) {
        for number in (turn - age) * CONNECTIONS_IN_TURN..(turn - age + 1) * CONNECTIONS_IN_TURN {
            let mut add =
                |way: usize, content| packets[way].push((Flow::new(number, peers, 443), content));
            connection(length_of(number).saturating_sub(CONTROL_PACKETS), age, &mut add);
        }
    }
    packets.iter_mut().for_each(interleave);
    packets
}

/// Spreads each flow's packets, which lie side by side, over the turn. They keep their order.
fn interleave(packets: &mut Vec<(Flow, Content)>) {
    let mut placed = Vec::new();
    for run in packets.chunk_by(|one, other| one.0 == other.0) {
        let offset = placed.len() * 617 % 1000;
        placed.extend(
            run.iter().enumerate().map(|(n, packet)| ((1000 * n + offset) / run.len(), *packet)),
        );
    }
    placed.sort_by_key(|(place, _)| *place);
    *packets = placed.into_iter().map(|(_, packet)| packet).collect();
}

/// The length of a connection. One period has every quantile once, in a scattered order.
fn length_of(number: usize) -> u32 {
    let period = CONNECTION_TURNS * CONNECTIONS_IN_TURN;
    let mut quantile = ((2 * (number * 7229 % period) + 1) * 500_000 / period) as u32;
    let mut holds = |share| quantile.checked_sub(share).map(|rest| quantile = rest).is_none();
    LENGTHS.into_iter().find(|(share, _)| holds(*share)).map_or(0, |(_, packets)| packets)
}

/// Adds what a connection with `segments` of data each way sends at this age.
fn connection(segments: u32, age: usize, add: &mut impl FnMut(usize, Content)) {
    let segment = |own: u32, other: u32, bytes, is_last| Content::Segment {
        sequence: 1 + own,
        acknowledged: 1 + other,
        bytes,
        is_last,
    };
    let (last, all) = (CONNECTION_TURNS - 1, segments * PAYLOAD);
    match age {
        0 => [false, true]
            .into_iter()
            .for_each(|is_answer| add(is_answer.into(), Content::Syn { is_answer })),
        1 => add(0, segment(0, 0, 0, false)),
        _ if age == last - 1 => {
            add(0, segment(all, all, 0, true));
            add(1, segment(all, all + 1, 0, true));
        }
        _ if age == last => add(0, segment(all + 1, all + 1, 0, false)),
        _ => {
            let [before, after] =
                [age - 2, age - 1].map(|turns| segments * turns as u32 / (last as u32 - 3));
            for sent in before..after {
                add(0, segment(sent * PAYLOAD, before * PAYLOAD, PAYLOAD, false));
                add(1, segment(sent * PAYLOAD, after * PAYLOAD, PAYLOAD, false));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_has_the_measured_mean_length_of_122_packets() {
        assert_eq!(LENGTHS.iter().map(|(share, _)| share).sum::<u32>(), 1_000_000);
        let period = CONNECTION_TURNS * CONNECTIONS_IN_TURN;
        let mean = (0..period).map(length_of).sum::<u32>() / period as u32;
        assert!((119..=125).contains(&mean), "{mean}");
    }

    #[test]
    fn a_connection_sends_all_its_data_in_order_between_its_opening_and_its_closing() {
        let mut sent = [Vec::new(), Vec::new()];
        for age in 0..CONNECTION_TURNS {
            connection(1000, age, &mut |way, content| sent[way].push(content));
        }
        assert_eq!(sent.each_ref().map(Vec::len), [1004, 1002]);
        for contents in sent {
            let mut next = 1;
            for content in &contents[1..] {
                let Content::Segment { sequence, bytes, is_last, .. } = *content else { panic!() };
                assert_eq!(sequence, next);
                next += bytes + u32::from(is_last);
            }
            assert_eq!(next, 2 + 1000 * PAYLOAD);
        }
    }
}
