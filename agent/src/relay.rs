//! `wgnode relay`: a UDP proxy beside wstunnel, which forwards its datagrams to the network's gateways.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::UdpSocket;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::signals::Stop;

/// A client's socket is closed after this long without a reply. A WireGuard session expires after 180 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(200);
const MAX_DATAGRAM: usize = 1 << 16;

/// Each client gets its own upstream socket, since the gateway tells clients apart by source port.
struct Client {
    socket: Arc<UdpSocket>,
    replies: JoinHandle<()>,
}

pub async fn run(listen: SocketAddr, to: SocketAddr) -> Result<()> {
    let mut stop = Stop::listen()?;
    let listener =
        Arc::new(UdpSocket::bind(listen).await.with_context(|| format!("listening on {listen}"))?);
    tracing::info!("ready: relaying {listen} to {to}");
    let (mut clients, mut buffer) = (HashMap::<SocketAddr, Client>::new(), vec![0; MAX_DATAGRAM]);
    loop {
        let (length, from) = tokio::select! {
            () = stop.requested() => return Ok(()),
            received = listener.recv_from(&mut buffer) => received?,
        };
        if clients.get(&from).is_none_or(|client| client.replies.is_finished()) {
            clients.retain(|_, client| !client.replies.is_finished());
            // If the process is out of descriptors, drop the newcomer and keep serving the others.
            let Ok(client) = Client::open(Arc::clone(&listener), from, to).await else { continue };
            clients.insert(from, client);
        }
        if let Some(client) = clients.get(&from) {
            client.socket.send(&buffer[..length]).await.ok();
        }
    }
}

impl Client {
    async fn open(listener: Arc<UdpSocket>, from: SocketAddr, to: SocketAddr) -> Result<Self> {
        let any: IpAddr =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = Arc::new(UdpSocket::bind((any, 0)).await?);
        socket.connect(to).await?;
        let upstream = Arc::clone(&socket);
        let replies = tokio::spawn(async move {
            let mut buffer = vec![0; MAX_DATAGRAM];
            while let Ok(received) = timeout(IDLE_TIMEOUT, upstream.recv(&mut buffer)).await {
                // Errors are ignored: a Service that has no gateway just now answers "port unreachable".
                if let Ok(length) = received {
                    listener.send_to(&buffer[..length], from).await.ok();
                }
            }
        });
        Ok(Self { socket, replies })
    }
}
