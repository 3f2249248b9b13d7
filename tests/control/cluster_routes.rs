//! Pods on every node reach peers and sites, in a network that drops foreign addresses.

use std::io::Write;
use std::net::{IpAddr, UdpSocket};

use anyhow::{Result, ensure};
use etherparse::PacketBuilder;
use serde_json::json;
use wgnode_lab::client::Client;
use wgnode_lab::cluster::lan_address;
use wgnode_lab::cluster::pair::FLOATING;
use wgnode_lab::netns::Netns;
use wgnode_lab::router::{HOST, PREFIX, Router};
use wgnode_lab::traffic::{self, ECHO, Probe, Servers, Transfer};
use wgnode_lab::wait;

use crate::cloud::{Cloud, Pod, WORKER};
use crate::site::*;

const PORT: u16 = 9588;

fn until_reached(from: &Netns, to: IpAddr) -> Result<IpAddr> {
    wait::until(&format!("an answer from {to}"), PATIENCE, || {
        Ok(Some(traffic::seen_over_tcp(from, to)?.ip()))
    })
}

/// A stream of full segments, and datagrams that must be fragmented, each sent back by `to`.
fn carries_large_packets(from: &Netns, to: IpAddr) -> Result<()> {
    let transfer = Transfer::start(from, to)?;
    transfer.advance(1 << 20)?;
    transfer.finish()?;
    let socket = traffic::udp(from, 0, (to, ECHO))?;
    // The first of each size may be lost while its sender learns the path's MTU.
    wait::until("a large datagram", PATIENCE, || {
        Ok((traffic::exchange(&socket, &[7; 4000])?.len() == 4000).then_some(()))
    })
}

/// Whether a datagram with a peer's source gets to `pod` if `sender` wraps it as a node would.
fn gets_through(sender: &Netns, pod: &Pod) -> Result<bool> {
    let listener = pod.host.enter(|| Ok(UdpSocket::bind((pod.address, 0))?))?;
    listener.set_read_timeout(Some(traffic::patience()))?;
    let IpAddr::V4(to) = pod.address else { unreachable!() };
    let mut packet = Vec::new();
    // The VXLAN-GPE header, for IPv4.
    packet.write_all(&[0x0c, 0, 0, 1, 0x77, 0x67, 0x6e, 0])?;
    PacketBuilder::ipv4([10, 8, 0, 77], to.octets(), 64)
        .udp(9, listener.local_addr()?.port())
        .write(&mut packet, b"hello")?;
    ensure!(traffic::udp(sender, 0, (WORKER.parse::<IpAddr>()?, PORT))?.send(&packet)? > 0);
    Ok(listener.recv(&mut [0; 16]).is_ok())
}

