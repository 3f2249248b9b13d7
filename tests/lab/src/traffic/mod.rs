//! Real sockets on lab hosts: servers, and clients that check what comes back.

mod flows;
mod servers;

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};

pub use self::flows::{Probe, Tally, Transfer};
pub use self::servers::Servers;
use crate::netns::Netns;
use crate::wait::scaled;

/// Sends back what it gets, over TCP and UDP.
pub const ECHO: u16 = 7;
/// Answers with the source that it saw: in a datagram, or in a web page.
pub const WHO: u16 = 80;

/// After this long a packet counts as lost.
pub fn patience() -> Duration {
    scaled(Duration::from_secs(2))
}

/// A UDP socket on `host`, connected to `to`. Port 0 is any port.
pub fn udp(host: &Netns, port: u16, to: impl Into<SocketAddr>) -> Result<UdpSocket> {
    let to = to.into();
    let any: IpAddr =
        if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = host.enter(|| Ok(UdpSocket::bind((any, port))?))?;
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
    ensure!(&answer == b"hello", "the echo differs");
    Ok(())
}
