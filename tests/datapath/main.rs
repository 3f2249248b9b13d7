//! The shipped eBPF programs in a real kernel, with real sockets at both ends of a real tunnel.

mod attach;
mod direct;
mod maps;
mod nat;
mod packets;
mod policy;
mod topologies;
mod uplinks;

use std::time::Duration;

use wgnode_lab::client::Client;
use wgnode_lab::manifest::peer;
use wgnode_lab::site::{self, Site};

const SOON: Duration = Duration::from_secs(15);

/// A gateway that drops conntrack-INVALID packets, with the peer `alice` connected.
fn site_with_alice() -> anyhow::Result<(Site, Client)> {
    let site = Site::start(&(site::network("") + &peer("alice", "")))?;
    site.watch_forwarding()?;
    let alice = site.connect("alice")?;
    Ok((site, alice))
}

fn eventually(what: &str, mut holds: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    wgnode_lab::wait::until(what, SOON, || Ok(holds()?.then_some(())))
}
