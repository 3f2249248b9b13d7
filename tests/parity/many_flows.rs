//! The NAT with more flows than one destination has ports for.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic;
use wgnode_tests::programs::*;

const FLOWS: u32 = 100_000;

/// Both CPUs open the same flows in the same order, so many are opened twice at once.
#[test]
fn of_100000_flows_that_two_cpus_open_at_once_none_is_crossed_or_lost() -> Result<()> {
    let programs = Programs::load(&["wgn_to_ether", "wgn_from_ether"])?;
    let ends = |flow: u32| {
        let server = SocketAddr::from(([203, 0, 113, (flow % 25) as u8], 443));
        (SocketAddr::new(ip(PEER[0]), 1 + (flow / 25) as u16), server)
    };
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let cpus: Vec<usize> =
        (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).take(2).collect();
    let open_all = |cpu: usize| {
        let mut one = CpuSet::new();
        one.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &one)).unwrap();
        let open = |flow| {
            let (peer, server) = ends(flow);
            let (verdict, sent) =
                programs.run("wgn_to_ether", &frame(Protocol::Udp, peer, server, &[])).unwrap();
            assert_eq!(verdict, PASS, "flow {flow}");
            source(&sent).unwrap()
        };
        (0..FLOWS).map(open).collect::<Vec<_>>()
    };
    let [first, second] = std::thread::scope(|scope| {
        [cpus[0], cpus[1]]
            .map(|cpu| scope.spawn(move || open_all(cpu)))
            .map(|thread| thread.join().unwrap())
    });
    assert!(first == second, "the two CPUs gave one flow different ports");

    let mut taken = HashSet::new();
    for (flow, node) in (0..FLOWS).zip(first) {
        let (peer, server) = ends(flow);
        assert!(taken.insert((node, server)), "flow {flow} has another's port");
        let answer = programs.run("wgn_from_ether", &frame(Protocol::Udp, server, node, &[]))?;
        assert_eq!(answer, (PASS, frame(Protocol::Udp, server, peer, &[])), "flow {flow}");
    }
    Ok(())
}

#[test]
fn answered_dns_queries_give_their_ports_to_new_ones() -> Result<()> {
    let site = Site::start(&(site::network("") + &peer("alice", "")))?;
    site.server
        .run(&format!("iptables -t nat -A PREROUTING -p udp -j DNAT --to {}:7", SERVER[0]))?;
    let alice = site.connect("alice")?;
    // The two ranges together need more ports than the NAT has towards one server. They lie below the
    // ephemeral range, in which the client's WireGuard has its own port.
    for ports in [20_000..24_500, 25_000..29_500] {
        for port in ports {
            traffic::exchange(&traffic::udp(alice.host(), port, (SERVER[0], 53))?, b"?")?;
        }
        std::thread::sleep(Duration::from_nanos(wgnode_abi::flow::LINGER));
    }
    Ok(())
}
