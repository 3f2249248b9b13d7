//! One gateway in a namespace of its own, between a tunnel device and an uplink.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use wgnode_lab::manifest::{self, key, labelled_peer};
use wgnode_lab::netns::Netns;
use wgnode_lab::site::{GATEWAY, SERVER};
use wgnode_lab::standalone::Standalone;

use super::devices::Device;
use super::frames::{self, GATEWAY_MAC, SERVER_MAC, mac_text};
use crate::bench::rules::{self, LIMITS, POLICY, peer_address};

const UPLINK: &str = "uplink";
pub const POD: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 100);
/// How many hosts lie behind the uplink's router.
pub const DESTINATIONS: u32 = 10_000;
/// The range for benchmarks (RFC 2544), which holds them.
const REMOTE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Forwarding,
    /// A Kubernetes node that is no gateway.
    KubeProxy,
    Iptables,
    Nftables,
    Flowtable,
    Pod,
    Wgnode,
    /// Each peer has 100 rules of its own.
    WgnodeWithRules,
    /// The peers have no rules of their own, and are divided among this many teams, each with a policy.
    WgnodeWithTeams(u32),
    /// This many policies each select every peer.
    WgnodeWithPolicies(u32),
    /// [`Self::Wgnode`] with `flowLog`.
    WgnodeWithFlowLog,
    /// Nothing but wgnode, so conntrack is off, and `--max-flows` as given.
    WgnodeAlone(u32),
    /// [`Self::Wgnode`] with `--max-flows` as given.
    WgnodeWithRoom(u32),
}

pub struct Gateway {
    pub path: Path,
    pub peers: u32,
    pub node: Netns,
    pub uplink: Device,
    /// The device that decrypted packets come out of.
    pub tunnel: Device,
    pub wgnode: Option<Standalone>,
}

impl Gateway {
    pub fn build(path: Path, peers: u32) -> Result<Self> {
        let node = Netns::new("gateway")?;
        for (key, value) in [
            ("ipv6.conf.default.accept_dad", "0"),
            ("ipv4.ip_forward", "1"),
            ("ipv6.conf.all.forwarding", "1"),
        ] {
            node.sysctl(&format!("net.{key}"), value)?;
        }
        let uplink = ethernet(&node, UPLINK, &SERVER)?;
        for (address, length) in GATEWAY.into_iter().zip([24, 64]) {
            node.add_address(UPLINK, &format!("{address}/{length}"))?;
        }
        node.run(&format!("ip route add {REMOTE}/15 via {}", SERVER[0]))?;
        if !matches!(path, Path::Forwarding | Path::WgnodeAlone(_)) {
            rules::kube_proxy(&node)?;
        }
        let (mut host, mut wgnode) = (node.clone(), None);
        match path {
            Path::Forwarding | Path::KubeProxy => {}
            Path::Iptables => rules::iptables_masquerade(&node, UPLINK)?,
            Path::Nftables | Path::Flowtable => rules::nftables_masquerade(&node, UPLINK)?,
            Path::Pod => host = rules::pod_on(&node, UPLINK, peers)?,
            _ => wgnode = Some(start_wgnode(&node, path, peers)?),
        }
        let tunnel = match &wgnode {
            Some(wgnode) => Device::borrow(&node, wgnode.device()?.0, wgnode.daemon()?.pid())?,
            None => {
                let device = Device::create(&host, "tunnel", libc::IFF_TUN)?;
                host.run("ip link set tunnel up")?;
                ["10.8.0.1/16", "fd00:8::1/64"]
                    .iter()
                    .try_for_each(|address| host.add_address("tunnel", address))?;
                device
            }
        };
        if path == Path::Flowtable {
            rules::flowtable(&node, [&tunnel.name, UPLINK])?;
        }
        tunnel.discard_over(0)?;
        Ok(Self { path, peers, node, uplink, tunnel, wgnode })
    }

    /// Adds a routed pod, as Calico's are. A TAP device stands for its veth.
    pub fn add_pod(&self) -> Result<Device> {
        let device = ethernet(&self.node, "pod", &[POD.into()])?;
        self.node.run(&format!("ip route add {POD} dev pod"))?;
        device.discard_over(0).map(|()| device)
    }

