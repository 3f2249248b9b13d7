//! Single packets through the committed programs, by `BPF_PROG_TEST_RUN`. Nothing is sent anywhere.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use aya::maps::HashMap;
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use aya::{Ebpf, EbpfLoader};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRng, TestRunner};
use wgnode_abi::flow::PORTS;
use wgnode_abi::{Address, Peer, Uplink, V4, V6};

const PASS: u32 = u32::MAX;
const DROP: u32 = 2;
/// A test run happens on the loopback device.
const DEVICE: u32 = 1;
/// A test run reads bytes 12 and 13 as an EtherType even where a program expects no link header.
/// In an IP header they fall in the source, so these addresses have the right EtherType there.
const PEER: [&str; 2] = ["8.0.0.2", "fd00:0:86dd::2"];
const NODE: [&str; 2] = ["192.0.2.1", "2001:db8::1"];

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

struct Programs(Ebpf);

impl Programs {
    fn load() -> Result<Self> {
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
        for (_, program) in programs.0.programs_mut() {
            <&mut SchedClassifier>::try_from(program)?.load()?;
        }
        programs.enter::<V4>(0)?;
        programs.enter::<V6>(1)?;
        Ok(programs)
    }

    fn enter<A: Address + aya::Pod>(&mut self, family: usize) -> Result<()> {
        let address = |text| A::from_ip(ip(text)).unwrap();
        let peer = Peer { id: 1, device: DEVICE, mtu: 1420, ..Peer::default() };
        let mut peers: HashMap<_, A, Peer<A>> =
            self.0.map_mut(&format!("peers{}_1", A::VERSION)).unwrap().try_into()?;
        peers.insert(address(PEER[family]), peer, 0)?;
        let mut uplinks: HashMap<_, u32, Uplink<A>> =
            self.0.map_mut(&format!("uplinks{}_1", A::VERSION)).unwrap().try_into()?;
        Ok(uplinks.insert(
            DEVICE,
            Uplink { address: address(NODE[family]), takes_redirects: 0, mtu: 1300 },
            0,
        )?)
    }

