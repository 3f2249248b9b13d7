//! Stand-ins for what other CNIs do to a node.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::manifest::peer;
use wgnode_lab::netns::{self, Netns};
use wgnode_lab::site::{self, GATEWAY, SERVER, Site};
use wgnode_lab::traffic::{Servers, seen_over_tcp};
use wgnode_lab::{process, wait};

use crate::{eventually, site_with_alice};

const POD: [u8; 4] = [10, 244, 0, 2];

/// Its default route's device has a filter that is listed before ours, and never runs.
fn site_without_tcx(alice: &str) -> Result<Site> {
    let mut site = Site::new(&(site::network("") + &peer("alice", alice)))?;
    site.gateway.run(&format!("ip route add default via {}", SERVER[0]))?;
    site.gateway.run("tc qdisc add dev lan clsact")?;
    let line = "filter add dev lan ingress chain 1 prio 1 bpf da bytecode";
    process::run(site.gateway.command("tc").args(line.split(' ')).arg("1,6 0 0 0"))?;
    site.wgnode.lacks_tcx = true;
    site.wgnode.start()?;
    Ok(site)
}

/// A pod at the end of a veth with a host route, as Calico, Cilium and the `ptp` plugin make them.
fn routed_pod(site: &Site, device: &str) -> Result<(Netns, Servers)> {
    let pod = Netns::new("pod")?;
    netns::link((&site.gateway, device, ""), (&pod, "eth0", "10.244.0.2/32"))?;
    site.gateway.run(&format!("ip route add 10.244.0.2 dev {device}"))?;
    pod.run(&format!("ip route add default via {} dev eth0 onlink", GATEWAY[0]))?;
    site.wgnode.reload("touched.yaml", "")?;
    Servers::start(&pod).map(|servers| (pod, servers))
}

#[test]
fn cilium_pods_on_the_gateway_see_the_peer_and_calico_pods_the_node() -> Result<()> {
    let has_tcx = wgnode_tests::has_tcx()?;
    for (device, is_masqueraded) in [("lxc1", false), ("cali1", has_tcx)] {
        let (site, alice) = site_with_alice()?;
        let _pod = routed_pod(&site, device)?;
        eventually(device, || {
            let seen = seen_over_tcp(alice.host(), POD.into())?.ip();
            Ok((seen != alice.addresses()[0]) == is_masqueraded)
        })?;
    }
    Ok(())
}

#[test]
fn without_tcx_a_pods_veth_stays_free_for_the_bandwidth_plugin() -> Result<()> {
    let site = site_without_tcx("")?;
    let (_pod, alice) = (routed_pod(&site, "veth1")?, site.connect("alice")?);
    eventually("the pod", || Ok(alice.pings(IpAddr::from(POD))))?;
    site.gateway.run("tc qdisc add dev veth1 ingress")?;
    assert!(alice.pings(IpAddr::from(POD)));
    Ok(())
}

#[test]
fn our_filter_returns_to_the_front_and_traffic_stops_while_it_cannot_stay_there() -> Result<()> {
    let site = site_without_tcx(&format!(
        "egressNetworkPolicies: [{{action: Accept, to: {{ip: {}}}}}]",
        SERVER[0]
    ))?;
    let (alice, (device, _)) = (site.connect("alice")?, site.wgnode.device()?);
    // Like Cilium's before Linux 6.6, this filter accepts everything and ends the chain.
    let get_in_front = |handle: u32| {
        let line =
            format!("filter add dev {device} ingress prio 1 handle {handle} bpf da bytecode");
        process::run(site.gateway.command("tc").args(line.split(' ')).arg("1,6 0 0 0"))?;
        eventually("our filter to be first", || {
            let filters = site.gateway.run(&format!("tc filter show dev {device} ingress"))?;
            Ok(filters
                .lines()
                .find(|line| line.contains("handle"))
                .is_some_and(|first| first.contains("wgn_")))
        })
    };
    get_in_front(1)?;
    assert!(alice.pings(SERVER[0]) && !alice.pings(SERVER[1]));

    (2..=3).try_for_each(get_in_front)?;
    eventually("traffic to stop", || Ok(!alice.pings(SERVER[0])))?;
    assert!(site.wgnode.json("doctor")?.to_string().contains("keeps getting before"));

    wait::until("traffic to return", Duration::from_secs(60), || {
        alice.configure(&site.wgnode.config("alice")?)?;
        Ok(alice.pings(SERVER[0]).then_some(()))
    })?;
    assert!(!alice.pings(SERVER[1]));
    Ok(())
}
