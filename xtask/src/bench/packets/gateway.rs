//! One gateway in a namespace of its own, between a tunnel device and an uplink.

use std::fs::File;
use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Result, ensure};
use wgnode_lab::manifest::{self, key, peer};
use wgnode_lab::netns::Netns;
use wgnode_lab::site::{GATEWAY, SERVER};
use wgnode_lab::standalone::Standalone;

use super::devices;
use super::frames::{GATEWAY_MAC, SERVER_MAC, mac_text};
use crate::bench::rules::{self, LIMITS, POLICY, peer_address};

pub const UPLINK: &str = "uplink";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Forwarding,
    Iptables,
    Nftables,
    Pod,
    Direct,
    /// Each peer has 100 rules of its own.
    DirectWithRules,
    Kernel,
}

pub struct Gateway {
    pub path: Path,
    pub peers: u32,
    pub node: Netns,
    pub uplink: File,
    /// The device that decrypted packets come out of: its namespace, its name and its descriptor.
    pub tunnel: (Netns, String, File),
    pub wgnode: Option<Standalone>,
}

impl Gateway {
    pub fn build(path: Path, peers: u32) -> Result<Self> {
        let node = Netns::new(&format!("{path:?}"))?;
        for (key, value) in [
            ("ipv6.conf.default.accept_dad", "0"),
            ("ipv4.ip_forward", "1"),
            ("ipv6.conf.all.forwarding", "1"),
        ] {
            node.sysctl(&format!("net.{key}"), value)?;
        }
        let uplink = devices::create(&node, UPLINK, libc::IFF_TAP)?;
        node.run(&format!("ip link set {UPLINK} address {} up", mac_text(GATEWAY_MAC)))?;
        for ((address, server), length) in GATEWAY.into_iter().zip(SERVER).zip([24, 64]) {
            node.add_address(UPLINK, &format!("{address}/{length}"))?;
            node.run(&format!(
                "ip neigh add {server} lladdr {} dev {UPLINK}",
                mac_text(SERVER_MAC)
            ))?;
        }
        if path != Path::Forwarding {
            rules::kube_proxy(&node)?;
        }
        let (mut host, mut wgnode) = (node.clone(), None);
        match path {
            Path::Forwarding => {}
            Path::Iptables => rules::iptables_masquerade(&node, UPLINK)?,
            Path::Nftables => rules::nftables_masquerade(&node, UPLINK)?,
            Path::Pod => host = rules::pod_on(&node, UPLINK, peers)?,
            Path::Direct | Path::DirectWithRules | Path::Kernel => {
                wgnode = Some(start_wgnode(&node, path, peers)?)
            }
        }
        let (name, device) = match &wgnode {
            Some(wgnode) => (wgnode.device()?.0, devices::borrow_from(wgnode.daemon()?.pid())?),
            None => {
                let device = devices::create(&host, "tunnel", libc::IFF_TUN)?;
                host.run("ip link set tunnel up")?;
                ["10.8.0.1/16", "fd00:8::1/64"]
                    .iter()
                    .try_for_each(|address| host.add_address("tunnel", address))?;
                ("tunnel".to_owned(), device)
            }
        };
        devices::make_sink(&host, &name)?;
        Ok(Self { path, peers, node, uplink, tunnel: (host, name, device), wgnode })
    }
}

pub fn address(number: u32, is_ipv6: bool) -> IpAddr {
    match is_ipv6 {
        true => Ipv6Addr::new(0xfd00, 8, 0, 0, 0, 0, 1, number as u16).into(),
        false => peer_address(number).into(),
    }
}

fn start_wgnode(node: &Netns, path: Path, peers: u32) -> Result<Standalone> {
    let fields = format!(
        "peerCIDR: 10.8.0.0/16, peerCIDRv6: 'fd00:8::/64', useWgUserspaceImplementation: true, directPath: {}",
        path != Path::Kernel
    );
    let one = |number: u32| {
        let more = (3..if path == Path::DirectWithRules { 100 } else { 3 }).map(|rule| {
            format!(
                "{{action: Reject, to: {{ip: 10.{}.{}.{rule}}}}}, ",
                100 + number / 256,
                number % 256
            )
        });
        let (v4, v6, rules) =
            (address(number, false), address(number, true), more.collect::<String>() + POLICY);
        let spec = format!(
            "publicKey: {}, address: {v4}, addressV6: '{v6}', {LIMITS}, egressNetworkPolicies: [{rules}]",
            key(number)
        );
        peer(&format!("p{number}"), &spec)
    };
    let mut wgnode = Standalone::new(
        node,
        &(manifest::network("vpn", &fields) + &(0..peers).map(one).collect::<String>()),
    )?;
    wgnode.start()?;
    let (daemon, all) = (wgnode.daemon()?, format!(", {peers} peer"));
    ensure!(
        daemon.output().contains(&all) && !daemon.output().contains("ERROR"),
        "{}",
        daemon.report()
    );
    Ok(wgnode)
}
