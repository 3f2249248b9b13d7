//! Several networks on a node, and sites behind a peer.

use std::io::ErrorKind;
use std::net::IpAddr;

use anyhow::Result;
use wgnode_abi::Counter;
use wgnode_lab::manifest::{network, peer, peer_of};
use wgnode_lab::netns::{self, Netns};
use wgnode_lab::site::{self, ENDPOINT, GATEWAY, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, Probe, Servers, WHO, exchange, udp};

use crate::{eventually, maps};

#[test]
fn two_networks_with_the_same_pool_share_a_node() -> Result<()> {
    let with_default_pool = |name| network(name, &format!("externalAddress: {ENDPOINT}"));
    let first = with_default_pool("vpn") + &peer("alice", "") + &peer("anna", "");
    let rules =
        "egressNetworkPolicies: [{action: Reject, to: {ip: 10.8.0.2, port: 80}}, {action: Accept}]";
    let second = with_default_pool("other")
        + &peer_of("other", "bob", "")
        + &peer_of("other", "bert", rules);
    let mut site = Site::start(&(first + &second))?;
    site.watch_forwarding()?;
    let (alice, bob, bert) = (site.connect("alice")?, site.connect("bob")?, site.connect("bert")?);
    assert_eq!(alice.addresses(), bob.addresses());

    // The same address and port in both networks, on both paths.
    let sockets =
        [udp(alice.host(), 4000, (SERVER[0], ECHO))?, udp(bob.host(), 4000, (SERVER[0], ECHO))?];
    for socket in &sockets {
        let before = maps::count(&site, Counter::Direct)?;
        eventually("the flow to go direct", || {
            assert_eq!(
                (exchange(&sockets[0], b"alice")?, exchange(&sockets[1], b"bob")?),
                (b"alice".into(), b"bob".into())
            );
            (0..10).try_for_each(|_| exchange(socket, b"x").map(drop))?;
            Ok(maps::count(&site, Counter::Direct)? > before + 40)
        })?;
    }

    // Peers see only the pool: in each other's packets, in the gateway's, and in ICMP errors.
    let (_servers, bobs_address) = (Servers::start(bob.host())?, bob.addresses()[0]);
    let listener = bob.host().enter(|| Ok(std::net::TcpListener::bind("0.0.0.0:9")?))?;
    let _stream = traffic::tcp(bert.host(), (bobs_address, 9))?;
    assert_eq!(listener.accept()?.1.ip(), bert.addresses()[0]);
    assert!(bob.pings("10.8.0.1") && bob.pings(SERVER[0]));
    for to in [SERVER[0], bert.addresses()[0]] {
        assert_eq!(
            exchange(&udp(bob.host(), 0, (to, 10))?, b"x").unwrap_err().kind(),
            ErrorKind::ConnectionRefused,
            "{to}"
        );
    }
    let large = vec![7; 3000];
    assert_eq!(exchange(&udp(bert.host(), 0, (bobs_address, ECHO))?, &large)?, large);
    assert!(traffic::seen_over_tcp(bert.host(), bobs_address).is_err(), "rules see the pool");
    let closed = maps::count(&site, Counter::ClosedAddress)?;
    assert!(!bert.pings("250.0.0.2") && maps::count(&site, Counter::ClosedAddress)? > closed);
    assert!(!alice.pings("250.0.0.2") && maps::count(&site, Counter::OtherNetwork)? > 0);

    // The alias outlasts the network that had the pool first.
    let probe = Probe::start(bob.host(), SERVER[0])?;
    site.wgnode.reload("vpn.yaml", &second)?;
    if site.wgnode.daemon()?.output().contains("(kernel WireGuard)") {
        site.wgnode.daemon()?.kill()?;
        site.wgnode.start()?;
    }
    probe.advance(20)?;
    assert_eq!(probe.finish()?.lost, 0);
    assert!(site.gateway.run("ip route")?.contains("250.0.0.0/24"));
    Ok(())
}

