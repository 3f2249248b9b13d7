//! Manifests that change while clients are connected, and `down`.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::client::{Client, setting};
use wgnode_lab::manifest::{self, key, peer, secret};
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::traffic::Probe;
use wgnode_lab::wait;

use crate::{assert_says, error_output, network_state};

#[test]
fn peers_come_and_go_while_another_loses_nothing() -> Result<()> {
    let site = Site::start(&(site::network("") + &peer("alice", "")))?;
    let has_kernel_wireguard = site.server.run("ip link add probe type wireguard").is_ok();
    let expected =
        if has_kernel_wireguard { "(kernel WireGuard)" } else { "(userspace WireGuard)" };
    assert_says(
        &site.wgnode.daemon()?.output(),
        &["ready: default/vpn", expected, "51820", "1 peer"],
    );
    let alice = site.connect("alice")?;
    let probe = Probe::start(alice.host(), SERVER[0])?;
    let (handshake, device) = (alice.last_handshake()?, site.wgnode.device()?);

    let bob_with = |fields: &str| {
        peer("bob", fields) + &secret("bob-peer", &format!("presharedKey: {}", key("psk")))
    };
    site.wgnode.reload("bob.yaml", &bob_with(""))?;
    let config = site.wgnode.config("bob")?;
    assert_eq!(setting(&config, "PresharedKey").collect::<Vec<_>>(), [key("psk")]);
    let bob = site.connect("bob")?;
    assert!(bob.pings(SERVER[0]));

    site.wgnode.reload("bob.yaml", &bob_with("disabled: true"))?;
    assert!(!bob.pings(SERVER[0]));
    site.wgnode.reload("bob.yaml", "# nobody")?;
    site.wgnode.reload("bob.yaml", &bob_with(""))?;
    assert_eq!(
        site.wgnode.config("bob")?,
        config,
        "a peer that returns has its key and address again"
    );

    // An address outside the pool gets a route of its own, and the old one stops working.
    bob.configure(&config)?;
    assert!(bob.pings(SERVER[0]));
    site.wgnode.reload("bob.yaml", &bob_with("address: 10.77.0.5"))?;
    assert!(!bob.pings(SERVER[0]));
    assert!(site.connect("bob")?.pings(SERVER[0]));
    site.wgnode.reload("bob.yaml", &bob_with("expiresAt: '2020-01-01T00:00:00Z'"))?;
    assert!(!site.gateway.run("ip route")?.contains("10.77.0.5"));
    assert!(!site.connect("bob")?.pings(SERVER[0]));

    assert_eq!(probe.finish()?.lost, 0);
    assert_eq!((alice.last_handshake()?, site.wgnode.device()?), (handshake, device));
    Ok(())
}

#[test]
fn a_bad_edit_leaves_the_last_good_state_running() -> Result<()> {
    let good = site::network("") + &peer("alice", "");
    let site = Site::start(&good)?;
    let alice = site.connect("alice")?;
    let probe = Probe::start(alice.host(), SERVER[0])?;
    for (edit, cause) in [
        (format!("{good}  broken: [\n"), "line"),
        (String::new(), "the file is empty"),
        (site::network("mtu: wide") + &peer("alice", ""), "spec.mtu"),
    ] {
        site.wgnode.reload("vpn.yaml", &edit)?;
        assert_says(&site.wgnode.daemon()?.output(), &["ERROR", "vpn.yaml", cause]);
        probe.advance(10)?;
    }
    // Peers can still be added to a network whose own edit was refused.
    site.wgnode.reload("bob.yaml", &peer("bob", ""))?;
    assert!(site.connect("bob")?.pings(SERVER[0]));

    // A new network that would capture the node's own subnet is refused, and harms no other.
    site.wgnode.reload("other.yaml", &manifest::network("other", "peerCIDR: 192.0.2.0/25"))?;
    assert_says(
        &site.wgnode.daemon()?.output(),
        &["default/other", "spec.peerCIDR", "overlaps 192.0.2.1/32"],
    );
    // `plan` gets the node's addresses from the running instance, and comes to the same result.
    assert_says(
        &error_output(site.wgnode.command("plan -f manifests"))?,
        &["other.yaml", "spec.peerCIDR", "overlaps 192.0.2.1/32"],
    );
    assert_eq!(probe.finish()?.lost, 0);
    Ok(())
}

#[test]
fn down_removes_all_but_the_keys() -> Result<()> {
    let mut site =
        Site::new(&(site::network("useWgUserspaceImplementation: false") + &peer("alice", "")))?;
    // Links take a moment to report their carrier.
    let before = wait::until("the links", Duration::from_secs(10), || {
        Ok(Some(network_state(&site.gateway)?).filter(|state| !state.contains("DOWN")))
    })?;
    site.wgnode.start()?;
    let config = site.wgnode.config("alice")?;
    assert_says(&error_output(site.wgnode.command("down"))?, &["another wgnode is running"]);
    assert!(site.wgnode.daemon()?.terminate()?.success());

    site.wgnode.run("down")?;
    assert_eq!(network_state(&site.gateway)?, before);
    assert!(!site.wgnode.bpf_dir().exists());
    assert_says(&site.wgnode.run("down")?, &["removed 0 devices"]);

    // The old config connects, here to the userspace device, which a spec can ask for on any kernel.
    site.wgnode.write(
        "vpn.yaml",
        &(site::network("useWgUserspaceImplementation: true") + &peer("alice", "")),
    )?;
    site.wgnode.start()?;
    assert_says(&site.wgnode.daemon()?.output(), &["ready", "userspace"]);
    assert!(Client::connect(&site.host("alice")?, &config)?.pings(SERVER[0]));

    // No other test may use this network name: all namespaces share /var/run/wireguard.
    site.wgnode
        .reload("vpn.yaml", &manifest::network("killed", "useWgUserspaceImplementation: true"))?;
    let socket =
        std::path::PathBuf::from(format!("/var/run/wireguard/{}.sock", site.wgnode.device()?.0));
    assert_eq!(
        socket.metadata()?.permissions().mode() & 0o077,
        0,
        "the socket reveals the private key"
    );
    site.wgnode.daemon()?.kill()?;
    site.wgnode.run("down")?;
    assert!(!socket.exists());
    Ok(())
}
