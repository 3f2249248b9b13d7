//! What several test targets need, and the lab does not.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::Result;
use socket2::{Domain, Socket, Type};
use wgnode_lab::netns::Netns;
use wgnode_lab::traffic::patience;

/// An IPv4 connection from a given port. It ends with a reset, so the port is free again at once.
pub fn tcp_from(host: &Netns, port: u16, to: SocketAddr) -> Result<TcpStream> {
    let socket = host.enter(|| Ok(Socket::new(Domain::IPV4, Type::STREAM, None)?))?;
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_read_timeout(Some(patience()))?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into())?;
    socket.connect_timeout(&to.into(), patience())?;
    Ok(socket.into())
}
