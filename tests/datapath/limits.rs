//! The limits on speed, flows and packet size, which keep one peer from starving the others.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::Result;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::{self, Transfer, WHO, exchange, seen_over_udp, udp};
use wgnode_tests::until_direct;

use crate::eventually;

/// How many of 200 datagrams of 1,000 bytes arrive, and how many a limit of 80 kb/s allows in that time.
fn blast(from: &UdpSocket, to: &UdpSocket) -> Result<(u64, u64)> {
    let (started, mut arrived) = (Instant::now(), 0);
    to.set_read_timeout(Some(traffic::patience() / 400))?;
    for _ in 0..200 {
        from.send(&[0; 972])?;
        while to.recv(&mut [0; 8]).is_ok() {
            arrived += 1;
        }
    }
    to.set_read_timeout(Some(traffic::patience()))?;
    // The burst is 64 KiB, and the limiter admits one more packet on credit.
    Ok((arrived, 67 + started.elapsed().as_millis() as u64 / 100))
}

/// The benchmark measures how close TCP comes to the limit.
#[test]
fn speed_limits_hold_in_both_directions_and_on_both_paths() -> Result<()> {
    let limits = "uploadSpeed: {config: 80, unit: kbps}, downloadSpeed: {config: 80, unit: kbps}";
    let manifest =
        |direct, limits| site::network(&format!("directPath: {direct}")) + &peer("alice", limits);
    let site = Site::start(&manifest(true, limits))?;
    let alice = site.connect("alice")?;
    let server = site.server.enter(|| Ok(UdpSocket::bind((SERVER[0], 9))?))?;
    let client = udp(alice.host(), 4000, (SERVER[0], 9))?;
    client.send(b"x")?;
    server.set_read_timeout(Some(traffic::patience()))?;
    server.connect(server.recv_from(&mut [0])?.1)?;
    // Offload the flow with large packets both ways, so that packets of that size may go direct.
    site.wgnode.reload("vpn.yaml", &manifest(true, ""))?;
    let talk = || {
        [(&server, &client), (&client, &server)].iter().try_for_each(|(from, to)| {
            Ok(from.send(&[0; 972]).and_then(|_| to.recv(&mut [0])).map(drop)?)
        })
    };
    until_direct(&site, 4000, talk)?;

    for direct in [true, false] {
        site.wgnode.reload("vpn.yaml", &manifest(direct, limits))?;
        for (reason, from, to) in
            [("upload_limit", &client, &server), ("download_limit", &server, &client)]
        {
            let before = site.wgnode.drops("alice", reason)?;
            let (arrived, allowed) = blast(from, to)?;
            assert!(
                (1..=allowed).contains(&arrived),
                "{reason}, direct {direct}: {arrived} of {allowed}"
            );
            assert!(site.wgnode.drops("alice", reason)? > before);
        }
    }
    site.wgnode.reload("vpn.yaml", &manifest(false, ""))?;
    (0..200).try_for_each(|_| talk())
}

#[test]
fn a_peer_over_its_quota_and_a_full_table_lose_only_new_flows() -> Result<()> {
    let mut site = Site::new(&(site::network("") + &peer("alice", "") + &peer("bob", "")))?;
    site.wgnode.flags = "--max-flows 64 --flows-per-peer 40".to_owned();
    site.wgnode.start()?;
    let (alice, bob) = (site.connect("alice")?, site.connect("bob")?);

    let mut open = Vec::new();
    for (client, name, count, reason) in
        [(&alice, "alice", 40, "over_quota"), (&bob, "bob", 24, "table_full")]
    {
        for _ in 0..count {
            let socket = udp(client.host(), 0, (SERVER[0], WHO))?;
            open.push((seen_over_udp(&socket)?, socket));
        }
        let socket = udp(client.host(), 0, (SERVER[0], WHO))?;
        socket.set_read_timeout(Some(traffic::patience() / 8))?;
        assert!(exchange(&socket, b"x").is_err(), "{name} got a flow despite {reason}");
        eventually("the drop", || Ok(site.wgnode.drops(name, reason)? == 1))?;
    }
    for (seen, socket) in &open {
        assert_eq!(seen_over_udp(socket)?, *seen);
    }
    Ok(())
}

#[test]
fn a_narrow_path_that_sends_no_errors_does_not_hang_tcp() -> Result<()> {
    let site = Site::start(&(site::network("mtu: '1300'") + &peer("alice", "")))?;
    site.gateway.run("iptables -A OUTPUT -p icmp -j DROP")?;
    site.gateway.run("ip6tables -A OUTPUT -p icmpv6 --icmpv6-type packet-too-big -j DROP")?;
    // Without segmentation offload, each segment of the reply is a packet of its own.
    site.server.run("ethtool -K eth0 tso off gso off")?;
    let alice = site.connect("alice")?;
    // First the client's MTU is larger than the gateway's tunnel allows. Then the uplink is the
    // narrowest link.
    alice.host().run(&format!("ip link set {} mtu 1420", alice.device()))?;
    for uplink in [1500, 1280] {
        site.gateway.run(&format!("ip link set lan mtu {uplink}"))?;
        std::thread::sleep(wgnode_lab::wait::scaled(Duration::from_millis(300)));
        for server in SERVER {
            let transfer = Transfer::start(alice.host(), server)?;
            transfer.advance(100_000)?;
            transfer.finish()?;
        }
    }
    Ok(())
}

#[test]
fn a_busy_server_of_the_nodes_leaves_the_table_to_the_peers() -> Result<()> {
    let mut site = Site::new(&(site::network("") + &peer("alice", "")))?;
    site.wgnode.flags = "--max-flows 64".to_owned();
    site.wgnode.start()?;
    let own = site.gateway.enter(|| Ok(UdpSocket::bind(("0.0.0.0", 15_000))?))?;
    (1000..1100).try_for_each(|port| own.send_to(b"x", (SERVER[0], port)).map(drop))?;
    assert!(site.connect("alice")?.pings(SERVER[0]));
    Ok(())
}
