//! Keys and the state folder, under key rotation, SIGKILL and a full disk.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use wgnode_lab::disk::SmallDisk;
use wgnode_lab::manifest::{key, peer, secret};
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_tests::eventually;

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

#[test]
fn a_kill_at_any_moment_loses_no_key_that_was_handed_out() -> Result<()> {
    let mut site = Site::start(&(site::network("") + &peer("p0", "")))?;
    let (mut random, mut configs) = (fastrand::Rng::with_seed(5), vec![site.wgnode.config("p0")?]);
    // In an emulated kernel each start takes seconds, so one round must do.
    let rounds =
        if wgnode_lab::wait::scaled(Duration::from_secs(1)).as_secs() > 1 { 1 } else { 12 };
    for round in 1..=rounds {
        site.wgnode.write(&format!("{round}.yaml"), &peer(&format!("p{round}"), ""))?;
        // wgnode reads the file between 150 and 300 ms from now, so the kill lands around the write.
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
fn a_full_disk_and_a_half_written_manifest_delay_new_access_and_no_revocation() -> Result<()> {
    let manifest = site::network("") + &peer("alice", "");
    let mut site = Site::new(&manifest)?;
    site.wgnode.write("carol.yaml", &peer("carol", ""))?;
    let disk = site.wgnode.state_dir();
    let _mount = SmallDisk::mount(&disk)?;
    site.wgnode.start()?;
    let (alice, carol) = (site.connect("alice")?, site.connect("carol")?);
    let (before, daemon) = (fs::read(disk.join("state.json"))?, site.wgnode.daemon()?);
    site.wgnode.write("vpn.yaml", &manifest[..manifest.len() - 9])?;
    daemon.wait_for("what was last read from there stays in force", Duration::from_secs(30))?;

    assert!(fs::write(disk.join("ballast"), vec![0; 2 << 20]).is_err() && carol.pings(SERVER[0]));
    site.wgnode.write("carol.yaml", &peer("bob", ""))?;
    daemon.wait_for("state.json: No space left on device", Duration::from_secs(30))?;
    assert!(fs::read(disk.join("state.json"))? == before && site.wgnode.config("bob").is_err());
    assert_eq!([&alice, &carol].map(|client| client.pings(SERVER[0])), [true, false]);

    fs::remove_file(disk.join("ballast"))?;
    daemon.wait_for("reloaded: ", Duration::from_secs(30))?;
    eventually("bob's config", || Ok(site.wgnode.config("bob").is_ok()))?;
    assert!(site.connect("bob")?.pings(SERVER[0]));
    Ok(())
}

#[test]
fn a_state_folder_that_is_removed_comes_back_with_the_same_keys() -> Result<()> {
    let mut site = Site::start(&(site::network("") + &peer("alice", "")))?;
    let config = site.wgnode.config("alice")?;
    fs::remove_dir_all(site.wgnode.state_dir())?;
    let restored = "state.json was removed or changed, and is restored";
    site.wgnode.daemon()?.wait_for(restored, Duration::from_secs(30))?;
    eventually("the control socket", || Ok(site.wgnode.json("status")?["gateways"].is_array()))?;
    site.wgnode.restart("")?;
    assert_eq!(site.wgnode.config("alice")?, config);
    Ok(())
}
