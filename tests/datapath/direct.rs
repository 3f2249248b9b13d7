//! The direct path must carry the traffic, and change nothing but its speed.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::Result;
use wgnode_abi::Counter;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, Probe, Transfer};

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
    // This sleep sets the flow's duration. It does not wait for a condition.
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
fn a_server_can_speak_first_after_a_direct_flow_has_been_idle() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    // Conntrack applies these timeouts to a connection whose last data it did not see acknowledged.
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
    // Stay idle for longer than the shortened conntrack timeouts.
    std::thread::sleep(Duration::from_secs(6));
    talk()
}
