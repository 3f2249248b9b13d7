//! Checks a WireGuard listen port, and says what to do about one that cannot be used.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};

use anyhow::{Result, bail};

/// Fails if this process could not listen on the port.
pub fn try_port(port: u16) -> Result<()> {
    match UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).map_err(|error| error.kind()) {
        Err(ErrorKind::PermissionDenied) => bail!(
            "UDP port {port} needs CAP_NET_BIND_SERVICE: set a spec.agentListenPort above 1023"
        ),
        Err(_) => bail!(port_in_use(port)),
        Ok(_) => Ok(()),
    }
}

pub fn port_in_use(port: u16) -> String {
    format!("UDP port {port} is in use on this node: free it, or set spec.agentListenPort")
}
