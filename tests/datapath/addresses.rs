//! Nodes with several addresses and routing rules, and connections that are opened towards a peer.
//! The parity tier compares the choice of source with netfilter's on many more layouts.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::Result;
use etherparse::{IpFragOffset, IpNumber, Ipv4Header, UdpHeader};
use socket2::{Domain, Socket};
use wgnode_lab::client::Client;
use wgnode_lab::manifest::{self, peer};
use wgnode_lab::site::{self, ENDPOINT, GATEWAY, SERVER, Site};
use wgnode_lab::traffic::{self, ECHO, Servers, WHO, seen_over_tcp, seen_over_udp, udp};

use crate::{eventually, site_with_alice};

#[test]
fn the_node_and_the_lan_open_connections_to_a_peer_whose_policy_lets_the_replies_out() -> Result<()>
{
    let (site, alice) = site_with_alice()?;
    let _servers = [Servers::start(alice.host())?, Servers::start(&site.gateway)?];
    assert!(alice.pings(SERVER[0]));
    for (family, (pool, gateway)) in
        [("10.8.0.0/24", "10.8.0.1"), ("fd00:8::/64", "fd00:8::1")].into_iter().enumerate()
    {
        let (to, gateway) = (alice.addresses()[family], gateway.parse::<IpAddr>()?);
        site.server.run(&format!("ip route add {pool} via {}", GATEWAY[family]))?;
        for (host, from) in [(&site.gateway, gateway), (&site.server, SERVER[family])] {
            assert_eq!(seen_over_tcp(host, to)?.ip(), from);
            assert_eq!(seen_over_udp(&udp(host, 0, (to, WHO))?)?.ip(), from);
        }
        assert!(
            seen_over_udp(&udp(alice.host(), 0, (gateway, WHO))?).is_err(),
            "the node's ports stay closed"
        );
    }

    let closed = peer("alice", "egressNetworkPolicies: [{action: Reject}]");
    site.wgnode.reload("vpn.yaml", &(site::network("") + &closed))?;
    assert!(seen_over_udp(&udp(&site.server, 0, (alice.addresses()[0], WHO))?).is_err());
    Ok(())
}

#[test]
fn either_wireguard_answers_from_the_address_that_the_client_sent_to() -> Result<()> {
    const FLOATING: &str = "198.51.100.200";
    for is_userspace in [false, true] {
        let fields =
            format!("externalAddress: {FLOATING}, useWgUserspaceImplementation: {is_userspace}");
        let site = Site::start(&(manifest::network("vpn", &fields) + &peer("alice", "")))?;
        site.gateway.add_address("wan", &format!("{FLOATING}/24"))?;
        let host = site.host("alice")?;
        host.run(&format!("iptables -A INPUT -s {ENDPOINT} -j DROP"))?;
        assert!(Client::connect(&host, &site.wgnode.config("alice")?)?.pings(SERVER[0]));
    }
    Ok(())
}

#[test]
fn a_flow_keeps_its_source_while_new_flows_follow_the_route() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let (socket, stream) =
        (udp(alice.host(), 0, (SERVER[0], WHO))?, traffic::tcp(alice.host(), (SERVER[0], ECHO))?);
    let before = seen_over_udp(&socket)?;
    site.gateway.add_address("lan", "192.0.2.9/24")?;
    site.gateway.run(&format!("ip route add {} dev lan src 192.0.2.9", SERVER[0]))?;
    eventually("the route's source", || {
        Ok(seen_over_tcp(alice.host(), SERVER[0])?.ip() == IpAddr::from([192, 0, 2, 9]))
    })?;
    assert_eq!(seen_over_udp(&socket)?, before);
    traffic::echo(&stream)
}

#[test]
fn replies_find_the_tunnel_past_a_rule_for_their_source_and_down_removes_our_rule() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let rules = || site.gateway.run("ip rule");
    site.gateway.run("ip route add default via 198.51.100.254 table 2")?;
    site.gateway.run(&format!("ip rule add from {} lookup 2 priority 1536", SERVER[0]))?;
    eventually("our rule", || Ok(rules()?.contains("1535:")))?;
    eventually("an answer", || Ok(alice.pings(SERVER[0])))?;

    site.wgnode.daemon()?.terminate()?;
    site.wgnode.run("down")?;
    assert!(!rules()?.contains("1535:") && rules()?.contains("1536:"));
    Ok(())
}

#[test]
fn a_replys_fragments_may_come_in_any_order() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let socket = udp(alice.host(), 0, (SERVER[0], WHO))?;
    let node = seen_over_udp(&socket)?;
    let raw = site.server.enter(|| {
        Ok(Socket::new(Domain::IPV4, libc::SOCK_RAW.into(), Some(libc::IPPROTO_RAW.into()))?)
    })?;
    let payload: Vec<u8> = (0..=255).cycle().take(2992).collect();
    let header = UdpHeader::without_ipv4_checksum(WHO, node.port(), payload.len())?;
    let datagram = [&header.to_bytes()[..], &payload].concat();
    for (id, order) in (1..).zip([[0, 1, 2], [2, 1, 0], [1, 0, 2], [1, 2, 0]]) {
        for part in order {
            let mut header =
                Ipv4Header::new(1000, 64, IpNumber::UDP, [192, 0, 2, 2], [192, 0, 2, 1])?;
            (header.identification, header.dont_fragment, header.more_fragments) =
                (id, false, part < 2);
            header.fragment_offset = IpFragOffset::try_new(125 * part)?;
            let packet =
                [&header.to_bytes()[..], &datagram[1000 * usize::from(part)..][..1000]].concat();
            raw.send_to(&packet, &SocketAddr::from((Ipv4Addr::new(192, 0, 2, 1), 0)).into())?;
        }
        let mut received = vec![0; 4000];
        let length = socket.recv(&mut received)?;
        assert!(received[..length] == payload, "{order:?}");
    }
    Ok(())
}

#[test]
fn a_dual_stack_network_serves_its_ipv4_on_a_node_without_ipv6() -> Result<()> {
    let mut site = Site::new(&(site::network("") + &peer("alice", "")))?;
    for devices in ["all", "default"] {
        site.gateway.sysctl(&format!("net.ipv6.conf.{devices}.disable_ipv6"), "1")?;
    }
    site.wgnode.start()?;
    assert!(site.connect("alice")?.pings(SERVER[0]));
    assert!(site.wgnode.json("doctor")?.to_string().contains("IPv6 is disabled"));
    Ok(())
}
