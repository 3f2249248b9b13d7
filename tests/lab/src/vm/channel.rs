//! Runs scripts in the guest over two virtual serial ports, which work whatever its network does.
//!
//! The host sends a line `MARKER LENGTH` and then the script. The guest sends the script's output
//! on the first port and its errors on the second, and ends each with a line `MARKER STATUS`. The
//! marker is sent in the same stream as the output, so it cannot arrive before the output.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

/// Where a script's output or errors go.
pub type Sink<'a> = &'a mut (dyn Write + Send);

/// The first character of every marker. Output that might be the start of a marker is buffered, so
/// the character must be rare.
const MARKER_START: char = '\u{1e}';

#[derive(Debug)]
pub(super) struct Channel {
    stdout: UnixStream,
    stderr: UnixStream,
    scripts_sent: u64,
}

impl Channel {
    /// Waits until the guest reports that it has booted. It discards scripts that arrive sooner.
    pub fn open(stdout: UnixStream, stderr: UnixStream, timeout: Duration) -> Result<Self> {
        let channel = Self { stdout, stderr, scripts_sent: 0 };
        channel.receive("booted", &mut std::io::sink(), &mut std::io::sink(), timeout)?;
        Ok(channel)
    }

    /// Runs a script for `/bin/sh` and returns its exit status.
    pub fn run(&mut self, script: &[u8], out: Sink, err: Sink, limit: Duration) -> Result<u8> {
        self.scripts_sent += 1;
        let marker = format!("script-{}", self.scripts_sent);
        let request = [format!("{marker} {}\n", script.len()).as_bytes(), script].concat();
        self.stdout.write_all(&request).context("the guest has died")?;
        self.receive(&marker, out, err, limit)
    }

    fn receive(&self, marker: &str, out: Sink, err: Sink, limit: Duration) -> Result<u8> {
        let marker = format!("{MARKER_START}wgnode-lab-{marker} ");
        thread::scope(|scope| {
            let errors = scope.spawn(|| relay(&self.stderr, marker.as_bytes(), err, limit));
            let status = relay(&self.stdout, marker.as_bytes(), out, limit);
            status.and(errors.join().map_err(|_| anyhow!("relaying the guest's errors panicked"))?)
        })
    }
}

/// Copies from `port` to `sink` up to `marker`, and returns the status that follows it.
fn relay(mut port: &UnixStream, marker: &[u8], sink: Sink, limit: Duration) -> Result<u8> {
    let start = Instant::now();
    let mut held = Vec::new();
    let mut buffer = [0; 1 << 14];
    loop {
        let Some(left) = limit.checked_sub(start.elapsed()).filter(|left| !left.is_zero()) else {
            bail!("the guest did not finish within {limit:?}");
        };
        port.set_read_timeout(Some(left))?;
        match port.read(&mut buffer) {
            Ok(0) => bail!("the guest has died"),
            Ok(length) => held.extend(&buffer[..length]),
            Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error).context("the guest has died"),
        }
        let output = length_before(marker, &held);
        // A reader that has gone, as `head` does, must not stall the guest.
        let _ = sink.write_all(&held[..output]).and_then(|()| sink.flush());
        held.drain(..output);
        let rest = String::from_utf8_lossy(held.strip_prefix(marker).unwrap_or_default());
        if let Some((status, _)) = rest.split_once('\n') {
            return status.parse().context("the guest sent a malformed status");
        }
    }
}

/// How many bytes come before `marker`, or before a start of it that the next read may complete.
fn length_before(marker: &[u8], bytes: &[u8]) -> usize {
    let begins_at = |&at: &usize| bytes[at..].iter().zip(marker).all(|(a, b)| a == b);
    (0..bytes.len()).find(begins_at).unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_may_be_the_marker_is_held_back() {
        assert_eq!(length_before(b"#end ", b"plain"), 5);
        assert_eq!(length_before(b"#end ", b"#other#en"), 6);
        assert_eq!(length_before(b"#end ", b"text#end 0\n"), 4);
    }

    #[test]
    fn a_guest_that_dies_mid_script_is_an_error_that_keeps_its_output() {
        let (port, mut guest) = UnixStream::pair().unwrap();
        guest.write_all(b"partial").unwrap();
        drop(guest);
        let mut output = Vec::new();
        let error = relay(&port, b"#end ", &mut output, Duration::from_secs(30)).unwrap_err();
        assert_eq!((&*error.to_string(), &*output), ("the guest has died", &b"partial"[..]));
    }
}