    /// The source and destination of the next request that has left by the uplink.
    pub fn next_request(&self) -> Result<(SocketAddr, SocketAddr)> {
        loop {
            let frame = self.uplink.read()?;
            let frame = frame.with_context(|| format!("{:?}: a flow did not leave", self.path))?;
            let Some((from, to)) = frames::endpoints_of(&frame)? else { continue };
            let is_routed = self.path == Path::Forwarding || from.ip() == POD;
            ensure!(
                GATEWAY.contains(&from.ip()) != is_routed,
                "{:?}: the source is {from}",
                self.path
            );
            return Ok((from, to));
        }
    }

    pub fn agent(&self) -> Result<Option<u32>> {
        self.wgnode.as_ref().map(|wgnode| Ok(wgnode.daemon()?.pid())).transpose()
    }

    pub fn conntrack_entries(&self) -> Result<u64> {
        Ok(self.node.run("cat /proc/sys/net/netfilter/nf_conntrack_count")?.trim().parse()?)
    }
}

fn ethernet(node: &Netns, name: &str, neighbours: &[IpAddr]) -> Result<Device> {
    let device = Device::create(node, name, libc::IFF_TAP)?;
    node.run(&format!("ip link set {name} address {} up", mac_text(GATEWAY_MAC)))?;
    for address in neighbours {
        node.run(&format!("ip neigh add {address} lladdr {} dev {name}", mac_text(SERVER_MAC)))?;
    }
    Ok(device)
}

/// The destinations have the even addresses, so that rules can name those between them.
pub fn destination(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(REMOTE.to_bits() + 2 * (number % DESTINATIONS))
}

pub fn address(number: u32, is_ipv6: bool) -> IpAddr {
    match is_ipv6 {
        true => Ipv6Addr::new(0xfd00, 8, 0, 0, 0, 0, 1, number as u16).into(),
        false => peer_address(number).into(),
    }
}

fn start_wgnode(node: &Netns, path: Path, peers: u32) -> Result<Standalone> {
    let (policies, has_teams) = match path {
        Path::WgnodeWithTeams(teams) => (teams, true),
        Path::WgnodeWithPolicies(policies) => (policies, false),
        _ => (0, false),
    };
    let fields = format!(
        "peerCIDR: 10.8.0.0/16, peerCIDRv6: 'fd00:8::/64', useWgUserspaceImplementation: true, flowLog: {}, defaultAction: {}",
        path == Path::WgnodeWithFlowLog,
        if policies > 0 { "Reject" } else { "Accept" },
    );
    let reject = |number: u32, rule: u32| {
        let rejected = Ipv4Addr::from_bits(destination(7 * number + 101 * rule).to_bits() + 1);
        format!("{{action: Reject, to: {{ip: {rejected}}}}}, ")
    };
    let one = |number: u32| {
        let more = (3..if path == Path::WgnodeWithRules { 100 } else { 3 })
            .map(|rule| reject(number, rule));
        let rules = if policies > 0 { String::new() } else { more.collect::<String>() + POLICY };
        let (v4, v6) = (address(number, false), address(number, true));
        let spec = format!(
            "publicKey: {}, address: {v4}, addressV6: '{v6}', {LIMITS}, egressNetworkPolicies: [{rules}]",
            key(number)
        );
        let labels =
            if has_teams { format!("team: t{}", number % policies) } else { String::new() };
        labelled_peer(&format!("p{number}"), &labels, &spec)
    };
    let policy = |number: u32| {
        let selector =
            if has_teams { format!("matchLabels: {{team: t{number}}}") } else { String::new() };
        let accept = format!("{{action: Accept, to: {{ip: {REMOTE}/15}}}}");
        manifest::policy(
            &format!("t{number}"),
            &selector,
            &(reject(number, 0) + &reject(number, 1) + &accept),
        )
    };
    let objects = (0..peers).map(one).chain((0..policies).map(policy));
    let mut wgnode =
        Standalone::new(node, &(manifest::network("vpn", &fields) + &objects.collect::<String>()))?;
    if let Path::WgnodeAlone(flows) | Path::WgnodeWithRoom(flows) = path {
        wgnode.flags = format!("--max-flows {flows}");
    }
    wgnode.start()?;
    let (daemon, all) = (wgnode.daemon()?, format!(", {peers} peer"));
    ensure!(
        daemon.output().contains(&all) && !daemon.output().contains("ERROR"),
        "{}",
        daemon.report()
    );
    Ok(wgnode)
}
