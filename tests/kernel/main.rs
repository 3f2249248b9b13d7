//! The kernel's WireGuard. On a kernel that has none, these fail.

mod closed;
mod names;
mod upgrade;

use std::collections::BTreeSet;

use anyhow::Result;
use wgnode_lab::client::Client;
use wgnode_lab::manifest::{self, key, peer, secret};
use wgnode_lab::site::{ENDPOINT, SERVER, Site};
use wgnode_lab::traffic::{Probe, Transfer};

fn start(peers: &str) -> Result<Site> {
    let fields =
        format!("externalAddress: {ENDPOINT}, peerCIDR: 10.8.0.0/16, peerCIDRv6: 'fd00:8::/64'");
    let site = Site::start(&(manifest::network("vpn", &fields) + peers))?;
    assert!(site.wgnode.daemon()?.output().contains("(kernel WireGuard)"));
    Ok(site)
}

/// The fields of one line of `wg show DEVICE WHAT` for each peer.
fn show(site: &Site, what: &str) -> Result<BTreeSet<Vec<String>>> {
    let shown = site.gateway.run(&format!("wg show {} {what}", site.wgnode.device()?.0))?;
    Ok(shown.lines().map(|line| line.split_whitespace().map(str::to_owned).collect()).collect())
}

/// WireGuard itself makes a new handshake every two minutes, which a busy machine may reach.
fn assert_no_extra_handshake(client: &Client, first: u64) -> Result<()> {
    let apart = client.last_handshake()? - first;
    assert!(apart == 0 || apart >= 119, "a new handshake came {apart} s after the first");
    Ok(())
}

fn address(block: usize, number: usize) -> String {
    format!("10.8.{}.{}", block + number / 200, 1 + number % 200)
}

fn many_peers(size: usize, block: usize) -> String {
    let one = |n| {
        peer(
            &format!("p{n}"),
            &format!(
                "publicKey: {}, address: {}, addressV6: 'fd00:8::1:{n}'",
                key(n),
                address(block, n)
            ),
        )
    };
    (0..size).map(one).collect()
}

fn assert_has_many_peers(site: &Site, size: usize, block: usize) -> Result<()> {
    let mut shown = show(site, "allowed-ips")?;
    shown.retain(|line| !line.contains(&"10.8.0.2/32".to_owned()));
    let shown: BTreeSet<BTreeSet<String>> = shown.into_iter().map(BTreeSet::from_iter).collect();
    let expected = (0..size).map(|n| {
        BTreeSet::from([key(n), format!("{}/32", address(block, n)), format!("fd00:8::1:{n}/128")])
    });
    let expected: BTreeSet<_> = expected.collect();
    assert!(
        shown == expected,
        "the first difference: {:?}",
        shown.symmetric_difference(&expected).next()
    );
    Ok(())
}

#[test]
fn a_bystander_loses_nothing_while_1000_peers_are_added_changed_and_removed() -> Result<()> {
    let site = start(&peer("alice", ""))?;
    let (alice, device) = (site.connect("alice")?, site.wgnode.device()?);
    let probe = Probe::start(alice.host(), SERVER[0])?;
    let handshake = alice.last_handshake()?;

    site.wgnode.reload("peers.yaml", &many_peers(1000, 10))?;
    assert_has_many_peers(&site, 1000, 10)?;
    // Each moves to an address that another has just left, and every tenth gets a preshared key.
    let preshared: String = (0..100)
        .map(|n| secret(&format!("p{}-peer", 10 * n), &format!("presharedKey: {}", key("psk"))))
        .collect();
    site.wgnode.reload("peers.yaml", &(many_peers(1000, 11) + &preshared))?;
    assert_has_many_peers(&site, 1000, 11)?;
    assert_eq!(
        show(&site, "preshared-keys")?.iter().filter(|line| line[1] == key("psk")).count(),
        100
    );
    site.wgnode.reload("peers.yaml", "# nobody")?;
    assert_has_many_peers(&site, 0, 0)?;

    let tally = probe.finish()?;
    println!("{tally:?}");
    assert_eq!(tally.lost, 0);
    assert_no_extra_handshake(&alice, handshake)?;
    assert_eq!(site.wgnode.device()?, device);
    let log = site.wgnode.daemon()?.output();
    for diff in [
        "1000 added, 0 changed, 0 removed",
        "0 added, 1000 changed, 0 removed",
        "0 added, 0 changed, 1000 removed",
    ] {
        assert!(log.contains(&format!("peers: {diff} network=")), "{diff} is not in:\n{log}");
    }
    Ok(())
}

#[test]
fn killing_and_restarting_wgnode_loses_no_packet() -> Result<()> {
    // This key is not clamped, so it differs from what the kernel reads back. Writing it again
    // after a restart would end every session.
    let server_key = secret("vpn", &format!("privateKey: {}8=", "/".repeat(42)));
    let mut site = start(
        &(peer("alice", "egressNetworkPolicies: [{action: Accept, to: {port: 7}}]") + &server_key),
    )?;
    site.watch_forwarding()?;
    let (alice, device) = (site.connect("alice")?, site.wgnode.device()?);
    let probe = Probe::start(alice.host(), SERVER[0])?;
    let stream = wgnode_lab::traffic::tcp(alice.host(), (SERVER[0], 7))?;
    let handshake = alice.last_handshake()?;

    for is_killed in [true, false] {
        probe.advance(100)?;
        if is_killed {
            site.wgnode.daemon()?.kill()?
        } else {
            assert!(site.wgnode.daemon()?.terminate()?.success())
        }
        // With no agent, offloads expire, new flows still open, and policy still holds.
        probe.advance(300)?;
        let transfer = Transfer::gentle(alice.host(), SERVER[1])?;
        transfer.advance(100_000)?;
        transfer.finish()?;
        assert!(!alice.pings(SERVER[0]));
        site.wgnode.start()?;
        assert!(
            !site.wgnode.daemon()?.output().contains("peers:"),
            "a restart writes nothing to the device"
        );
        wgnode_lab::traffic::echo(&stream)?;
    }
    assert_eq!(probe.finish()?.lost, 0);
    assert_no_extra_handshake(&alice, handshake)?;
    assert_eq!(site.wgnode.device()?, device);
    Ok(())
}

#[test]
fn a_device_with_5000_peers_reads_back_right() -> Result<()> {
    let mut site = start(&many_peers(5000, 10))?;
    assert_has_many_peers(&site, 5000, 10)?;

    // The restarted agent must write only the three peers that `wg set` has changed.
    site.wgnode.daemon()?.kill()?;
    let device = site.wgnode.device()?.0;
    let many: Vec<String> =
        (0..400).map(|n| format!("172.16.{}.{}/32", n / 200, n % 200)).collect();
    site.gateway.run(&format!(
        "wg set {device} peer {} remove peer {} peer {} allowed-ips {}",
        key(7),
        key("intruder"),
        key(4000),
        many.join(",")
    ))?;
    site.wgnode.start()?;
    let log = site.wgnode.daemon()?.output();
    assert!(log.contains("peers: 1 added, 1 changed, 1 removed network="), "{log}");
    assert_has_many_peers(&site, 5000, 10)
}
