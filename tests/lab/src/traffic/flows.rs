//! Background traffic, which shows whether a test's changes and faults disturb open flows.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::sockets::{ECHO, patience, tcp, udp};
use crate::netns::Netns;
use crate::wait;

/// Every flow stops after this time, even if its test hangs.
const MAX_DURATION: Duration = Duration::from_secs(600);

/// A thread that counts its progress, and stops when asked or dropped.
struct Background<T> {
    state: Arc<State>,
    thread: Option<JoinHandle<Result<T>>>,
}

struct State {
    progress: AtomicU64,
    stop: AtomicBool,
    started: Instant,
}

impl State {
    fn should_continue(&self) -> bool {
        !self.stop.load(Relaxed) && self.started.elapsed() < MAX_DURATION
    }
}

impl<T: Send + 'static> Background<T> {
    fn spawn(work: impl FnOnce(&State) -> Result<T> + Send + 'static) -> Self {
        let state =
            Arc::new(State { progress: 0.into(), stop: false.into(), started: Instant::now() });
        let shared = Arc::clone(&state);
        Self { state, thread: Some(thread::spawn(move || work(&shared))) }
    }

    fn advance(&self, amount: u64) -> Result<()> {
        let goal = self.state.progress.load(Relaxed) + amount;
        let has_advanced = || Ok((self.state.progress.load(Relaxed) >= goal).then_some(()));
        wait::until("the flow to make progress", Duration::from_secs(30), has_advanced)
    }

    fn finish(mut self) -> Result<T> {
        self.state.stop.store(true, Relaxed);
        let result = self.thread.take().and_then(|thread| thread.join().ok());
        result.ok_or_else(|| anyhow!("the flow's thread panicked"))?
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        self.state.stop.store(true, Relaxed);
    }
}

/// Sends numbered datagrams to an echo server, each after the answer to the one before. A full
/// queue on a slow machine therefore loses none, and a late answer still counts, so a lost datagram
/// was really dropped.
pub struct Probe(Background<Tally>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub answered: u64,
    pub lost: u64,
}

impl Probe {
    pub fn start(host: &Netns, server: IpAddr) -> Result<Self> {
        Self::over(udp(host, 0, (server, ECHO))?)
    }

    /// Returns once the first datagram has been answered.
    pub fn over(socket: UdpSocket) -> Result<Self> {
        Self::paced(socket, patience() / 1000)
    }

    /// Like [`Self::over`], with this pause after each answer.
    pub fn paced(socket: UdpSocket, pause: Duration) -> Result<Self> {
        let probe = Self(Background::spawn(move |state| {
            let (mut sent, mut unanswered) = (0u64, HashSet::new());
            let receive = |unanswered: &mut HashSet<u64>| {
                let mut answer = [0xff; 8];
                socket.recv(&mut answer).map(|_| unanswered.remove(&u64::from_be_bytes(answer)))
            };
            while state.should_continue() {
                unanswered.insert(sent);
                if socket.send(&sent.to_be_bytes()).is_ok() {
                    while unanswered.contains(&sent) && receive(&mut unanswered).is_ok() {}
                }
                sent += 1;
                state.progress.store(sent - unanswered.len() as u64, Relaxed);
                thread::sleep(pause);
            }
            while !unanswered.is_empty() && receive(&mut unanswered).is_ok() {}
            let lost = unanswered.len() as u64;
            Ok(Tally { answered: sent - lost, lost })
        }));
        probe.advance(1).map(|()| probe)
    }

    /// How many datagrams have been answered so far.
    pub fn answered(&self) -> u64 {
        self.0.state.progress.load(Relaxed)
    }

    /// Waits until this many more datagrams have been answered.
    pub fn advance(&self, datagrams: u64) -> Result<()> {
        self.0.advance(datagrams)
    }

    pub fn finish(self) -> Result<Tally> {
        self.0.finish()
    }
}

/// Sends a datagram to an echo server every 50 ms, whether or not answers come.
pub struct GapProbe(Background<Duration>);

impl GapProbe {
    /// Returns once the first datagram has been answered.
    pub fn start(host: &Netns, server: IpAddr) -> Result<Self> {
        const PAUSE: Duration = Duration::from_millis(50);
        let socket = udp(host, 0, (server, ECHO))?;
        let probe = Self(Background::spawn(move |state| {
            let (mut answered_at, mut longest) = (None::<Instant>, Duration::ZERO);
            while state.should_continue() {
                let next = Instant::now() + PAUSE;
                socket.send(b"gap").ok();
                while let Some(left) =
                    next.checked_duration_since(Instant::now()).filter(|left| !left.is_zero())
                {
                    socket.set_read_timeout(Some(left))?;
                    if socket.recv(&mut [0; 8]).is_ok() {
                        let last = answered_at.replace(Instant::now());
                        longest = longest.max(last.map_or(Duration::ZERO, |last| last.elapsed()));
                        state.progress.fetch_add(1, Relaxed);
                    }
                }
            }
            Ok(longest)
        }));
        probe.0.advance(1).map(|()| probe)
    }

