//! The lock that keeps a second instance, and `wgnode down`, off a node that is being served.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::{Context, Result, bail};

/// Holds the lock until the result is dropped. Two instances would remove each other's devices.
///
/// The lock is an abstract socket: its name is scoped to the network namespace, and is freed
/// however the process ends.
pub fn lock_namespace() -> Result<UnixDatagram> {
    match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name("wgnode")?) {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            bail!("another wgnode is running in this network namespace: stop it first")
        }
        result => result.context("locking the network namespace"),
    }
}
