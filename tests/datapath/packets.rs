//! Single packets through the committed programs.

use std::net::SocketAddr;

use anyhow::Result;
use etherparse::PacketBuilder;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRng, TestRunner};
use wgnode_tests::programs::*;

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
    let programs = Programs::load(&["wgn_to_ether", "wgn_from_ether"])?;
    let run = |name, packet: &[u8]| programs.run(name, packet).unwrap();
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

    // A truncated or corrupted packet is translated or dropped. It never leaves with the peer's
    // address.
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
    let programs = Programs::load(&["wgn_from_peer"])?;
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
fn a_syns_segment_size_is_lowered_wherever_its_option_stands_and_never_raised() -> Result<()> {
    let programs = Programs::load(&["wgn_from_peer"])?;
    for (before, size, after) in [
        (&[][..], 1460u16, 1380u16),
        (&[1], 1460, 1380),
        (&[3, 3, 7, 4, 2], 9000, 1380),
        (&[], 1200, 1200),
        (&[0], 1460, 1460),
    ] {
        let syn = |size: u16| {
            let (options, mut bytes) =
                ([before, &[2, 4], &size.to_be_bytes()].concat(), Vec::new());
            let builder = PacketBuilder::ipv4([8, 0, 0, 2], [203, 0, 113, 5], 64)
                .tcp(4000, 80, 1, 1000)
                .syn();
            builder.options_raw(&options).unwrap().write(&mut bytes, &[]).unwrap();
            bytes
        };
        assert_eq!(
            programs.run("wgn_from_peer", &syn(size))?,
            (PASS, syn(after)),
            "after {before:?}"
        );
    }
    Ok(())
}
