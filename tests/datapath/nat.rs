//! The NAT, with real sockets on both sides.

use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};

use anyhow::Result;
use wgnode_abi::Counter;
use wgnode_abi::flow::PORTS;
use wgnode_lab::manifest::peer;
use wgnode_lab::netns::{self, Netns};
use wgnode_lab::site::{self, GATEWAY, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, Servers, WHO, exchange, seen_over_udp, udp};

use crate::{eventually, maps, site_with_alice};

#[test]
fn tcp_udp_and_ping_reach_a_server_with_no_route_to_the_pool() -> Result<()> {
    let site = Site::start(&(site::network("") + &peer("alice", "") + &peer("bob", "")))?;
    let (alice, bob) = (site.connect("alice")?, site.connect("bob")?);
    for (server, gateway) in SERVER.into_iter().zip(GATEWAY) {
        assert!(alice.pings(server));
        // Both use the same port, and each must get its own answers.
        let sockets =
            [udp(alice.host(), 4000, (server, WHO))?, udp(bob.host(), 4000, (server, WHO))?];
        let seen = [
            seen_over_udp(&sockets[0])?,
            seen_over_udp(&sockets[1])?,
            traffic::seen_over_tcp(alice.host(), server)?,
        ];
        assert!(
            seen.iter().all(|seen| seen.ip() == gateway && PORTS.contains(&seen.port())),
            "{seen:?}"
        );
        assert_ne!(seen[0], seen[1]);
        assert_eq!(seen_over_udp(&sockets[0])?, seen[0], "a flow keeps its port");
    }
    assert_eq!(site.gateway.run("nft list ruleset")?, "", "netfilter has no part in it");

    // Between peers nothing is translated.
    let _servers = Servers::start(bob.host())?;
    assert_eq!(
        traffic::seen_over_tcp(alice.host(), bob.addresses()[0])?.ip(),
        alice.addresses()[0]
    );
    Ok(())
}

#[test]
fn the_node_and_a_peer_never_get_each_others_replies() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let server = (SERVER[0], WHO);
    let peers = udp(alice.host(), 4000, server)?;
    let port = seen_over_udp(&peers)?.port();

    // The node picks a port that the peer already has, as kube-proxy's masquerade may, and is moved
    // to another.
    let nodes = udp(&site.gateway, port, server)?;
    assert_ne!(seen_over_udp(&nodes)?.port(), port);
    assert_eq!(seen_over_udp(&peers)?.port(), port);

    // Towards another destination the node comes first, and keeps the port that the peer prefers.
    let other = (SERVER[0], ECHO);
    nodes.connect(other)?;
    peers.connect(other)?;
    for round in 0..3 {
        assert_eq!(exchange(&nodes, b"node")?, b"node", "round {round}");
        assert_eq!(exchange(&peers, b"peer")?, b"peer", "round {round}");
    }
    Ok(())
}

#[test]
fn a_removed_peers_flows_end_and_their_ports_and_quota_are_freed() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let listener = site.server.enter(|| Ok(UdpSocket::bind((SERVER[0], 9))?))?;
    listener.set_read_timeout(Some(traffic::patience()))?;
    udp(alice.host(), 4000, (SERVER[0], 9))?.send(b"x")?;
    let seen = listener.recv_from(&mut [0; 8])?.1;
    let (flows, ports) = (maps::flows(&site)?, maps::ports(&site)?);
    let (key, flow) = flows.iter().next().unwrap()?;
    let reply = key.reply_to(flow.address, flow.port);
    assert!(ports.get(&reply, 0).is_ok());

    // Bob takes over the address, and a reply to Alice must not reach him.
    site.wgnode.reload("vpn.yaml", &(site::network("") + &peer("bob", "")))?;
    let bob = site.connect("bob")?;
    assert_eq!(bob.addresses(), alice.addresses());
    let bobs = udp(bob.host(), 4000, (SERVER[0], 9))?;
    assert!(bob.pings(SERVER[0]));
    listener.send_to(b"for alice", seen)?;
    assert_eq!(bobs.recv(&mut [0; 16]).unwrap_err().kind(), ErrorKind::WouldBlock);

    eventually("the sweep", || Ok(maps::ended(&site, flow.slot)? == 1))?;
    assert!(flows.get(&key, 0).is_err() && ports.get(&reply, 0).is_err());
    assert!(flows.keys().next().is_some(), "the flow of Bob's ping stays");
    Ok(())
}

