//! One gateway in a namespace of its own, between a tunnel device and an uplink.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::time::{ClockId, clock_gettime};
use wgnode_lab::manifest::{self, key, peer};
use wgnode_lab::netns::Netns;
use wgnode_lab::process::run_with_input;
use wgnode_lab::standalone::Standalone;

use super::packets::{self, ETHERNET_HEADER, GATEWAY_MAC, SERVER, SERVER_MAC, mac_text};
use super::{devices, rules};

pub const PEERS: u32 = 10_000;
pub const FLOWS: u32 = 64;
/// In each direction and round.
pub const PACKETS: u32 = 128_000;
/// The two directions take turns, as they do in a real flow, in bursts of this many on each flow.
const BURST: u32 = 25;
/// Long enough for the agent to approve the flows.
const WARM_UP: Duration = Duration::from_millis(250);
const UPLINK_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Path {
    /// Packets that are dropped at once: the cost of the harness.
    Harness,
    Forwarding,
    Iptables,
    Nftables,
    Direct,
    DirectWithPolicy,
    Kernel,
}

impl Path {
    pub const ALL: [Self; 7] = [
        Self::Harness,
        Self::Forwarding,
        Self::Iptables,
        Self::Nftables,
        Self::Direct,
        Self::DirectWithPolicy,
        Self::Kernel,
    ];

    fn masquerades(self) -> bool {
        !matches!(self, Self::Harness | Self::Forwarding)
    }
}

/// For each direction, from the peer and back.
#[derive(Clone, Copy)]
pub struct Sample {
    /// CPU time for each packet that was sent.
    pub nanoseconds: [f64; 2],
    /// The share of them that left by the right device.
    pub delivered: [f64; 2],
}

/// Packets go in at `input`, and are counted as they leave by the device `output`.
struct Direction {
    input: File,
    output: String,
    packets: Vec<Vec<u8>>,
}

pub struct Rig {
    pub path: Path,
    host: Netns,
    directions: [Direction; 2],
    _wgnode: Option<Standalone>,
}

impl Rig {
    pub fn build(path: Path) -> Result<Self> {
        let host = Netns::new(&format!("{path:?}"))?;
        host.sysctl("net.ipv6.conf.default.disable_ipv6", "1")?;
        host.sysctl("net.ipv4.ip_forward", "1")?;
        let uplink = devices::create(&host, "uplink", libc::IFF_TAP)?;
        host.run(&format!("ip link set uplink address {} up", mac_text(GATEWAY_MAC)))?;
        host.add_address("uplink", &format!("{UPLINK_ADDRESS}/24"))?;
        host.run(&format!(
            "ip neigh add {} lladdr {} dev uplink",
            SERVER.ip(),
            mac_text(SERVER_MAC)
        ))?;
        if path.masquerades() {
            run_with_input(&mut host.command("iptables-restore"), &rules::kube_proxy())?;
        }
        match path {
            Path::Iptables => _ = host.run(rules::IPTABLES_MASQUERADE)?,
            Path::Nftables => {
                _ = run_with_input(
                    host.command("nft").args(["-f", "-"]),
                    rules::NFTABLES_MASQUERADE,
                )?
            }
            _ => {}
        }
        let (tunnel, tunnel_name, wgnode) = tunnel(&host, path)?;

        let (mut requests, mut replies) = (Vec::new(), Vec::new());
        for flow in 0..FLOWS {
            let from = SocketAddrV4::new(peer_address(flow * (PEERS / FLOWS)), 40_000);
            let (mut request, mut frame) = (packets::request(from)?, [0; 256]);
            (&tunnel).write_all(&request)?;
            let length = (&uplink)
                .read(&mut frame)
                .with_context(|| format!("{path:?}: nothing left the uplink"))?;
            let seen = packets::source_of(&frame[..length])?;
            ensure!(
                (*seen.ip() == UPLINK_ADDRESS) == path.masquerades(),
                "{path:?}: the source is {seen}"
            );
            let mut reply = packets::reply(seen)?;
            if path == Path::Harness {
                packets::spoil(&mut request);
                packets::spoil(&mut reply[ETHERNET_HEADER..]);
            }
            requests.push(request);
            replies.push(reply);
        }
        let directions = [
            Direction { input: tunnel, output: "uplink".to_owned(), packets: requests },
            Direction { input: uplink, output: tunnel_name, packets: replies },
        ];
        directions.iter().try_for_each(|direction| devices::make_sink(&host, &direction.output))?;
        Ok(Self { path, host, directions, _wgnode: wgnode })
    }

    pub fn measure(&self) -> Result<Sample> {
        let started = Instant::now();
        while started.elapsed() < WARM_UP {
            self.directions.iter().try_for_each(|direction| direction.burst().map(drop))?;
        }
        let sunk = |direction: usize| devices::sunk(&self.host, &self.directions[direction].output);
        let before = [sunk(0)?, sunk(1)?];
        let mut spent = [Duration::ZERO; 2];
        for _ in 0..PACKETS / (BURST * FLOWS) {
            for (direction, spent) in self.directions.iter().zip(&mut spent) {
                *spent += direction.burst()?;
            }
        }
        let delivered = [sunk(0)? - before[0], sunk(1)? - before[1]];
        Ok(Sample {
            nanoseconds: spent.map(|spent| spent.as_nanos() as f64 / f64::from(PACKETS)),
            delivered: delivered.map(|packets| packets as f64 / f64::from(PACKETS)),
        })
    }
}

impl Direction {
    /// Returns the CPU time that it took.
    fn burst(&self) -> Result<Duration> {
        let clock = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
        let started = clock()?;
        for _ in 0..BURST {
            for packet in &self.packets {
                (&self.input).write_all(packet)?;
            }
        }
        Ok(clock()? - started)
    }
}

fn peer_address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 8, 0, 2).to_bits() + number)
}

/// The device that decrypted packets come out of, and its name.
fn tunnel(host: &Netns, path: Path) -> Result<(File, String, Option<Standalone>)> {
    let fields = match path {
        Path::Direct => "",
        Path::DirectWithPolicy => {
            "egressNetworkPolicies: [{action: Reject, to: {ip: 10.0.0.0/8}}, {action: Accept, protocol: TCP, to: {port: 443}}, \
             {action: Accept, protocol: UDP, to: {ip: 192.0.2.0/24, port: 9000}}]"
        }
        Path::Kernel => "directPath: false",
        _ => {
            let device = devices::create(host, "tunnel", libc::IFF_TUN)?;
            host.run("ip link set tunnel up")?;
            host.add_address("tunnel", "10.8.0.1/16")?;
            return Ok((device, "tunnel".to_owned(), None));
        }
    };
    let network = manifest::network(
        "vpn",
        &format!("peerCIDR: 10.8.0.0/16, useWgUserspaceImplementation: true, {fields}"),
    );
    let one = |number| {
        peer(
            &format!("p{number}"),
            &format!("publicKey: {}, address: {}", key(number), peer_address(number)),
        )
    };
    let mut wgnode = Standalone::new(host, &(network + &(0..PEERS).map(one).collect::<String>()))?;
    wgnode.start()?;
    ensure!(
        wgnode.daemon()?.output().contains(&format!("{PEERS} peers")),
        "{}",
        wgnode.daemon()?.report()
    );
    Ok((devices::borrow_from(wgnode.daemon()?.pid())?, wgnode.device()?.0, Some(wgnode)))
}