    fn run(&mut self, name: &str, packet: &[u8]) -> Result<(u32, Vec<u8>)> {
        let program: &mut SchedClassifier =
            self.0.program_mut(name).context("no such program")?.try_into()?;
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
enum Protocol {
    Tcp,
    Udp,
    Echo { is_reply: bool },
}

/// An Ethernet frame with checksums by etherparse.
fn frame(protocol: Protocol, from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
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

fn source(frame: &[u8]) -> Option<SocketAddr> {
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

fn seeded(cases: u32) -> TestRunner {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    TestRunner::new_with_rng(config.clone(), TestRng::deterministic_rng(config.rng_algorithm))
}

fn flows() -> impl Strategy<Value = (usize, Protocol, u16, SocketAddr, Vec<u8>)> {
    let protocols = prop_oneof![
        Just(Protocol::Tcp),
        Just(Protocol::Udp),
        Just(Protocol::Echo { is_reply: false })
    ];
    (any::<SocketAddr>(), protocols, 1..=u16::MAX, prop::collection::vec(any::<u8>(), 0..200))
        .prop_map(|(to, protocol, port, payload)| {
            (usize::from(to.is_ipv6()), protocol, port, (to.ip(), to.port()).into(), payload)
        })
}

#[test]
fn translation_gives_the_bytes_that_an_independent_builder_gives_and_is_undone_exactly()
-> Result<()> {
    let programs = std::cell::RefCell::new(Programs::load()?);
    let run = |name, packet: &[u8]| programs.borrow_mut().run(name, packet).unwrap();
    seeded(1000).run(&flows(), |(family, protocol, port, remote, payload)| {
        let peer = SocketAddr::new(ip(PEER[family]), port);
        let (verdict, sent) = run("wgn_to_ether", &frame(protocol, peer, remote, &payload));
        let node = source(&sent).unwrap();
        prop_assert_eq!((verdict, node.ip()), (PASS, ip(NODE[family])));
        prop_assert_eq!(sent, frame(protocol, node, remote, &payload));

        let back = if let Protocol::Echo { .. } = protocol {
            Protocol::Echo { is_reply: true }
        } else {
            protocol
        };
        let (verdict, delivered) = run("wgn_from_ether", &frame(back, remote, node, &payload));
        prop_assert_eq!((verdict, delivered), (PASS, frame(back, remote, peer, &payload)));
        Ok(())
    })?;

    // Cut short or with a byte changed, a packet is translated or dropped, and never left as it is.
    let mangled =
        (flows(), any::<prop::sample::Index>(), any::<prop::sample::Index>(), any::<u8>());
    Ok(seeded(2000).run(
        &mangled,
        |((family, protocol, port, remote, payload), cut, place, value)| {
            let mut packet =
                frame(protocol, SocketAddr::new(ip(PEER[family]), port), remote, &payload);
            let (header_end, source) = [(34, 26..30), (54, 22..38)][family].clone();
            let original = packet[source.clone()].to_vec();
            packet.truncate(header_end + cut.index(packet.len() - header_end + 1));
            let place = 14 + place.index(packet.len().min(header_end + 20) - 14);
            if !source.contains(&place) {
                packet[place] = value;
            }
            let (verdict, sent) = run("wgn_to_ether", &packet);
            prop_assert!(verdict == DROP || sent[source] != original);
            Ok(())
        },
    )?)
}

#[test]
fn link_local_and_metadata_addresses_are_closed_but_for_dns() -> Result<()> {
    let mut programs = Programs::load()?;
    for (address, port, verdict) in [
        ("203.0.113.5", 80, PASS),
        ("2001:db8::5", 80, PASS),
        ("169.254.169.254", 80, DROP),
        ("169.254.170.2", 80, DROP),
        ("169.254.20.10", 53, PASS),
        ("100.100.100.200", 80, DROP),
        ("168.63.129.16", 80, DROP),
        ("127.0.0.1", 53, DROP),
        ("224.0.0.251", 5353, DROP),
        ("fe80::1", 80, DROP),
        ("fd00:ec2::254", 80, DROP),
        ("fd20:ce::254", 80, DROP),
        ("::ffff:169.254.169.254", 80, DROP),
    ] {
        let to = SocketAddr::new(ip(address), port);
        let from = SocketAddr::new(ip(PEER[usize::from(to.is_ipv6())]), 4000);
        let packet = frame(Protocol::Tcp, from, to, &[0; 20]);
        assert_eq!(programs.run("wgn_from_peer", &packet[14..])?.0, verdict, "{to}");
    }
    let stranger = frame(Protocol::Tcp, "8.0.0.3:4000".parse()?, "203.0.113.5:80".parse()?, &[]);
    assert_eq!(programs.run("wgn_from_peer", &stranger[14..])?.0, DROP);
    Ok(())
}

#[test]
fn when_the_ports_run_out_only_new_flows_are_dropped_until_a_connection_closes() -> Result<()> {
    let mut programs = Programs::load()?;
    let server: SocketAddr = "203.0.113.5:443".parse()?;
    let mut send = |port: u16, is_reset: bool| {
        const FLAGS: usize = 14 + 20 + 13;
        let mut packet = frame(Protocol::Tcp, SocketAddr::new(ip(PEER[0]), port), server, &[]);
        packet[FLAGS] |= if is_reset { 0x04 } else { 0 };
        let (verdict, sent) = programs.run("wgn_to_ether", &packet).unwrap();
        source(&sent).filter(|_| verdict == PASS).map(|source| source.port())
    };
    let given: Vec<Option<u16>> = (1..=8500).map(|port| send(port, false)).collect();
    let ports: std::collections::BTreeSet<u16> = given.iter().flatten().copied().collect();
    assert_eq!(ports.len(), given.iter().flatten().count(), "no port is given twice");
    assert!(
        ports.len() > 7900 && ports.iter().all(|port| PORTS.contains(port)),
        "{} ports",
        ports.len()
    );

    for port in 1..=3000 {
        assert_eq!(send(port, true), given[usize::from(port) - 1]);
    }
    // More than were free, so they can only be the closed connections' ports.
    crate::eventually("ports to be reclaimed", || {
        Ok((9000..9200).all(|port| send(port, false).is_some()))
    })?;
    assert!(
        (3001..3500).all(|port| send(port, false) == given[usize::from(port) - 1]),
        "open flows keep theirs"
    );
    Ok(())
}
