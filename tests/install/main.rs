//! The binary that `cargo install --git` made, with a stock toolchain and outside the checkout.

use anyhow::Result;
use wgnode_lab::paths;
use wgnode_lab::site::{GATEWAY, SERVER, Site};
use wgnode_lab::traffic;

#[test]
fn the_installed_binary_serves_the_example_manifest() -> Result<()> {
    assert!(
        !paths::wgnode()?.starts_with(paths::target()),
        "run this with `cargo xtask test install`"
    );
    let site = Site::start(include_str!("../../deploy/examples/vpn.yaml"))?;
    let laptop = site.connect("laptop")?;
    assert_eq!(traffic::seen_over_tcp(laptop.host(), SERVER[0])?.ip(), GATEWAY[0]);
    Ok(())
}
