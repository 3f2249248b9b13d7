//! `wgnode peer` against the folder of `wgnode up`.

use std::fs;

use anyhow::Result;
use wgnode_lab::client::{Client, setting};
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, SERVER, Site};

#[test]
fn peers_are_added_rotated_revoked_and_removed_through_the_folder_that_up_reads() -> Result<()> {
    let by_hand =
        site::network("") + &peer("desktop", "owner: Ada@example.com") + &peer("other", "");
    let site = Site::start(&format!("# The office.\n{by_hand}"))?;
    let run = |line: &str| site.wgnode.run(&format!("peer {line} -f manifests"));
    let connect = |config: &str| Client::connect(&site.host("client")?, config);
    let files = || anyhow::Ok(fs::read_dir(site.wgnode.manifests())?.count());

    let config = run("add laptop --owner ada@example.com --label floor=3 --ttl 30d")?;
    let (laptop, old, other) =
        (connect(&config)?, site.connect("desktop")?, site.connect("other")?);
    assert!(laptop.pings(SERVER[0]) && old.pings(SERVER[0]));
    let stored = fs::read_to_string(site.wgnode.state_dir().join("state.json"))?
        + &fs::read_to_string(site.wgnode.manifests().join("peer.default.laptop.yaml"))?;
    assert!(setting(&config, "PrivateKey").all(|key| !stored.contains(key)));
    assert!(run("add desktop").unwrap_err().to_string().contains("exists already"));
    assert!(
        run("add phone --save manifests/vpn.yaml")
            .unwrap_err()
            .to_string()
            .contains("remove it first")
    );
    assert_eq!(files()?, 2);

    let desktop = connect(&run("rotate desktop")?)?;
    assert!(desktop.pings(SERVER[0]) && !old.pings(SERVER[0]));
    assert!(run("revoke --owner ada@example.com")?.contains("had 2 peers"));
    assert!(!laptop.pings(SERVER[0]) && !desktop.pings(SERVER[0]) && other.pings(SERVER[0]));
    let listed = site.wgnode.json("peer list -f manifests")?["peers"].take();
    assert_eq!([0, 1, 2].map(|index| &listed[index]["status"]), ["disabled", "disabled", "ready"]);

    run("remove laptop")?;
    run("remove other")?;
    assert!(!other.pings(SERVER[0]) && files()? == 1);
    let left = fs::read_to_string(site.wgnode.manifests().join("vpn.yaml"))?;
    assert!(left.starts_with(&format!("# The office.\n{}", site::network(""))), "{left}");
    Ok(())
}
