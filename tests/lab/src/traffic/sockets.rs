//! Client sockets on lab hosts, and single requests to the lab's servers.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::netns::Netns;
use crate::wait::{scaled, until};

/// The port of the server that sends back what it receives, over TCP and UDP.
pub const ECHO: u16 = 7;
/// The port of the server that answers with the client's source address and port: in a datagram
/// over UDP, and in a web page over TCP.
pub const WHO: u16 = 80;

/// How long to wait for a packet before it counts as lost.
pub fn patience() -> Duration {
    scaled(Duration::from_secs(2))
}

/// A UDP socket on `host`, connected to `to`. Port 0 is any port.
pub fn udp(host: &Netns, port: u16, to: impl Into<SocketAddr>) -> Result<UdpSocket> {
    let to = to.into();
    let any: IpAddr =
        if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // A child that another thread has forked holds the port's last socket until it executes its program.
    let bind = || host.enter(|| Ok(Some(UdpSocket::bind((any, port))?)));
    let socket = until("the port to be free", Duration::from_secs(2), bind)?;
    socket.connect(to)?;
    socket.set_read_timeout(Some(patience()))?;
    Ok(socket)
}

pub fn tcp(host: &Netns, to: impl Into<SocketAddr>) -> Result<TcpStream> {
    let to = to.into();
    let stream = host.enter(|| Ok(TcpStream::connect_timeout(&to, 3 * patience())?))?;
    stream.set_read_timeout(Some(5 * patience()))?;
    stream.set_write_timeout(Some(5 * patience()))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Sends one datagram and returns the next that arrives.
pub fn exchange(socket: &UdpSocket, message: &[u8]) -> std::io::Result<Vec<u8>> {
    socket.send(message)?;
    let mut answer = vec![0; 1 << 16];
    let length = socket.recv(&mut answer)?;
    answer.truncate(length);
    Ok(answer)
}

/// The source that the [`WHO`] server at the socket's other end sees.
pub fn seen_over_udp(socket: &UdpSocket) -> Result<SocketAddr> {
    Ok(String::from_utf8(exchange(socket, b"who")?)?.parse()?)
}

/// The source that the [`WHO`] server at `server` sees.
pub fn seen_over_tcp(host: &Netns, server: IpAddr) -> Result<SocketAddr> {
    let mut stream = tcp(host, (server, WHO))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut page = String::new();
    stream.read_to_string(&mut page)?;
    Ok(page.split_whitespace().last().unwrap_or_default().parse()?)
}

/// Fetches a page with curl.
pub fn fetch(host: &Netns, url: &str) -> Result<String> {
    crate::process::run(host.command("curl").args([
        "-fsSg",
        "--noproxy",
        "*",
        "--max-time",
        "30",
        url,
    ]))
}

/// Sends a few bytes to an [`ECHO`] server and reads them back.
pub fn echo(mut stream: &TcpStream) -> Result<()> {
    let mut answer = [0; 5];
    stream.write_all(b"hello")?;
    stream.read_exact(&mut answer)?;
    ensure!(&answer == b"hello", "the echo server sent back other bytes than it was sent");
    Ok(())
}
