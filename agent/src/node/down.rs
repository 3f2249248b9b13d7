//! `wgnode down`: removes wgnode from a node on which it is not running.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use super::datapath::{self, Pins};
use super::devices::Devices;
use super::lock::lock_namespace;
use super::topology::{self, Topology};

pub struct Removed {
    pub devices: usize,
    /// Whether there were pinned programs and maps to remove.
    pub programs: bool,
}

/// Removes everything that wgnode put on this node. The devices go first, so that no peer is served
/// without its policy.
pub async fn down(bpf_dir: &Path) -> Result<Removed> {
    let _lock = lock_namespace()?;
    let handle = topology::connect()?;
    let pins = Pins::existing(bpf_dir)?;
    let topology = Topology::read()?;
    let devices = Devices::new(handle.clone()).keep_only(&BTreeSet::new(), &topology).await?;
    super::return_routes::apply(&handle, &topology, &[]).await?;
    super::transit::remove(&handle, &topology).await?;
    super::floating::hold_only(&handle, &topology, &[]).await?;
    super::wireguard::remove_dead_sockets();
    let programs = pins.is_some();
    if let Some(pins) = pins {
        datapath::remove(pins, &handle).await?;
    }
    Ok(Removed { devices, programs })
}
