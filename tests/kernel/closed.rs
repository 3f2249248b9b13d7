//! The kernel serves on while no wgnode runs. A start that cannot finish still takes access away.

use anyhow::Result;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::SERVER;

use crate::start;

#[test]
fn a_start_that_fails_revokes_what_it_can_read_and_replaces_no_key() -> Result<()> {
    let mut site = start(&peer("alice", ""))?;
    site.wgnode.reload("bob.yaml", &peer("bob", ""))?;
    let clients = [site.connect("alice")?, site.connect("bob")?];
    let access = || clients.each_ref().map(|client| client.pings(SERVER[0]));
    assert_eq!(access(), [true, true]);

    site.wgnode.daemon()?.kill()?;
    let manifest = std::fs::read_to_string(site.wgnode.manifests().join("vpn.yaml"))?;
    site.wgnode.write("vpn.yaml", "broken: [")?;
    site.wgnode.write("bob.yaml", &peer("bob", "disabled: true"))?;
    assert!(site.wgnode.start().is_err());
    assert_eq!(access(), [true, false]);

    site.wgnode.write("vpn.yaml", &manifest)?;
    std::fs::remove_dir_all(site.wgnode.state_dir())?;
    let error = format!("{:#}", site.wgnode.start().unwrap_err());
    assert!(error.contains("still has the server key: restore state.json"), "{error}");
    assert_eq!(access(), [true, false]);
    Ok(())
}
