//! The direct path must carry the traffic, and change nothing but its speed.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::Result;
use wgnode_abi::Counter;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, Probe, Servers, Transfer};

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

#[test]
fn flows_between_peers_go_direct_until_the_peers_are_isolated() -> Result<()> {
    let manifest = |fields| site::network(fields) + &peer("alice", "") + &peer("bob", "");
    let site = Site::start(&manifest(""))?;
    site.watch_forwarding()?;
    let (alice, bob) = (site.connect("alice")?, site.connect("bob")?);
    let _servers = Servers::start(bob.host())?;
    // The gateway learns a peer's endpoint from its first packet.
    traffic::seen_over_tcp(bob.host(), SERVER[0])?;
    let mut sockets = Vec::new();
    for address in ["10.8.0.3", "fd00:8::3"] {
        let socket = traffic::udp(alice.host(), 0, (address.parse::<IpAddr>()?, traffic::ECHO))?;
        until_direct(&site, || Ok(traffic::exchange(&socket, b"x").map(drop)?))?;
        let transfer = Transfer::start(alice.host(), address.parse()?)?;
        until_direct(&site, || Ok(()))?;
        transfer.advance(200_000)?;
        transfer.finish()?;
        sockets.push(socket);
    }
    site.wgnode.reload("vpn.yaml", &manifest("peerIsolation: true"))?;
    let direct = maps::count(&site, Counter::Direct)?;
    sockets.iter().try_for_each(|socket| socket.send(b"x").map(drop))?;
    eventually("both packets to be dropped", || Ok(maps::count(&site, Counter::Isolated)? >= 2))?;
    assert_eq!(maps::count(&site, Counter::Direct)?, direct);
    Ok(())
}

#[test]
fn a_download_stays_in_large_segments_on_the_direct_path() -> Result<()> {
    const BYTES: usize = 2 << 20;
    let (site, alice) = site_with_alice()?;
    let listener = site.server.enter(|| Ok(TcpListener::bind((SERVER[0], 9))?))?;
    let mut client = traffic::tcp(alice.host(), (SERVER[0], 9))?;
    let (mut server, _) = listener.accept()?;
    let data: Vec<u8> = (0..BYTES).map(|place| (place % 251) as u8).collect();
    let mut download = || {
        let mut received = vec![0; BYTES];
        std::thread::scope(|scope| {
            scope.spawn(|| server.write_all(&data));
            client.read_exact(&mut received)
        })?;
        assert!(received == data, "the download is damaged");
        anyhow::Ok(())
    };
    // The first download opens the congestion window, and gets the connection approved.
    download()?;
    let counts = || {
        let link = site.gateway.run("ip -json -statistics link show lan")?;
        let link: serde_json::Value = serde_json::from_str(&link)?;
        let arrived = link[0]["stats64"]["rx"]["packets"].as_u64().unwrap();
        anyhow::Ok([arrived, site.seen_by_netfilter()?])
    };
    eventually("a download in large packets that netfilter does not see", || {
        let (before, (), after) = (counts()?, download()?, counts()?);
        let [arrived, seen] = [0, 1].map(|count| (after[count] - before[count]) as usize);
        Ok(arrived < BYTES / 2000 && seen < arrived / 4)
    })
}
