//! The UDP and TCP sockets on a gateway's tunnel address.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::resolver::{Outcome, Resolver};
use super::upstream::{PORT, read_framed, write_framed};

/// Room for the bursts of many peers. The programs limit each one's.
const RECEIVE_BUFFER: usize = 4 << 20;
/// How long a connection may take over one query or one answer, and may be idle.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Sockets {
    udp: Socket,
    tcp: Socket,
}

impl Sockets {
    /// They take packets only from `device`, so neither another network nor another host can ask.
    pub fn bind(device: &str, address: IpAddr) -> io::Result<Self> {
        let address = SocketAddr::new(address, PORT);
        let bind = |kind: Type| {
            let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            socket.bind_device(Some(device.as_bytes()))?;
            socket.bind(&address.into()).map(|()| socket)
        };
        let (udp, tcp) = (bind(Type::DGRAM)?, bind(Type::STREAM)?);
        setsockopt(&udp, sockopt::RcvBufForce, &RECEIVE_BUFFER)?;
        tcp.listen(1024)?;
        Ok(Self { udp, tcp })
    }

    /// Never ends, unless the sockets cannot be registered.
    pub async fn serve(self, resolver: Arc<Resolver>) -> io::Result<()> {
        let (udp, tcp) =
            (UdpSocket::from_std(self.udp.into())?, TcpListener::from_std(self.tcp.into())?);
        let mut tasks = JoinSet::new();
        tasks.spawn(serve_streams(tcp, Arc::clone(&resolver)));
        serve_datagrams(Arc::new(udp), resolver).await
    }
}

async fn serve_datagrams(socket: Arc<UdpSocket>, resolver: Arc<Resolver>) -> io::Result<()> {
    let (mut buffer, mut forwarded) = (vec![0; 4096], JoinSet::new());
    loop {
        let Ok((length, client)) = socket.recv_from(&mut buffer).await else { continue };
        match resolver.receive(&buffer[..length], client.ip(), false) {
            Outcome::Ignore => {}
            // Waiting for room would let one peer that takes no answers hold up the others.
            Outcome::Reply(reply) => {
                _ = socket2::SockRef::from(&*socket).send_to(&reply, &client.into())
            }
            Outcome::Forward(request) => {
                while forwarded.try_join_next().is_some() {}
                let Some(permit) = resolver.permit(client.ip()) else { continue };
                let (socket, resolver) = (Arc::clone(&socket), Arc::clone(&resolver));
                forwarded.spawn(async move {
                    let (reply, _permit) = (resolver.forward(&request).await?, permit);
                    socket.send_to(&reply, client).await.ok()
                });
            }
        }
    }
}

async fn serve_streams(listener: TcpListener, resolver: Arc<Resolver>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, client)) = listener.accept().await else {
            // The process is out of descriptors.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if let Some(permit) = resolver.permit(client.ip()) {
            let resolver = Arc::clone(&resolver);
            connections.spawn(async move {
                let _permit = permit;
                serve_stream(stream, client.ip(), &resolver).await
            });
        }
    }
}

async fn serve_stream(mut stream: TcpStream, client: IpAddr, resolver: &Resolver) -> Result<()> {
    stream.set_nodelay(true)?;
    loop {
        let query = timeout(PATIENCE, read_framed(&mut stream)).await??;
        let reply = match resolver.receive(&query, client, true) {
            Outcome::Ignore => None,
            Outcome::Reply(reply) => Some(reply),
            Outcome::Forward(request) => resolver.forward(&request).await,
        };
        let Some(reply) = reply else { return Ok(()) };
        timeout(PATIENCE, write_framed(&mut stream, &reply)).await??;
    }
}
