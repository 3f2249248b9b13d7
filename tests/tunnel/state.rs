use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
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
