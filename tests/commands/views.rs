//! `status`, `flows`, `drops`, `trace`, `plan`, `config` and `bundle`, against a running gateway.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use wgnode_lab::client::{Client, key_pair, setting};
use wgnode_lab::manifest::{self, key, peer, peer_of, secret};
use wgnode_lab::process::{self, Daemon};
use wgnode_lab::site::{self, ENDPOINT, GATEWAY, SERVER, Site};
use wgnode_lab::traffic::{ECHO, Probe, exchange, udp};
use wgnode_tests::until_direct;

const PATIENCE: Duration = Duration::from_secs(20);

#[test]
fn status_flows_and_drops_show_each_peer_by_name_as_it_knows_itself() -> Result<()> {
    let rules = "egressNetworkPolicies: [{action: Accept, to: {port: 7}}]";
    let second = manifest::network("zoo", &format!("externalAddress: {ENDPOINT}"))
        + &peer_of("zoo", "bob", rules);
    let site = Site::start(
        &(site::network("") + &peer("alice", "") + &peer("former", "disabled: true") + &second),
    )?;
    let (wgnode, bob) = (&site.wgnode, site.connect("bob")?);
    let socket = udp(bob.host(), 4000, (SERVER[0], ECHO))?;
    until_direct(&site, 4000, || Ok(exchange(&socket, b"x").map(drop)?))?;
    let flow = &wgnode.json("flows bob")?["flows"][0];
    assert_eq!(
        [&flow["peer"], &flow["source"], &flow["destination"], &flow["state"]],
        ["default/bob", "10.8.0.2:4000", "192.0.2.2:7", "open"]
    );
    assert_eq!(wgnode.run("flows alice")?, "no flows\n");
    // The maps know Bob only by his network's alias.
    assert_eq!(wgnode.json("trace bob 192.0.2.2:7")?["source"], "192.0.2.1");

    let follower = Daemon::spawn("drops", wgnode.command("drops"))?;
    follower.wait_for("following new drops", PATIENCE)?;
    assert!(!bob.pings(SERVER[0]));
    follower.wait_for(
        "default/bob  policy x1  icmp 10.8.0.2 > 192.0.2.2: the peer's egress policy rejects it",
        PATIENCE,
    )?;
    assert_eq!(wgnode.json("drops bob --once")?["drops"][0]["count"], 1);

    let gateway = &wgnode.json("status")?["gateways"][0];
    let (first, bobs) = (&gateway["networks"][0], &gateway["networks"][1]["peers"][0]);
    assert_eq!(
        [&first["peers"][0]["state"], &first["peers"][1]["state"], &bobs["state"]],
        ["idle", "disabled", "connected"]
    );
    assert_eq!((&bobs["drops"], &first["drift"]), (&json!({"policy": 1}), &json!([])));
    assert!(
        bobs["receivedBytes"].as_u64() > Some(0)
            && bobs["endpoint"].to_string().contains("198.51.100."),
        "{bobs}"
    );
    let table = wgnode.run("status")?;
    assert!(
        table.contains("Alias     250.0.0.0/24")
            && table.contains("1 policy")
            && table.contains("attached: "),
        "{table}"
    );

    let _probe = Probe::start(bob.host(), SERVER[0])?;
    Daemon::spawn("status", wgnode.command("status bob --watch"))?.wait_for("kb/s", PATIENCE)?;
    assert!(
        wgnode
            .run("status nobody")
            .unwrap_err()
            .to_string()
            .contains("there is no peer \"nobody\"")
    );
    Ok(())
}

#[test]
fn trace_names_what_stops_a_packet_and_real_packets_agree() -> Result<()> {
    let other =
        manifest::network("other", &format!("externalAddress: {ENDPOINT}, peerCIDR: 10.9.0.0/24"))
            + &peer_of("other", "carl", "");
    let site = Site::start(
        &(site::network("masquerade: {exclude: ['2001:db8::/64']}")
            + &peer("alice", "")
            + &peer("bob", "")
            + &other),
    )?;
    site.server.run(&format!("ip route add fd00:8::/64 via {}", GATEWAY[1]))?;
    let clients = [site.connect("alice")?, site.connect("bob")?, site.connect("carl")?];
    assert!(clients.iter().all(|client| client.pings(SERVER[0])));
    for (to, reason, source) in [
        ("192.0.2.2", None, Some("192.0.2.1")),
        ("2001:db8::2", None, Some("fd00:8::2")),
        ("10.8.0.3", None, Some("10.8.0.2")),
        ("10.8.0.1", None, Some("10.8.0.2")),
        ("10.9.0.2", Some("other_network"), None),
        ("203.0.113.1", Some("no_route"), None),
    ] {
        let trace = site.wgnode.json(&format!("trace alice {to}"))?;
        assert_eq!(
            (trace["reason"].as_str(), trace["source"].as_str()),
            (reason, source),
            "{trace}"
        );
        let exits_with_0 = site.wgnode.run(&format!("trace alice {to}")).is_ok();
        assert_eq!([clients[0].pings(to), exits_with_0], [reason.is_none(); 2], "{to}");
    }
    // Another network's gateway address is closed by an entry in the map of ranges.
    assert_eq!(site.wgnode.json("trace alice 10.9.0.1")?["reason"], "closed_address");
    Ok(())
}

