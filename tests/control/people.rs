//! `wgnode peer` against a cluster.

use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use wgnode_lab::client::setting;
use wgnode_lab::process::Daemon;

use crate::site::*;

#[test]
fn one_command_gives_a_working_config_and_another_ends_all_of_a_persons_devices() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, gateway) = site.serve(json!({}))?;
    objects.until_ready(NETWORK, "vpn")?;
    let config =
        site.wgnode("peer add laptop --owner ada@example.com --label team=dev --ttl 30d")?;
    let laptop = site.client(&config)?;
    assert!(laptop.pings(SERVER));
    let stored = json!([
        objects.list(PEER)?,
        objects.list("Secret")?.iter().map(entries).collect::<Vec<_>>()
    ]);
    assert!(!stored.to_string().contains(setting(&config, "PrivateKey").next().unwrap()));
    assert!(site.wgnode("peer add laptop").unwrap_err().to_string().contains("already exists"));
    assert!(laptop.pings(SERVER));

    // This peer's key was made in the cluster, and leaves it with the rotation.
    let old = site.connect("phone", json!({"owner": "Ada@example.com"}))?;
    let phone = site.client(&site.wgnode("peer rotate phone")?)?;
    assert!(phone.pings(SERVER) && !old.pings(SERVER));
    let other = site.client(&site.wgnode("peer add other --owner bo@example.com")?)?;
    let listed: Value =
        serde_json::from_str(&site.wgnode("peer list --owner ADA@example.com -o json")?)?;
    assert_eq!(
        [&listed["peers"][0]["labels"]["team"], &listed["peers"][1]["peer"]],
        ["dev", "default/phone"]
    );

    // A gateway that cannot apply it must not be reported as having done so.
    gateway.agent.signal(Signal::SIGSTOP)?;
    let error =
        site.wgnode("peer revoke --owner ada@example.com --timeout 1s").unwrap_err().to_string();
    assert!(
        error.contains("may still have access") && error.contains("one has not confirmed"),
        "{error}"
    );
    gateway.agent.signal(Signal::SIGCONT)?;
    assert!(site.wgnode("peer revoke --owner ada@example.com")?.contains("had 2 peers"));
    assert!(!laptop.pings(SERVER) && !phone.pings(SERVER) && other.pings(SERVER));
    assert!(
        site.wgnode("peer add tablet --owner ada@example.com")
            .unwrap_err()
            .to_string()
            .contains("is blocked")
    );
    site.wgnode("peer unblock ada@example.com")?;
    assert!(site.wgnode("peer add tablet --owner ada@example.com --qr")?.contains('▀'));

    site.wgnode("peer remove other")?;
    assert!(!other.pings(SERVER) && objects.find(PEER, "other")?.is_none());
    let revoked = &gateway.json("history other --event revoked")?["records"][0];
    assert!(text(&revoked["actor"]).starts_with("wgnode-peer:"), "{revoked}");
    Ok(())
}

#[test]
fn an_add_that_fails_halfway_leaves_no_peer() -> Outcome {
    let site = Site::new()?;
    let (objects, controller, _gateway) = site.serve(json!({}))?;
    objects.until_ready(NETWORK, "vpn")?;
    let full = Stdio::from(std::fs::File::create("/dev/full")?);
    let unprinted = site.wgnode_command("peer add laptop")?.stdout(full).output()?;
    assert!(String::from_utf8(unprinted.stderr)?.contains("printing the config"));
    assert!(objects.list(PEER)?.is_empty());

    controller.kill()?;
    let error = site.wgnode("peer add laptop --timeout 1s").unwrap_err().to_string();
    assert!(
        error.contains("the controller has not answered") && objects.list(PEER)?.is_empty(),
        "{error}"
    );
    let interrupted = Daemon::spawn("add", site.wgnode_command("peer add laptop")?)?;
    objects.until(PEER, "laptop", |_| true)?;
    assert!(!interrupted.terminate()?.success() && objects.list(PEER)?.is_empty());
    Ok(())
}
