//! The echo and "who" servers, on threads of this process.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::thread;

use anyhow::Result;
use nix::sys::socket::{Shutdown, shutdown};

use super::sockets::{ECHO, WHO};
use crate::netns::Netns;

/// The [`ECHO`] and [`WHO`] servers of one host. They stop when this is dropped.
pub struct Servers(Vec<OwnedFd>);

impl Servers {
    /// Listens on every address of both families.
    pub fn start(host: &Netns) -> Result<Self> {
        Self::on(host, Ipv6Addr::UNSPECIFIED.into())
    }

    /// Listens on `address` only. UDP replies then have that source address, whatever the route.
    pub fn on(host: &Netns, address: IpAddr) -> Result<Self> {
        let mut sockets = Vec::new();
        for port in [ECHO, WHO] {
            let address = (address, port);
            let (udp, tcp) =
                host.enter(|| Ok((UdpSocket::bind(address)?, TcpListener::bind(address)?)))?;
            sockets.extend([udp.try_clone()?.into(), tcp.try_clone()?.into()]);
            thread::spawn(move || serve_datagrams(&udp, port));
            thread::spawn(move || {
                for stream in tcp.incoming().map_while(Result::ok) {
                    thread::spawn(move || serve_stream(stream, port));
                }
            });
        }
        Ok(Self(sockets))
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        // This wakes the threads that wait on the sockets.
        self.0.iter().for_each(|socket| _ = shutdown(socket.as_raw_fd(), Shutdown::Both));
    }
}

fn canonical(source: SocketAddr) -> SocketAddr {
    (source.ip().to_canonical(), source.port()).into()
}

fn serve_datagrams(socket: &UdpSocket, port: u16) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok((length @ 1.., source)) = socket.recv_from(&mut buffer) {
        let who = canonical(source).to_string();
        socket.send_to(if port == WHO { who.as_bytes() } else { &buffer[..length] }, source).ok();
    }
}

fn serve_stream(mut stream: TcpStream, port: u16) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    if port == ECHO {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = stream.read(&mut buffer)? {
            stream.write_all(&buffer[..length])?;
        }
        return Ok(());
    }
    let _request = stream.read(&mut [0; 1024])?;
    let page = format!(
        "HTTP/1.0 200 OK\r\n\r\nThis request came from {}\n",
        canonical(stream.peer_addr()?)
    );
    stream.write_all(page.as_bytes())
}