#[test]
fn plan_prints_what_would_change_and_changes_nothing() -> Result<()> {
    let site = Site::start(&(site::network("") + &peer("alice", "") + &peer("bob", "")))?;
    assert_eq!(site.wgnode.run("plan -f manifests")?, "no changes\n");
    let mut no_cluster = site.wgnode.command("plan -f manifests --cluster");
    let no_cluster = no_cluster.env("KUBECONFIG", "missing").output()?;
    assert!(!no_cluster.status.success() && no_cluster.stdout.is_empty(), "{no_cluster:?}");
    let (next, state) = (
        site.wgnode.manifests().with_file_name("next.yaml"),
        site.wgnode.state_dir().join("state.json"),
    );
    let before = std::fs::read(&state)?;
    std::fs::write(
        &next,
        site::network("peerIsolation: true")
            + &peer("alice", "uploadSpeed: {config: 2}")
            + &peer("carl", "address: 10.8.0.9"),
    )?;
    assert_eq!(
        site.wgnode.run("plan -f next.yaml")?,
        "~ Wireguard default/vpn\n    peerIsolation: (none) -> true\n\
         ~ WireguardPeer default/alice\n    uploadSpeed: (none) -> 2000 kb/s\n\
         - WireguardPeer default/bob\n\
         + WireguardPeer default/carl\n    addresses: 10.8.0.9, fd00:8::3\n    network: vpn\n4 changes\n"
    );
    std::fs::write(&next, site::network("") + &peer("alice", "adress: 10.8.0.7"))?;
    let said = site.wgnode.run("plan -f next.yaml").unwrap_err().to_string();
    assert!(said.contains("next.yaml: WireguardPeer default/alice: spec.adress: unknown field: did you mean address? (line 10)"), "{said}");
    assert!(std::fs::read(&state)? == before);
    Ok(())
}

#[test]
fn config_saves_draws_and_leaves_a_place_for_a_key_that_only_the_client_has() -> Result<()> {
    let (private, public) = key_pair()?;
    let site = Site::start(
        &(site::network("") + &peer("alice", "") + &peer("own", &format!("publicKey: {public}"))),
    )?;
    let (wgnode, file) = (&site.wgnode, site.wgnode.manifests().with_file_name("alice.conf"));
    let filled = wgnode.config("own")?.replace("<your private key>", &private);
    assert!(Client::connect(&site.host("own")?, &filled)?.pings(SERVER[0]));

    wgnode.run("config alice --save alice.conf")?;
    assert_eq!(
        (std::fs::read_to_string(&file)?, file.metadata()?.permissions().mode() & 0o777),
        (wgnode.config("alice")?, 0o600)
    );
    assert!(wgnode.run("config own --save alice.conf").is_err(), "that would lose a key");

    // Each character draws two modules of the QR code, one above the other.
    let drawn = wgnode.run("config alice --qr")?.replace("\x1b[30;107m", "").replace("\x1b[0m", "");
    let rows: Vec<Vec<bool>> = drawn
        .lines()
        .flat_map(|line| ["█▀", "█▄"].map(|dark| line.chars().map(|c| dark.contains(c)).collect()))
        .collect();
    let mut image =
        rqrr::PreparedImage::prepare_from_bitmap(4 * rows[0].len(), 4 * rows.len(), |x, y| {
            rows[y / 4][x / 4]
        });
    assert_eq!(image.detect_grids()[0].decode()?.1, wgnode.config("alice")?);
    Ok(())
}

#[test]
fn no_command_and_no_bundle_shows_a_secret() -> Result<()> {
    let secrets = secret("vpn", &format!("privateKey: {}", key("server")))
        + &secret("alice-peer", &format!("presharedKey: {}", key("shared")));
    let mut site = Site::new(&(site::network("") + &peer("alice", "") + &secrets))?;
    site.wgnode.flags = "--log-format json".to_owned();
    site.wgnode.start()?;
    assert!(site.connect("alice")?.pings(SERVER[0]));
    site.wgnode.run("bundle report.tar.gz")?;
    let archive = site.wgnode.manifests().with_file_name("report.tar.gz");
    let mut shown = process::run(Command::new("tar").arg("-xzOf").arg(&archive))?;
    assert!(
        ["default/alice", "1 added", "net/ipv4/ip_forward = 1", "\"check\""]
            .iter()
            .all(|part| shown.contains(part)),
        "{shown}"
    );
    for command in [
        "status",
        "flows",
        "drops --once",
        "doctor --peer alice",
        "trace alice 192.0.2.2:80",
        "plan -f manifests",
    ] {
        shown += &site.wgnode.json(command)?.to_string();
    }
    let (log, config) = (site.wgnode.daemon()?.output(), site.wgnode.config("alice")?);
    assert!(
        log.lines()
            .filter(|line| !line.starts_with("ready"))
            .all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()),
        "{log}"
    );
    // WireGuard clamps the first and the last bits of a private key, so only the middle is compared.
    for secret in
        setting(&config, "PrivateKey").map(str::to_owned).chain([key("server"), key("shared")])
    {
        assert!(!shown.contains(&secret[4..36]) && !log.contains(&secret[4..36]));
    }
    Ok(())
}

#[test]
fn nothing_untrue_is_shown_of_a_peer_with_its_own_key_or_of_a_disabled_one() -> Result<()> {
    let own = peer("own", &format!("publicKey: '{}'", wgnode_lab::manifest::key("own")));
    let site = Site::start(&(site::network("") + &own + &peer("alice", "disabled: true")))?;
    let refusal = site.wgnode.run("config own --qr").unwrap_err();
    assert!(format!("{refusal:#}").contains("only the client has the private key"));
    assert!(site.wgnode.run("status own")?.contains("never"));
    assert!(!site.wgnode.run("status alice")?.contains("never"));
    Ok(())
}
