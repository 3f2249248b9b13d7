//! `wgnode relay`: hands wstunnel's datagrams on to the network's gateways.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::UdpSocket;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::signals::Stop;

/// WireGuard has given a session up by then.
const IDLE: Duration = Duration::from_secs(200);
const LARGEST: usize = 1 << 16;

/// A socket for each client, so that the gateway can tell them apart.
struct Client {
    socket: Arc<UdpSocket>,
    replies: JoinHandle<()>,
}

pub async fn run(listen: SocketAddr, to: SocketAddr) -> Result<()> {
    let mut stop = Stop::listen()?;
    let near =
        Arc::new(UdpSocket::bind(listen).await.with_context(|| format!("listening on {listen}"))?);
    tracing::info!("ready: relaying {listen} to {to}");
    let (mut clients, mut buffer) = (HashMap::<SocketAddr, Client>::new(), vec![0; LARGEST]);
    loop {
        let (length, from) = tokio::select! {
            () = stop.asked() => return Ok(()),
            received = near.recv_from(&mut buffer) => received?,
        };
        if clients.get(&from).is_none_or(|client| client.replies.is_finished()) {
            clients.retain(|_, client| !client.replies.is_finished());
            // Out of descriptors, the clients that it has go on.
            let Ok(client) = Client::open(Arc::clone(&near), from, to).await else { continue };
            clients.insert(from, client);
        }
        if let Some(client) = clients.get(&from) {
            client.socket.send(&buffer[..length]).await.ok();
        }
    }
}

impl Client {
    async fn open(near: Arc<UdpSocket>, from: SocketAddr, to: SocketAddr) -> Result<Self> {
        let any: IpAddr =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = Arc::new(UdpSocket::bind((any, 0)).await?);
        socket.connect(to).await?;
        let far = Arc::clone(&socket);
        let replies = tokio::spawn(async move {
            let mut buffer = vec![0; LARGEST];
            while let Ok(received) = timeout(IDLE, far.recv(&mut buffer)).await {
                // An error is "port unreachable" from a Service that has no gateway just now.
                if let Ok(length) = received {
                    near.send_to(&buffer[..length], from).await.ok();
                }
            }
        });
        Ok(Self { socket, replies })
    }
}
