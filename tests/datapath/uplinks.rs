//! Uplinks are found and followed, whatever they are called.

use std::net::IpAddr;

use anyhow::Result;
use wgnode_abi::Counter;
use wgnode_lab::client::Client;
use wgnode_lab::manifest::{self, peer};
use wgnode_lab::netns::{self, Netns};
use wgnode_lab::site::{ENDPOINT, GATEWAY, SERVER, Site};
use wgnode_lab::traffic::{self, Probe, Servers, WHO, seen_over_udp, udp};

use crate::{eventually, maps, site_with_alice};

#[test]
fn a_pod_on_a_new_bridge_is_reached_and_a_changed_address_is_followed() -> Result<()> {
    let (site, alice) = site_with_alice()?;
    let (gateway, pod) = (&site.gateway, Netns::new("pod")?);
    gateway.run("ip link add pods up type bridge")?;
    // This match loads br_netfilter, which every Kubernetes node with a bridge has.
    site.firewall("-A FORWARD -m physdev --physdev-is-bridged").ok();
    gateway.sysctl("net.bridge.bridge-nf-call-iptables", "1")?;
    gateway.add_address("pods", "10.244.0.1/24")?;
    netns::link((gateway, "pod0", ""), (&pod, "eth0", "10.244.0.2/24"))?;
    gateway.run("ip link set pod0 master pods")?;
    pod.run("ip route add default via 10.244.0.1")?;
    let _servers = Servers::start(&pod)?;
    let address = IpAddr::from([10, 244, 0, 2]);
    eventually("the pod to answer", || Ok(alice.pings(address)))?;
    // Without tcx, the pods' devices get none of our programs.
    let has_tcx = wgnode_tests::has_tcx()?;
    let source = if has_tcx { IpAddr::from([10, 244, 0, 1]) } else { alice.addresses()[0] };
    eventually("its source", || Ok(traffic::seen_over_tcp(alice.host(), address)?.ip() == source))?;
    if has_tcx {
        let probe = Probe::start(alice.host(), address)?;
        eventually("the flow to go direct", || Ok(maps::count(&site, Counter::Direct)? > 50))?;
        assert_eq!(probe.finish()?.lost, 0);
    }

    let socket = udp(alice.host(), 0, (SERVER[0], WHO))?;
    assert_eq!(seen_over_udp(&socket)?.ip(), GATEWAY[0]);
    gateway.run(&format!("ip address del {}/24 dev lan", GATEWAY[0]))?;
    // The agent must cope with the uplink having no address for a while.
    site.wgnode.reload("touched.yaml", "")?;
    gateway.add_address("lan", "192.0.2.9/24")?;
    eventually("the flow to move", || {
        Ok(seen_over_udp(&socket)?.ip() == IpAddr::from([192, 0, 2, 9]))
    })
}

#[test]
fn an_uplink_without_a_link_header_works_on_both_paths() -> Result<()> {
    // The near gateway's uplink is itself a tunnel, to the far one.
    let far = Site::start(
        &(manifest::network("vpn", "externalAddress: 198.18.0.1, peerCIDR: 10.9.0.0/24")
            + &peer("near", "allowedIPs: 203.0.113.0/24")),
    )?;
    let near = Site::start(
        &(manifest::network("vpn", &format!("externalAddress: {ENDPOINT}, mtu: '1300'"))
            + &peer("alice", "")),
    )?;
    netns::link(
        (&far.gateway, "cable", "198.18.0.1/24"),
        (&near.gateway, "cable", "198.18.0.2/24"),
    )?;
    let target = Netns::new("target")?;
    netns::link((&far.gateway, "beyond", "203.0.113.1/24"), (&target, "eth0", "203.0.113.2/24"))?;
    let _servers = Servers::start(&target)?;
    let _uplink = Client::connect(&near.gateway, &far.wgnode.config("near")?)?;

    let (alice, address) = (near.connect("alice")?, IpAddr::from([203, 0, 113, 2]));
    eventually("the target to answer", || Ok(alice.pings(address)))?;
    let probe = Probe::start(alice.host(), address)?;
    eventually("the flow to go direct", || Ok(maps::count(&near, Counter::Direct)? > 50))?;
    assert_eq!(probe.finish()?.lost, 0);
    Ok(())
}
