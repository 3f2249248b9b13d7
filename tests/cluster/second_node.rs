//! A second node behind a VXLAN overlay, laid out as flannel does it, with a pod behind a Service.
//! It has no kubelet: only its network matters to a gateway.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::cluster::{Cluster, lan_address};
use wgnode_lab::netns::{self, Netns};
use wgnode_lab::traffic::{self, Probe, Servers, udp};
use wgnode_lab::{process, wait};

/// How long to wait for anything that the emulated node does.
pub const TIMEOUT: Duration = Duration::from_secs(240);
/// At the native pace, a probe alone would keep the emulated node busy. This is the pace of a probe
/// that runs inside an emulated kernel.
pub const PROBE_PAUSE: Duration = Duration::from_millis(10);
pub const SERVICE: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 31, 0, 81));
const POD: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 244, 9, 2));
const LAST_OCTET: u8 = 30;

pub struct SecondNode {
    _hosts: [Netns; 2],
    _servers: Servers,
}

impl SecondNode {
    pub fn join(cluster: &Cluster) -> Result<Self> {
        let (node, pod) = (cluster.attach_host("node-2", LAST_OCTET)?, Netns::new("pod")?);
        let overlay = |own: u8, other: u8, remote: Ipv4Addr| {
            [
                format!(
                    "ip link add overlay up type vxlan id 1 dev eth0 dstport 8472 remote {remote}"
                ),
                format!("ip address add 10.244.{own}.0/32 dev overlay"),
                format!("ip route add 10.244.{other}.0/24 dev overlay"),
            ]
        };
        cluster.node_run(&overlay(0, 9, lan_address(LAST_OCTET)).join(" && "))?;
        overlay(9, 0, cluster.node_address())
            .iter()
            .try_for_each(|line| node.run(line).map(drop))?;
        node.sysctl("net.ipv4.ip_forward", "1")?;
        node.sysctl("net.ipv4.conf.overlay.proxy_arp", "1")?;
        netns::link((&node, "pod", "10.244.9.1/24"), (&pod, "eth0", &format!("{POD}/24")))?;
        pod.run("ip route add default via 10.244.9.1")?;

        let ports = "[{name: echo, port: 7}, {name: datagrams, port: 7, protocol: UDP}, {name: who, port: 80}]";
        cluster.apply(&format!(
            "---\n{{apiVersion: v1, kind: Service, metadata: {{name: far}}, spec: {{clusterIP: {SERVICE}, ports: {ports}}}}}\n---\n\
             {{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: {ports}, endpoints: [{{addresses: [{POD}]}}],\
              metadata: {{name: far, labels: {{kubernetes.io/service-name: far}}}}}}"
        ))?;
        Ok(Self { _servers: Servers::start(&pod)?, _hosts: [node, pod] })
    }

    /// Checks that the pod sees the gateway's overlay address as the source, and that busy flows to
    /// the pod and to its Service are offloaded.
    pub fn check(&self, cluster: &Cluster, laptop: &Netns) -> Result<()> {
        for to in [POD, SERVICE] {
            let seen = wait::until("the far pod", TIMEOUT, || {
                traffic::seen_over_tcp(laptop, to).map(Some)
            })?;
            assert_eq!(seen.ip(), IpAddr::from([10, 244, 0, 0]));
            let socket = udp(laptop, 0, (to, traffic::ECHO))?;
            let source = socket.local_addr()?.to_string();
            let probe = Probe::paced(socket, PROBE_PAUSE)?;
            wait::until("the flow to go direct", TIMEOUT, || {
                let flows = process::json(&mut cluster.wgnode("flows -o json")?)?["flows"].take();
                Ok(flows
                    .as_array()
                    .into_iter()
                    .flatten()
                    .any(|flow| flow["source"] == source && flow["direct"] == true)
                    .then_some(()))
            })?;
            probe.advance(50)?;
            assert_eq!(probe.finish()?.lost, 0);
        }
        Ok(())
    }
}
