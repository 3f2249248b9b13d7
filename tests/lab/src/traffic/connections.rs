//! Open TCP connections of which the test has both ends, so that either can speak first.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::sockets::tcp;
use crate::netns::Netns;

const WORD: &[u8; 5] = b"hello";

pub struct Connections {
    /// Each pair has the end that speaks first, and then the other. In half of them that is the server.
    pairs: Vec<[TcpStream; 2]>,
    /// The clients' addresses, as the server sees them.
    pub sources: Vec<IpAddr>,
}

impl Connections {
    pub fn open(client: &Netns, (server, address): (&Netns, IpAddr), count: usize) -> Result<Self> {
        let listener = server.enter(|| Ok(TcpListener::bind((address, 0))?))?;
        Self::by_way_of(client, listener.local_addr()?, &listener, count)
    }

    /// The client connects to `address`, which leads to `listener`.
    pub fn by_way_of(
        client: &Netns,
        address: SocketAddr,
        listener: &TcpListener,
        count: usize,
    ) -> Result<Self> {
        let (mut pairs, mut sources) = (Vec::new(), Vec::new());
        for number in 0..count {
            let (near, (far, source)) = (tcp(client, address)?, listener.accept()?);
            pairs.push(if number % 2 == 0 { [far, near] } else { [near, far] });
            sources.push(source.ip());
        }
        Ok(Self { pairs, sources })
    }

    pub fn extend(&mut self, more: Self) {
        self.pairs.extend(more.pairs);
        self.sources.extend(more.sources);
    }

    /// On how many of them a word gets there and back within `limit`.
    pub fn count_working(&self, limit: Duration) -> usize {
        let deadline = Instant::now() + limit;
        let say = |mut end: &TcpStream| end.write_all(WORD).is_ok();
        let hear = |mut end: &TcpStream| {
            let (left, mut word) = (deadline.saturating_duration_since(Instant::now()), [0; 5]);
            end.set_read_timeout(Some(left.max(Duration::from_millis(1)))).is_ok()
                && end.read_exact(&mut word).is_ok()
                && word == *WORD
        };
        let mut working: Vec<_> = self.pairs.iter().filter(|[first, _]| say(first)).collect();
        working.retain(|[_, second]| hear(second) && say(second));
        working.iter().filter(|[first, _]| hear(first)).count()
    }
}
