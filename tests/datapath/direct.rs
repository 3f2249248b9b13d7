//! The direct path must carry the traffic, and be invisible to everything but the clock.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::Result;
use wgnode_abi::Counter;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, Probe, Transfer, exchange, udp};

use crate::{eventually, maps, site_with_alice};

fn until_direct(site: &Site, mut keep_busy: impl FnMut() -> Result<()>) -> Result<()> {
    let before = maps::count(site, Counter::Direct)?;
    eventually("the flow to go direct", || {
        (0..10).try_for_each(|_| keep_busy())?;
        Ok(maps::count(site, Counter::Direct)? >= before + 20)
    })
}

#[test]
fn netfilter_sees_under_15_percent_of_a_ten_second_flow() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let probes = [Probe::start(alice.host(), SERVER[0])?, Probe::start(alice.host(), SERVER[1])?];
    // The flow's length is the point here, not a wait for something.
    std::thread::sleep(Duration::from_secs(10));
    let mut packets = 0;
    for probe in probes {
        let tally = probe.finish()?;
        assert_eq!(tally.lost, 0);
        packets += 2 * tally.answered;
    }
    let seen = site.seen_by_netfilter()?;
    println!("netfilter saw {seen} of {packets} packets");
    assert!(seen > 0 && seen * 100 < packets * 15, "netfilter saw {seen} of {packets} packets");
    Ok(())
}

#[test]
fn a_long_transfer_stays_intact_as_it_moves_between_the_paths() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let transfers =
        [Transfer::start(alice.host(), SERVER[0])?, Transfer::start(alice.host(), SERVER[1])?];
    let advance = || transfers.iter().try_for_each(|transfer| transfer.advance(1 << 20));
    until_direct(&site, || Ok(()))?;
    advance()?;

    // Conntrack has missed megabytes by now, and the firewall drops what it finds INVALID.
    site.wgnode.reload("vpn.yaml", &(site::network("directPath: false") + &peer("alice", "")))?;
    let direct = maps::count(&site, Counter::Direct)?;
    advance()?;
    assert_eq!(maps::count(&site, Counter::Direct)?, direct);

    site.wgnode.reload("vpn.yaml", &(site::network("") + &peer("alice", "")))?;
    until_direct(&site, || Ok(()))?;
    site.server.run("ip link set eth0 address 02:00:00:00:00:99")?;
    site.gateway.run("ip neigh flush dev lan")?;
    advance()?;
    for transfer in transfers {
        println!("{} bytes went there and back", transfer.finish()?);
    }
    Ok(())
}

#[test]
fn the_nodes_firewall_applies_to_direct_flows() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let socket = udp(alice.host(), 0, (SERVER[0], ECHO))?;
    let echo = || Ok(exchange(&socket, b"x").map(drop)?);
    for rule in ["-p udp --dport 7 -j DROP", "-p udp --sport 7 -j DROP"] {
        socket.set_read_timeout(Some(traffic::patience()))?;
        until_direct(&site, echo)?;
        site.firewall(&format!("-I FORWARD 2 {rule}"))?;
        socket.set_read_timeout(Some(traffic::patience() / 8))?;
        eventually("the rule to bite", || Ok((0..3).all(|_| echo().is_err())))?;
        site.firewall("-D FORWARD 2")?;
    }

    // A new connection is conntrack's to judge, even on the tuple of one that went direct.
    let connect = || wgnode_tests::tcp_from(alice.host(), 5000, (SERVER[0], ECHO).into());
    let stream = connect()?;
    until_direct(&site, || traffic::echo(&stream))?;
    site.firewall("-I FORWARD 2 -p tcp -m conntrack --ctstate NEW -j REJECT")?;
    traffic::echo(&stream)?;
    eventually("the leases to lapse", || Ok(!site.wgnode.goes_direct(5000)?))?;
    drop(stream);
    assert!(connect().is_err());
    Ok(())
}

#[test]
fn one_source_port_reaches_a_service_and_the_pod_behind_it() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let (service, pod) = (IpAddr::from([10, 31, 0, 7]), SERVER[0]);
    site.gateway.run(&format!(
        "iptables -t nat -A PREROUTING -d {service} -j DNAT --to-destination {pod}"
    ))?;
    for (port, order) in [(4000, [service, pod]), (4001, [pod, service])] {
        let socket = alice.host().enter(|| Ok(std::net::UdpSocket::bind(("0.0.0.0", port))?))?;
        socket.set_read_timeout(Some(traffic::patience()))?;
        // Long enough for each to be approved if it could be, and for leases to be renewed.
        let started = Instant::now();
        while started.elapsed() < Duration::from_millis(2500) {
            for to in order {
                socket.send_to(b"x", (to, ECHO))?;
                assert_eq!(socket.recv_from(&mut [0; 8])?.1, (to, ECHO).into(), "from port {port}");
            }
        }
    }
    assert!(
        maps::count(&site, Counter::Direct)? > 0,
        "the flow that is not translated goes direct"
    );
    Ok(())
}

#[test]
fn a_server_can_speak_first_after_a_direct_flow_has_been_idle() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    // Conntrack uses these for a connection whose last data it did not see acknowledged.
    site.gateway.sysctl("net.netfilter.nf_conntrack_tcp_timeout_unacknowledged", "3")?;
    site.gateway.sysctl("net.netfilter.nf_conntrack_tcp_timeout_max_retrans", "3")?;
    site.gateway.sysctl("net.netfilter.nf_conntrack_tcp_loose", "0")?;
    let listener = site.server.enter(|| Ok(TcpListener::bind((SERVER[0], 9))?))?;
    let mut client = traffic::tcp(alice.host(), (SERVER[0], 9))?;
    let (mut server, _) = listener.accept()?;
    server.set_read_timeout(Some(traffic::patience()))?;
    let mut talk = || {
        server.write_all(b"?")?;
        client.read_exact(&mut [0])?;
        client.write_all(b"!")?;
        Ok(server.read_exact(&mut [0])?)
    };
    let started = Instant::now();
    while started.elapsed() < Duration::from_millis(2500) {
        until_direct(&site, &mut talk)?;
    }
    // The idleness is the point here.
    std::thread::sleep(Duration::from_secs(6));
    talk()
}
