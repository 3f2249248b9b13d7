//! `wgnode down`, and the lock that keeps it and a second instance off a node that is being served.

use std::collections::BTreeSet;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::datapath::{self, Pins};
use super::devices::Devices;
use super::topology::{self, Topology};

pub struct Removed {
    pub devices: usize,
    /// Whether the BPF folder was there.
    pub programs: bool,
}

/// Two instances would remove each other's devices. An abstract socket's name belongs to the network
/// namespace, and is free again however its process ends.
pub fn lock_namespace() -> Result<UnixDatagram> {
    match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name("wgnode")?) {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            bail!("another wgnode is running in this network namespace: stop it first")
        }
        result => result.context("locking the network namespace"),
    }
}

/// Removes all that wgnode put on this node. The devices go first, so that no peer is served without
/// its policy.
pub async fn down(bpf_dir: &Path) -> Result<Removed> {
    let _lock = lock_namespace()?;
    let handle = topology::connect()?;
    let pins = Pins::existing(bpf_dir)?;
    let topology = Topology::read(&handle).await?;
    let devices = Devices::new(handle.clone()).keep_only(&BTreeSet::new(), &topology).await?;
    super::wireguard::remove_dead_sockets();
    let programs = pins.is_some();
    if let Some(pins) = pins {
        datapath::remove(pins, &handle).await?;
    }
    Ok(Removed { devices, programs })
}