#[test]
fn fragments_and_icmp_errors_are_translated_both_ways() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let large: Vec<u8> = (0..5000u32).map(|number| (number % 251) as u8).collect();
    for server in SERVER {
        // An IPv6 server first has to learn from the gateway's error that the tunnel is narrower.
        let socket = udp(alice.host(), 0, (server, ECHO))?;
        socket.set_read_timeout(Some(traffic::patience() / 4))?;
        eventually("a fragmented echo", || Ok(exchange(&socket, &large)? == large))?;

        let closed = udp(alice.host(), 0, (server, 9))?;
        assert_eq!(
            exchange(&closed, b"x").unwrap_err().kind(),
            ErrorKind::ConnectionRefused,
            "{server}"
        );

        // The peer's own "port unreachable" reaches the server's socket.
        let listener = site.server.enter(|| Ok(UdpSocket::bind((server, 10))?))?;
        listener.set_read_timeout(Some(traffic::patience()))?;
        udp(alice.host(), 0, (server, 10))?.send(b"x")?;
        listener.connect(listener.recv_from(&mut [0; 8])?.1)?;
        // A child that another test has just forked holds the peer's socket open until it execs.
        eventually(&format!("the peer's port unreachable at {server}"), || {
            Ok(exchange(&listener, b"x").unwrap_err().kind() == ErrorKind::ConnectionRefused)
        })?;
    }
    let learned = site.server.run(&format!("ip -6 route get {}", GATEWAY[1]))?;
    assert!(learned.contains("mtu 1420"), "{learned}");

    // A narrow link beyond the server, which only path MTU discovery can find.
    let far = Netns::new("far")?;
    netns::link((&site.server, "narrow", "203.0.113.1/24"), (&far, "eth0", "203.0.113.2/24"))?;
    site.server.run("ip route replace 203.0.113.0/24 dev narrow mtu 1000")?;
    site.server.sysctl("net.ipv4.ip_forward", "1")?;
    far.run("ip route add 192.0.2.0/24 via 203.0.113.1")?;
    site.gateway.run(&format!("ip route add 203.0.113.0/24 via {}", SERVER[0]))?;
    let _servers = Servers::start(&far)?;
    let transfer = traffic::Transfer::start(alice.host(), IpAddr::from([203, 0, 113, 2]))?;
    transfer.advance(200_000)?;
    transfer.finish()?;
    assert!(alice.host().run("ip route get 203.0.113.2")?.contains("mtu 1000"));
    assert_eq!(maps::count(&site, Counter::RewriteFailed)?, 0);
    Ok(())
}

#[test]
fn the_next_holder_of_an_address_gets_no_reply_through_a_service() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    wgnode_tests::add_service(&site, "10.31.0.7")?;
    let (service, server) =
        (([10, 31, 0, 7], 9), site.server.enter(|| Ok(UdpSocket::bind((SERVER[0], 9))?))?);
    server.set_read_timeout(Some(traffic::patience()))?;
    let socket = udp(alice.host(), 4000, service)?;
    wgnode_tests::until_direct(&site, 4000, || {
        socket.send(b"x")?;
        server.connect(server.recv_from(&mut [0])?.1)?;
        Ok(server.send(b"y").and_then(|_| socket.recv(&mut [0])).map(drop)?)
    })?;

    site.wgnode.reload("vpn.yaml", &(site::network("") + &peer("bob", "")))?;
    let bob = site.connect("bob")?;
    let bobs = udp(bob.host(), 4000, service)?;
    assert!(bob.addresses() == alice.addresses() && bob.pings(SERVER[0]));
    server.send(b"for alice")?;
    assert_eq!(bobs.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    Ok(())
}