    /// Waits for further answers, and returns the longest time between two.
    pub fn finish(self) -> Result<Duration> {
        self.0.advance(10)?;
        self.0.finish()
    }
}

/// One TCP connection to an echo server, on which every byte that comes back is checked.
pub struct Transfer(Background<u64>);

impl Transfer {
    /// Returns once data flows.
    pub fn start(host: &Netns, server: IpAddr) -> Result<Self> {
        Self::paced(host, server, PERIOD, Duration::ZERO)
    }

    /// Starts a slow transfer. A fast one fills queues, where a [`Probe`] beside it would lose
    /// datagrams that the gateway has delivered, and leaves an emulated machine no time for other
    /// work.
    pub fn gentle(host: &Netns, server: IpAddr) -> Result<Self> {
        Self::paced(host, server, 4000, Duration::from_millis(100))
    }

    fn paced(host: &Netns, server: IpAddr, block: usize, pause: Duration) -> Result<Self> {
        let stream = tcp(host, (server, ECHO))?;
        let transfer = Self(Background::spawn(move |state| {
            thread::scope(|scope| {
                let sender = scope.spawn(|| send(&stream, state, block, pause));
                let received =
                    receive(&stream, state).inspect_err(|_| state.stop.store(true, Relaxed))?;
                let sent = sender.join().map_err(|_| anyhow!("the sender panicked"))??;
                ensure!(sent == received, "{sent} bytes were sent, and {received} came back");
                Ok(received)
            })
        }));
        transfer.advance(1).map(|()| transfer)
    }

    /// How many bytes have come back so far.
    pub fn bytes(&self) -> u64 {
        self.0.state.progress.load(Relaxed)
    }

    /// Waits until this many more bytes have come back.
    pub fn advance(&self, bytes: u64) -> Result<()> {
        self.0.advance(bytes)
    }

    /// Closes the connection, and returns how many bytes went there and back intact.
    pub fn finish(self) -> Result<u64> {
        self.0.finish()
    }
}

/// The length of the repeating byte pattern. It is a prime, so that a lost or repeated segment
/// always shifts the pattern.
const PERIOD: usize = 65_521;
/// Limits unacknowledged data. TCP alone would queue megabytes, which an emulated machine takes a
/// minute to deliver.
const BLOCKS_IN_FLIGHT: u64 = 3;

fn pattern() -> Vec<u8> {
    (0..2 * PERIOD)
        .map(|place| ((place % PERIOD) as u32).wrapping_mul(0x9e37_79b1).to_be_bytes()[0])
        .collect()
}

fn send(mut stream: &TcpStream, state: &State, block: usize, pause: Duration) -> Result<u64> {
    let (pattern, mut sent) = (pattern(), 0);
    while state.should_continue() {
        if sent > state.progress.load(Relaxed) + BLOCKS_IN_FLIGHT * block as u64 {
            thread::sleep(Duration::from_millis(1));
            continue;
        }
        stream.write_all(&pattern[(sent % PERIOD as u64) as usize..][..block])?;
        sent += block as u64;
        thread::sleep(pause);
    }
    stream.shutdown(Shutdown::Write)?;
    Ok(sent)
}

fn receive(mut stream: &TcpStream, state: &State) -> Result<u64> {
    let (pattern, mut buffer, mut received) = (pattern(), vec![0; PERIOD], 0);
    while let length @ 1.. = stream.read(&mut buffer)? {
        let offset = (received % PERIOD as u64) as usize;
        ensure!(
            buffer[..length] == pattern[offset..][..length],
            "the stream is damaged after byte {received}"
        );
        received += length as u64;
        state.progress.store(received, Relaxed);
    }
    Ok(received)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_datagram_is_lost_if_it_is_never_answered_and_not_if_late() -> Result<()> {
        let (server, client) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
        client.connect(server.local_addr()?)?;
        server.connect(client.local_addr()?)?;
        client.set_read_timeout(Some(Duration::from_millis(500)))?;
        server.set_read_timeout(Some(patience()))?;
        thread::spawn(move || {
            let mut datagram = [0; 8];
            while server.recv(&mut datagram).is_ok() {
                let answers = match u64::from_be_bytes(datagram) {
                    1 | 2 => vec![],
                    3 => vec![2, 3],
                    number => vec![number],
                };
                answers.into_iter().for_each(|number| _ = server.send(&number.to_be_bytes()));
            }
        });
        let probe = Probe::over(client)?;
        probe.advance(5)?;
        assert_eq!(probe.finish()?.lost, 1);
        Ok(())
    }
}