#[test]
fn a_site_behind_a_peer_and_the_nodes_side_reach_each_other() -> Result<()> {
    let many: String =
        (0..1000).map(|n| format!(", 172.20.{}.{}/30", n / 50, n % 50 * 4)).collect();
    let office = |routes: &str| {
        site::network("")
            + &peer("office", &format!("routes: [{routes}], routesV6: ['fd00:5::/64']"))
    };
    let site = Site::start(
        &(office(&format!("172.16.5.0/24{many}")) + &peer("thief", "routes: [172.16.5.128/25]")),
    )?;
    assert!(
        site.wgnode
            .daemon()?
            .output()
            .contains("spec.routes: 172.16.5.128/25 overlaps 172.16.5.0/24")
    );
    site.watch_forwarding()?;
    let (router, printer) = (site.connect("office")?, Netns::new("printer")?);
    router.host().sysctl("net.ipv6.conf.default.accept_dad", "0")?;
    netns::link((router.host(), "inside", "172.16.5.1/24"), (&printer, "eth0", "172.16.5.2/24"))?;
    router.host().add_address("inside", "fd00:5::1/64")?;
    printer.add_address("eth0", "fd00:5::2/64")?;
    router.host().sysctl("net.ipv4.ip_forward", "1")?;
    router.host().sysctl("net.ipv6.conf.all.forwarding", "1")?;
    let _servers = Servers::start(&printer)?;

    let addresses: [IpAddr; 2] = ["172.16.5.2".parse()?, "fd00:5::2".parse()?];
    for (family, (via, lan)) in
        [("172.16.5.1", "192.0.2.0/24"), ("fd00:5::1", "2001:db8::/64")].into_iter().enumerate()
    {
        printer.run(&format!("ip route add {lan} via {via}"))?;
        assert_eq!(traffic::seen_over_tcp(&printer, SERVER[family])?.ip(), GATEWAY[family]);
        // As a pod on the node would, the server now routes the site to the gateway.
        site.server.run(&format!("ip route add {} via {}", addresses[family], GATEWAY[family]))?;
        assert_eq!(traffic::seen_over_tcp(&site.server, addresses[family])?.ip(), SERVER[family]);
        site.server.run(&format!("ping -c 1 -W 5 {}", addresses[family]))?;
    }
    let (socket, large) = (udp(&site.server, 0, (addresses[0], ECHO))?, vec![7; 3000]);
    socket.set_read_timeout(Some(traffic::patience() / 4))?;
    eventually("a fragmented echo", || Ok(exchange(&socket, &large)? == large))?;
    socket.set_read_timeout(Some(traffic::patience()))?;

    // Flows go direct whichever side has opened them.
    for socket in [&socket, &udp(&printer, 0, (SERVER[0], ECHO))?] {
        let before = maps::count(&site, Counter::Direct)?;
        eventually("the flow to go direct", || {
            (0..10).try_for_each(|_| exchange(socket, b"x").map(drop))?;
            Ok(maps::count(&site, Counter::Direct)? > before + 40)
        })?;
    }

    let probe = Probe::start(&printer, SERVER[0])?;
    site.wgnode.reload("vpn.yaml", &office("172.16.5.0/24"))?;
    assert_eq!(probe.finish()?.lost, 0);
    assert!(!site.gateway.run("ip route")?.contains("172.20."));
    Ok(())
}

#[test]
fn peers_keep_their_addresses_where_the_network_says_so_and_isolation_keeps_them_apart()
-> Result<()> {
    let manifest = |fields| site::network(fields) + &peer("alice", "") + &peer("bob", "");
    let site =
        Site::start(&manifest("masquerade: {exclude: ['2001:db8::2']}, peerIsolation: true"))?;
    site.watch_forwarding()?;
    site.server.run(&format!("ip route add 10.8.0.0/24 via {}", GATEWAY[0]))?;
    site.server.run(&format!("ip route add fd00:8::/64 via {}", GATEWAY[1]))?;
    let (alice, bob) = (site.connect("alice")?, site.connect("bob")?);
    let seen =
        |family: usize| anyhow::Ok(traffic::seen_over_tcp(alice.host(), SERVER[family])?.ip());
    assert_eq!([seen(0)?, seen(1)?], [GATEWAY[0], alice.addresses()[1]]);
    assert!(bob.pings("10.8.0.1") && !alice.pings(bob.addresses()[0]));
    assert_eq!(site.wgnode.drops("bob", "isolated")?, 1);
    // Isolation must hold for fragments too, which conntrack reassembles and the kernel fragments
    // again.
    for (count, to) in (1..).zip(bob.addresses()) {
        udp(alice.host(), 0, (*to, ECHO))?.send(&[0; 1500])?;
        eventually(&to.to_string(), || Ok(site.wgnode.drops("bob", "isolated")? > count))?;
    }

    let old = udp(alice.host(), 0, (SERVER[0], WHO))?;
    let translated = traffic::seen_over_udp(&old)?;
    site.wgnode.reload("vpn.yaml", &manifest("masquerade: {enabled: false}"))?;
    assert_eq!([seen(0)?, seen(1)?], alice.addresses());
    assert_eq!(traffic::seen_over_udp(&old)?, translated, "an open flow goes on as it began");
    assert!(alice.pings(bob.addresses()[0]));
    site.server.run(&format!("ping -c 1 -W 5 {}", alice.addresses()[0]))?;
    let socket = udp(alice.host(), 4000, (SERVER[0], ECHO))?;
    wgnode_tests::until_direct(&site, 4000, || Ok(exchange(&socket, b"x").map(drop)?))?;

    // Without masquerade, hosts beyond the node could not tell two networks with one pool apart.
    site.wgnode.reload("other.yaml", &network("other", "masquerade: {enabled: false}"))?;
    assert!(site.wgnode.daemon()?.output().contains("only a masqueraded network can share a pool"));
    Ok(())
}