#[test]
fn pods_of_every_node_and_a_site_reach_each_other_and_the_way_follows_a_failover() -> Outcome {
    let site = Site::new()?;
    let mut pair = site.pair()?;
    let (cloud, (host, number), objects) =
        (Cloud::build(&site, &pair)?, site.host("office")?, pair.objects);
    let mut agent = cloud.start_route_agent(&site)?;
    let spec = json!({"clusterRoutes": true, "floatingAddress": FLOATING, "masquerade": {"exclude": ["10.244.0.0/16"]}});
    objects.add_network("vpn", spec)?;
    let endpoint = format!("{}:4500", lan_address(number));
    objects
        .add_peer("office", json!({"routes": [PREFIX, "192.168.77.0/24"], "endpoint": endpoint}))?;
    let network = objects.until(NETWORK, "vpn", |vpn| {
        vpn["status"]["clusterRoutes"] == json!(["10.8.0.0/24", PREFIX])
    })?;
    assert!(text(&network["status"]["message"]).contains("192.168.77.0/24 is outside"));
    let router = Router::listening(&host, &site.wgnode("config office --site")?)?;
    let laptop = pair.connect("vpn", "laptop")?;
    let (own, _servers) = (laptop.addresses()[0], Servers::start(laptop.host())?);
    let holder_name = pair.until_ready_to_fail("vpn")?[0].name;

    for pod in &cloud.pods {
        assert_eq!(until_reached(&pod.host, HOST)?, pod.address);
        assert_eq!(until_reached(&pod.host, own)?, pod.address);
        assert_eq!(until_reached(&router.behind, pod.address)?, HOST);
    }
    let pod = &cloud.pods[0];
    carries_large_packets(&pod.host, HOST)?;
    carries_large_packets(&router.behind, pod.address)?;
    until_reached(&cloud.worker, HOST)?;
    // No Node lists this pod's range, as with Calico. Then its node masquerades it, as with flannel.
    let unlisted = Pod::on(&cloud.worker, "unlisted", "10.250.0")?;
    assert_eq!(until_reached(&unlisted.host, own)?, unlisted.address);
    cloud.worker.run("iptables -t nat -A POSTROUTING -s 10.250.0.0/24 -j MASQUERADE")?;
    until_reached(&unlisted.host, HOST)?;

    let probe = Probe::start(&pod.host, HOST)?;
    agent.terminate()?;
    agent = cloud.start_route_agent(&site)?;
    probe.advance(50)?;
    assert_eq!(probe.finish()?.lost, 0);

    let stream = traffic::tcp(&pod.host, (HOST, ECHO))?;
    traffic::echo(&stream)?;
    // The nodes follow the Lease, so they need no controller.
    pair.controller.kill()?;
    let place = usize::from(pair.gateways[1].name == holder_name);
    pair.plug(&pair.gateways[place], false)?;
    pair.until_held_by("vpn", &pair.gateways[1 - place])?;
    for pod in [pod, &cloud.pods[2 - place]] {
        until_reached(&pod.host, HOST)?;
        until_reached(&pod.host, own)?;
    }
    traffic::echo(&stream)?;
    let survivor = &mut pair.gateways[1 - place];
    assert!(
        survivor.json("doctor")?.to_string().contains("the nodes do not route 192.168.77.0/24")
    );

    site.kubectl(&format!("delete -n {INSTALL} daemonset wgnode-route-agent"))?;
    agent.terminate()?;
    assert!(!(cloud.worker.run("ip link")? + &cloud.worker.run("ip rule")?).contains("wgtransit"));
    objects.edit(NETWORK, "vpn", json!({"clusterRoutes": false}))?;
    wait::until("the gateway to clean up", PATIENCE, || {
        let left = ["ip link", "ip rule", "tc filter show dev eth0 egress"]
            .map(|line| survivor.host().run(line).unwrap())
            .concat();
        Ok((!left.contains("wgt") && !left.contains("\n90:")).then_some(()))
    })?;
    Ok(())
}

#[test]
fn the_way_between_nodes_takes_only_nodes_packets_and_leads_no_peer_to_another_network() -> Outcome
{
    let site = Site::new()?;
    let pair = site.pair()?;
    let (cloud, objects) = (Cloud::build(&site, &pair)?, pair.objects);
    let _agent = cloud.start_route_agent(&site)?;
    let on = |node: &str, number: u8, pool: &str| {
        json!({"nodeSelector": {"name": node}, "externalAddress": lan_address(number), "externalPort": 4000 + u16::from(number),
               "agentListenPort": 4000 + u16::from(number), "peerCIDR": pool})
    };
    objects.add_network("vpn", on("one", 21, "10.8.0.0/24"))?;
    objects.edit(NETWORK, "vpn", json!({"clusterRoutes": true, "peerCIDRv6": "fd00:8::/64"}))?;
    objects.add_network("lab", on("two", 22, "10.9.0.0/24"))?;
    let (laptop, stranger): (Client, Client) =
        (pair.connect("vpn", "laptop")?, pair.connect("lab", "stranger")?);
    let (own, _servers) = (laptop.addresses()[0], Servers::start(laptop.host())?);
    until_reached(&cloud.pods[0].host, own)?;
    until_reached(&cloud.pods[2].host, own)?;
    // IPv6 goes between the nodes inside IPv4. The gateway's own route leads to a host that forwards nothing.
    cloud.worker.add_address("pod", "fd00:244::1/64")?;
    pair.gateways[0].host().run("ip route add fd00:244::/64 via fd00:30::23")?;
    assert_eq!(until_reached(&cloud.worker, laptop.addresses()[1])?.to_string(), "fd00:244::1");

    let listener = laptop.host().enter(|| Ok(UdpSocket::bind((own, 0))?))?;
    listener.set_read_timeout(Some(traffic::patience()))?;
    for size in [10, 3000] {
        traffic::udp(stranger.host(), 0, listener.local_addr()?)?.send(&vec![7; size])?;
    }
    assert!(listener.recv(&mut [0; 16]).is_err());

    assert!(gets_through(pair.gateways[1].host(), &cloud.pods[0])?);
    assert!(!gets_through(&cloud.router, &cloud.pods[0])?);
    // These would arrive with their gateway's address.
    assert!(
        !gets_through(laptop.host(), &cloud.pods[0])?
            && !gets_through(stranger.host(), &cloud.pods[0])?
    );
    let trace = pair.gateways[0].json(&format!("trace laptop {WORKER}:{PORT} --protocol udp"))?;
    assert_eq!(trace["reason"], "closed_address");
    Ok(())
}
