//! The failover's sockets.

use std::future::pending;
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::task::JoinSet;

use super::replication::{self, Directory};
use super::wire::Notice;

/// The kernel must go on answering probes while the agent is paused, and accepts none of them.
const BACKLOG: u32 = 1024;

/// The port for heartbeats and for replication.
pub struct Port {
    pub address: SocketAddr,
    pub heartbeats: UdpSocket,
    _server: JoinSet<()>,
}

impl Port {
    pub async fn open(address: SocketAddr, directory: Arc<Directory>) -> Result<Self> {
        let open = async {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let (listener, heartbeats) = (socket.listen(BACKLOG)?, UdpSocket::bind(address).await?);
            let mut _server = JoinSet::new();
            _server.spawn(replication::serve(listener, directory));
            io::Result::Ok(Self { address, heartbeats, _server })
        };
        open.await.with_context(|| format!("cannot listen on {address}"))
    }
}

/// Returns when the kernel at `address` has answered, whether or not anything listens there.
pub async fn probe(address: SocketAddr) {
    match TcpStream::connect(address).await {
        // A reset leaves no socket in TIME_WAIT.
        Ok(stream) => _ = socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO)),
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset
            ) => {}
        Err(_) => pending().await,
    }
}

/// Receives the notices of every link.
pub struct Notices(AsyncFd<Socket>);

impl Notices {
    pub fn open() -> io::Result<Self> {
        let protocol = Protocol::from(i32::from(Notice::ETHER_TYPE.to_be()));
        let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(protocol))?;
        // SAFETY: the socket owns its descriptor, and is never replaced.
        Ok(Self(unsafe { AsyncFd::register(socket) }?))
    }

    pub async fn next(&self) -> Notice {
        let mut payload = [0; 64];
        loop {
            let length =
                self.0.async_io(Interest::READABLE, |mut socket| socket.read(&mut payload)).await;
            if let Some(notice) = length.ok().and_then(|length| Notice::decode(&payload[..length]))
            {
                return notice;
            }
        }
    }
}
