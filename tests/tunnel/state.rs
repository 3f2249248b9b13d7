use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::Result;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use wgnode_lab::client::setting;
use wgnode_lab::manifest::{key, peer, secret};
use wgnode_lab::site::{self, SERVER, Site};

use crate::{assert_says, complaint};

#[test]
fn keys_are_private_versioned_and_never_overwritten_when_damaged() -> Result<()> {
    let site = Site::start(&(site::network("") + &peer("alice", "")))?;
    let (wgnode, file) = (&site.wgnode, site.wgnode.state_dir().join("state.json"));
    let mode = |path| Ok::<_, std::io::Error>(fs::metadata(path)?.permissions().mode() & 0o777);
    assert_eq!((mode(wgnode.state_dir())?, mode(file.clone())?), (0o700, 0o600));
    let stored = fs::read_to_string(&file)?;
    assert_eq!(serde_json::from_str::<serde_json::Value>(&stored)?["version"], 1);
    let config = wgnode.config("alice")?;
    let private_key = setting(&config, "PrivateKey").next().unwrap();
    assert!(!wgnode.daemon()?.output().contains(private_key));

    // Another instance, in a network namespace and with a BPF folder of its own.
    let other = Site::new(&site::network(""))?;
    let mut second = other.wgnode.command("up -f manifests");
    second.env("WGNODE_STATE_DIR", wgnode.state_dir());
    assert_says(&complaint(second)?, &["state folder", "another wgnode uses it"]);

    wgnode.daemon()?.terminate()?;
    for (damaged, cause) in [
        (stored[..stored.len() / 2].to_owned(), "is damaged"),
        (stored.replace("\"version\": 1", "\"version\": 2"), "format version 2"),
    ] {
        fs::write(&file, &damaged)?;
        let said = complaint(wgnode.command("up -f manifests"))?;
        assert_says(&said, &["state.json", cause]);
        assert!(!said.contains(private_key));
        assert_eq!(fs::read_to_string(&file)?, damaged);
    }
    Ok(())
}

#[test]
fn a_secret_that_leaves_the_manifests_is_not_replaced() -> Result<()> {
    let secrets = secret("vpn", &format!("privateKey: {}", key("server")))
        + &secret("alice-peer", &format!("privateKey: {}", key("alice")));
    let mut site = Site::new(&(site::network("") + &peer("alice", "")))?;
    site.wgnode.write("secrets.yaml", &secrets)?;
    site.wgnode.start()?;
    let config = site.wgnode.config("alice")?;
    assert_eq!(setting(&config, "PrivateKey").collect::<Vec<_>>(), [key("alice")]);

    site.wgnode.daemon()?.terminate()?;
    site.wgnode.run("down")?;
    fs::remove_file(site.wgnode.manifests().join("secrets.yaml"))?;
    site.wgnode.start()?;
    assert_says(
        &site.wgnode.daemon()?.output(),
        &["Wireguard default/vpn", "Secret vpn", "missing"],
    );
    assert_eq!(site.wgnode.config("alice")?, config);
    assert!(site.connect("alice")?.pings(SERVER[0]));
    Ok(())
}

#[test]
fn the_userspace_device_listens_after_each_of_many_new_server_keys() -> Result<()> {
    let site =
        Site::start(&(site::network("useWgUserspaceImplementation: true") + &peer("alice", "")))?;
    for round in 0..15 {
        site.wgnode.reload("key.yaml", &secret("vpn", &format!("privateKey: {}", key(round))))?;
    }
    assert!(!site.wgnode.daemon()?.output().contains("ERROR"));
    assert!(site.connect("alice")?.pings(SERVER[0]));
    Ok(())
}

/// The file is as the first release wrote it. It must open whole in every later one.
#[test]
fn a_state_folder_of_format_1_opens_whole() -> Result<()> {
    let mut site = Site::new(&(site::network("") + &peer("alice", "") + &peer("bob", "")))?;
    let stored = include_str!("state-1.json");
    fs::create_dir(site.wgnode.state_dir())?;
    fs::write(site.wgnode.state_dir().join("state.json"), stored)?;
    site.wgnode.start()?;
    let stored: serde_json::Value = serde_json::from_str(stored)?;
    for name in ["alice", "bob"] {
        assert_eq!(site.wgnode.config(name)?, stored["peers"][format!("default/{name}")]["config"]);
    }
    assert!(site.connect("bob")?.pings(SERVER[0]));
    Ok(())
}

#[test]
fn a_kill_at_any_moment_loses_no_key_that_was_handed_out() -> Result<()> {
    let mut site = Site::start(&(site::network("") + &peer("p0", "")))?;
    let (mut random, mut configs) = (fastrand::Rng::with_seed(5), vec![site.wgnode.config("p0")?]);
    // A start takes an emulated kernel seconds.
    let rounds =
        if wgnode_lab::wait::scaled(Duration::from_secs(1)).as_secs() > 1 { 1 } else { 12 };
    for round in 1..=rounds {
        site.wgnode.write(&format!("{round}.yaml"), &peer(&format!("p{round}"), ""))?;
        // The file is read between 150 and 300 ms from now.
        std::thread::sleep(Duration::from_millis(random.u64(140..320)));
        site.wgnode.daemon()?.kill()?;
        let early = site.wgnode.config(&format!("p{round}"));
        site.wgnode.start()?;
        configs.push(early.or_else(|_| site.wgnode.config(&format!("p{round}")))?);
        for (number, config) in configs.iter().enumerate() {
            assert_eq!(site.wgnode.config(&format!("p{number}"))?, *config);
        }
    }
    Ok(())
}

#[test]
fn a_full_disk_and_a_half_written_manifest_change_nothing_and_say_so() -> Result<()> {
    let manifest = site::network("") + &peer("alice", "");
    let mut site = Site::new(&manifest)?;
    let disk = site.wgnode.state_dir();
    fs::create_dir(&disk)?;
    mount(Some("tmpfs"), &disk, Some("tmpfs"), MsFlags::empty(), Some("size=64k"))?;
    let mut scenario = || {
        site.wgnode.start()?;
        let (alice, before, daemon) =
            (site.connect("alice")?, fs::read(disk.join("state.json"))?, site.wgnode.daemon()?);
        site.wgnode.write("vpn.yaml", &manifest[..manifest.len() - 9])?;
        daemon.wait_for("what was last read from there stays in force", Duration::from_secs(30))?;

        assert!(fs::write(disk.join("ballast"), [0; 1 << 16]).is_err());
        site.wgnode.write("vpn.yaml", &(manifest.clone() + &peer("bob", "")))?;
        daemon.wait_for("state.json: No space left on device", Duration::from_secs(30))?;
        assert!(
            fs::read(disk.join("state.json"))? == before
                && site.wgnode.config("bob").is_err()
                && alice.pings(SERVER[0])
        );

        fs::remove_file(disk.join("ballast"))?;
        daemon.wait_for("2 peers", Duration::from_secs(30))?;
        assert!(site.connect("bob")?.pings(SERVER[0]));
        Ok(())
    };
    let outcome = scenario();
    umount2(&disk, MntFlags::MNT_DETACH)?;
    outcome
}
