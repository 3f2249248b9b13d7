//! The committed eBPF programs, loaded without the agent for `BPF_PROG_TEST_RUN`. No packet is
//! sent.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap};
use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, TestRun, TestRunOptions};
use aya::{Ebpf, EbpfLoader};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use wgnode_abi::peer::PeerLimits;
use wgnode_abi::{Address, PeerEntry, Uplink, V4, V6};

pub const PASS: u32 = u32::MAX;
pub const DROP: u32 = 2;
/// A test run happens on the loopback device.
const DEVICE: u32 = 1;
/// A test run reads bytes 12 and 13 as an EtherType even where a program expects no link header.
/// In an IP header they fall in the source, so these addresses have the right EtherType there.
pub const PEER: [&str; 2] = ["8.0.0.2", "fd00:0:86dd::2"];
pub const OTHER_PEER: [&str; 2] = ["8.0.0.4", "fd00:0:86dd::4"];
pub const NODE: [&str; 2] = ["192.0.2.1", "2001:db8::1"];

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub struct Programs(Ebpf);

impl Programs {
    pub fn load(names: &[&str]) -> Result<Self> {
        let pins = tempfile::tempdir()?;
        nix::mount::mount(
            Some("bpf"),
            pins.path(),
            Some("bpf"),
            nix::mount::MsFlags::empty(),
            None::<&str>,
        )?;
        let object = aya::include_bytes_aligned!("../../ebpf/wgnode.bpf.o");
        let loaded =
            EbpfLoader::new().btf(None).default_map_pin_directory(pins.path()).load(object);
        nix::mount::umount2(pins.path(), nix::mount::MntFlags::MNT_DETACH)?;
        let mut programs = Self(loaded?);
        names.iter().try_for_each(|name| anyhow::Ok(programs.program(name)?.load()?))?;
        let mut limits: Array<_, PeerLimits> = programs.0.map_mut("terms_1").unwrap().try_into()?;
        for slot in [1, 2] {
            limits.set(slot, PeerLimits { flows: u64::MAX, ..PeerLimits::default() }, 0)?;
        }
        programs.add_peer_and_uplink::<V4>(0)?;
        programs.add_peer_and_uplink::<V6>(1)?;
        Ok(programs)
    }

    /// Attaches a program ahead of all others on the device's ingress, as another tool might. It
    /// stays attached until `self` is dropped.
    pub fn attach_first(&mut self, name: &str, device: &str) -> Result<()> {
        let first = TcAttachOptions::TcxOrder(LinkOrder::first());
        Ok(self
            .program(name)?
            .attach_with_options(device, TcAttachType::Ingress, first)
            .map(drop)?)
    }

    fn program(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(self.0.program_mut(name).context("no such program")?.try_into()?)
    }

    fn add_peer_and_uplink<A: Address + aya::Pod>(&mut self, family: usize) -> Result<()> {
        let address = |text| A::from_ip(ip(text)).unwrap();
        let peer = PeerEntry { id: 1, slot: 1, device: DEVICE, mtu: 1420, ..PeerEntry::default() };
        let mut peers: HashMap<_, A, PeerEntry<A>> =
            self.0.map_mut(&format!("peers{}_1", A::VERSION)).unwrap().try_into()?;
        peers.insert(address(PEER[family]), peer, 0)?;
        peers.insert(address(OTHER_PEER[family]), PeerEntry { id: 2, slot: 2, ..peer }, 0)?;
        let mut uplinks: HashMap<_, u32, Uplink<A>> =
            self.0.map_mut(&format!("uplinks{}_1", A::VERSION)).unwrap().try_into()?;
        Ok(uplinks.insert(
            DEVICE,
            Uplink { address: address(NODE[family]), takes_redirects: 0, mtu: 1300 },
            0,
        )?)
    }

    pub fn run(&self, name: &str, packet: &[u8]) -> Result<(u32, Vec<u8>)> {
        let program: &SchedClassifier =
            self.0.program(name).context("no such program")?.try_into()?;
        let mut out = vec![0; 4096];
        let result = program.test_run(TestRunOptions {
            data_in: Some(packet),
            data_out: Some(&mut out),
            ..Default::default()
        })?;
        out.truncate(result.data_size_out as usize);
        Ok((result.return_value, out))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Tcp,
    Udp,
    Echo { is_reply: bool },
}

/// An Ethernet frame with checksums by etherparse.
pub fn frame(protocol: Protocol, from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([2; 6], [4; 6]);
    let net = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), 64),
        _ => panic!("two families"),
    };
    let mut bytes = Vec::new();
    let out = &mut bytes;
    match (protocol, from.is_ipv4()) {
        (Protocol::Tcp, _) => net.tcp(from.port(), to.port(), 1, 1000).ack(1).write(out, payload),
        (Protocol::Udp, _) => net.udp(from.port(), to.port()).write(out, payload),
        (Protocol::Echo { is_reply: false }, true) => {
            net.icmpv4_echo_request(from.port(), 1).write(out, payload)
        }
        (Protocol::Echo { is_reply: true }, true) => {
            net.icmpv4_echo_reply(to.port(), 1).write(out, payload)
        }
        (Protocol::Echo { is_reply: false }, false) => {
            net.icmpv6_echo_request(from.port(), 1).write(out, payload)
        }
        (Protocol::Echo { is_reply: true }, false) => {
            net.icmpv6_echo_reply(to.port(), 1).write(out, payload)
        }
    }
    .unwrap();
    bytes
}

pub fn source(frame: &[u8]) -> Option<SocketAddr> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let address: IpAddr = match packet.net? {
        NetSlice::Ipv4(net) => net.header().source_addr().into(),
        NetSlice::Ipv6(net) => net.header().source_addr().into(),
        NetSlice::Arp(_) => return None,
    };
    let id = |[high, low, ..]: [u8; 4]| u16::from_be_bytes([high, low]);
    let port = match packet.transport? {
        TransportSlice::Tcp(tcp) => tcp.source_port(),
        TransportSlice::Udp(udp) => udp.source_port(),
        TransportSlice::Icmpv4(icmp) => id(icmp.bytes5to8()),
        TransportSlice::Icmpv6(icmp) => id(icmp.bytes5to8()),
        _ => return None,
    };
    Some((address, port).into())
}
