//! Who gets which of the NAT's ports towards one server, and when a port is given again.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use wgnode_abi::flow::{LINGER, PORTS, WINDOW};
use wgnode_tests::programs::*;

const SERVER: &str = "203.0.113.5";
const FIN: u8 = 1;
const RST: u8 = 4;

struct Nat(Programs);

impl Nat {
    fn load() -> Result<Self> {
        Programs::load(&["wgn_to_ether", "wgn_from_ether"]).map(Self)
    }

    /// The port that the server sees, or `None` if the segment is dropped.
    fn send(&self, from: &str, port: u16, flags: u8) -> Option<u16> {
        let sent = segment((from, port), (SERVER, 443), flags);
        let (verdict, sent) = self.0.run("wgn_to_ether", &sent).unwrap();
        source(&sent).filter(|_| verdict == PASS).map(|source| source.port())
    }

    fn answer(&self, port: u16, flags: u8) -> Vec<u8> {
        self.0.run("wgn_from_ether", &segment((SERVER, 443), (NODE[0], port), flags)).unwrap().1
    }

    /// Opens a connection from each port, and returns the ports that the server sees.
    fn open(&self, from: &str, ports: Range<u16>) -> Vec<u16> {
        let given = ports.filter_map(|port| self.send(from, port, 0));
        given.inspect(|port| drop(self.answer(*port, 0))).collect()
    }
}

fn segment(from: (&str, u16), to: (&str, u16), flags: u8) -> Vec<u8> {
    const FLAGS: usize = 14 + 20 + 13;
    let [from, to] = [from, to].map(|(address, port)| SocketAddr::new(ip(address), port));
    let mut packet = frame(Protocol::Tcp, from, to, &[]);
    packet[FLAGS] |= flags;
    packet
}

#[test]
fn a_peer_that_runs_out_of_ports_starves_no_other_and_gets_those_of_closed_connections()
-> Result<()> {
    let nat = Nat::load()?;
    let given = nat.open(PEER[0], 1..6500);
    let ports = BTreeSet::from_iter(&given);
    assert_eq!(ports.len(), given.len(), "no port is given twice");
    assert!(ports.len().abs_diff(WINDOW as usize) < 200, "{} ports", ports.len());
    assert!(given.iter().all(|port| PORTS.contains(port)));
    assert_eq!(nat.open(OTHER_PEER[0], 1..201).len(), 200);

    let first_given = |port: u16| Some(given[usize::from(port) - 1]);
    assert!((1..2500).all(|port| nat.send(PEER[0], port, RST) == first_given(port)));
    // These flows outnumber the free ports, so they must get those of the closed connections.
    crate::eventually("ports to be reclaimed", || Ok(nat.open(PEER[0], 9000..9400).len() == 400))?;
    assert!((2500..3000).all(|port| nat.send(PEER[0], port, 0) == first_given(port)));
    Ok(())
}

#[test]
fn a_port_is_not_given_again_while_the_server_may_have_it_in_time_wait() -> Result<()> {
    let nat = Nat::load()?;
    let given = nat.open(PEER[0], 1..1001);
    let (closed_by_server, closed_by_peer) = given.split_at(500);
    for (port, seen) in (1..).zip(&given) {
        if closed_by_peer.contains(seen) {
            nat.send(PEER[0], port, FIN);
        }
        nat.answer(*seen, FIN);
        nat.send(PEER[0], port, FIN);
    }
    std::thread::sleep(Duration::from_nanos(LINGER * 11 / 10));
    let next = nat.open(PEER[0], 2001..3001);
    assert_eq!(next.len(), 1000);
    assert!(!closed_by_server.iter().any(|port| next.contains(port)));
    assert!(closed_by_peer.iter().any(|port| next.contains(port)));
    Ok(())
}

/// These maps give the node a quota of no flows, as when its pods have used it up.
#[test]
fn a_reply_to_the_node_never_goes_to_the_peer_that_has_the_same_port() -> Result<()> {
    let nat = Nat::load()?;
    for port in nat.open(PEER[0], 1..50) {
        // Without room to record the node's flow, its packet is dropped.
        if let Some(moved) = nat.send(NODE[0], port, 0) {
            assert_ne!(moved, port);
            assert_eq!(nat.answer(moved, 0), segment((SERVER, 443), (NODE[0], port), 0));
        }
    }
    Ok(())
}
