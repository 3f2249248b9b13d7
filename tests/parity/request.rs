//! One request of each kind to a [`traffic::WHO`] server, as its client sees it.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};

use fastrand::Rng;
use socket2::{Domain, Socket, Type};
use wgnode_lab::netns::Netns;
use wgnode_lab::traffic::{self, exchange, udp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Tcp,
    Udp,
    Fragments,
    Ping,
}

impl Kind {
    pub fn draw(random: &mut Rng) -> Self {
        [Self::Tcp, Self::Udp, Self::Fragments, Self::Ping][random.usize(..4)]
    }

    /// The name that `wgnode trace` takes.
    pub fn protocol(self) -> &'static str {
        ["tcp", "udp", "udp", "icmp"][self as usize]
    }
}

/// What the client sees: an answer, with the source that the server saw, or an error.
pub fn send(host: &Netns, kind: Kind, to: SocketAddr) -> Result<Option<IpAddr>, ErrorKind> {
    let source = |text: &[u8]| {
        Ok(Some(
            String::from_utf8_lossy(text)
                .split_whitespace()
                .last()
                .unwrap_or_default()
                .parse::<SocketAddr>()?
                .ip(),
        ))
    };
    let attempt = || match kind {
        Kind::Tcp => {
            let (mut stream, mut page) = (traffic::tcp(host, to)?, Vec::new());
            stream.write_all(b"?").and_then(|()| stream.read_to_end(&mut page))?;
            source(&page)
        }
        Kind::Udp => source(&exchange(&udp(host, 0, to)?, b"?")?),
        Kind::Fragments => source(&exchange(&udp(host, 0, to)?, &[1; 3000])?),
        Kind::Ping => {
            let (protocol, request) = if to.is_ipv4() { (1, 8) } else { (58, 128) };
            let socket: UdpSocket = host
                .enter(|| {
                    Ok(Socket::new(Domain::for_address(to), Type::DGRAM, Some(protocol.into()))?)
                })?
                .into();
            socket.connect(to).and_then(|()| socket.set_read_timeout(Some(traffic::patience())))?;
            anyhow::Ok(exchange(&socket, &[request, 0, 0, 0, 0, 0, 0, 1]).map(|_| None)?)
        }
    };
    attempt().map_err(|error| {
        error.downcast_ref::<std::io::Error>().map_or(ErrorKind::Other, std::io::Error::kind)
    })
}
