//! Gets records to standard output and to the disk, and counts those that it could not store.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::{Condvar, Mutex};

use super::files::{Files, read_lines};
use super::record::Record;
use crate::stored_file::private_file;

/// The most that waits for a disk that is slow or full: some 15,000 records.
const MOST_QUEUED: usize = 4 << 20;
const RETRY: Duration = Duration::from_secs(2);
/// A write of up to this size to a pipe is not mixed with the log's lines.
const ATOMIC_WRITE: usize = libc::PIPE_BUF;

pub struct Writer {
    pub events: Files,
    pub flows: Files,
    queue: Mutex<Queue>,
    changed: Condvar,
    dropped: AtomicU64,
    is_failing: AtomicBool,
}

#[derive(Default)]
struct Queue {
    lines: Vec<u8>,
    is_writing: bool,
    may_print: bool,
}

impl Writer {
    /// Flows have files of their own, so that a flood of them cannot push out who was connected.
    pub fn new(folder: PathBuf, bytes: u64) -> Self {
        Self {
            events: Files::new(&folder, "events", bytes / 4),
            flows: Files::new(&folder, "flows", bytes / 4 * 3),
            queue: Mutex::default(),
            changed: Condvar::new(),
            dropped: AtomicU64::new(0),
            is_failing: AtomicBool::new(false),
        }
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    /// Never waits for a write.
    pub fn push(&self, record: &Record) {
        let mut queue = self.queue.lock();
        match queue.lines.len() < MOST_QUEUED {
            true => record.append_to(&mut queue.lines),
            false => _ = self.dropped.fetch_add(1, Ordering::Relaxed),
        }
        self.changed.notify_all();
    }

    pub fn start_printing(&self) {
        self.queue.lock().may_print = true;
        self.changed.notify_all();
    }

    /// Waits, for at most `limit`, until what was pushed has been written or has failed.
    pub fn flush(&self, limit: Duration) {
        let is_busy = |queue: &mut Queue| queue.is_writing || !queue.lines.is_empty();
        self.changed.wait_while_for(&mut self.queue.lock(), is_busy, limit);
    }

    /// Writes the queue for ever. `state` gives the lines that stand for all earlier records.
    pub fn run(&self, state: impl Fn() -> Vec<u8>) {
        let (mut unstored, mut unprinted, mut needs_state) = (Vec::new(), Vec::new(), false);
        loop {
            let (lines, may_print) = {
                let mut queue = self.queue.lock();
                queue.is_writing = false;
                self.changed.notify_all();
                let wait = if unstored.is_empty() { Duration::from_secs(3600) } else { RETRY };
                let is_idle = |queue: &mut Queue| {
                    queue.lines.is_empty() && (unprinted.is_empty() || !queue.may_print)
                };
                self.changed.wait_while_for(&mut queue, is_idle, wait);
                queue.is_writing = true;
                (std::mem::take(&mut queue.lines), queue.may_print)
            };
            let (mut earlier, mut rest) = (&unstored[..], &lines[..]);
            needs_state |= self.store(&self.events, &mut earlier);
            needs_state |= earlier.is_empty() && self.store(&self.events, &mut rest);
            if earlier.len() >= MOST_QUEUED {
                self.count_dropped(std::mem::take(&mut rest));
            }
            unstored = [earlier, rest].concat();
            needs_state = needs_state && self.store_state(&state()).is_err();
            match may_print {
                true => {
                    [std::mem::take(&mut unprinted), lines].iter().for_each(|lines| print(lines))
                }
                false => unprinted.extend(lines),
            }
        }
    }

    /// Blocks, so call it on a thread that nothing waits for.
    pub fn write_flows(&self, lines: &[u8]) {
        let mut rest = lines;
        self.store(&self.flows, &mut rest);
        self.count_dropped(rest);
        print(lines);
    }

    /// Visits the records that give the state of the last process.
    pub fn replay(&self, mut visit: impl FnMut(&Record)) -> io::Result<()> {
        let mut parse = |line: &str| serde_json::from_str(line).iter().for_each(&mut visit);
        let stored_at = std::fs::metadata(self.state_path()).and_then(|found| found.modified());
        read_lines(&self.state_path(), &mut parse)?;
        // A record that the state holds already does no harm, since the later ones follow again.
        let since = stored_at.ok().and_then(|time| time.checked_sub(Duration::from_secs(60)));
        self.events.read(since.unwrap_or(SystemTime::UNIX_EPOCH), parse)
    }

    /// Returns whether an old file was removed.
    fn store(&self, files: &Files, lines: &mut &[u8]) -> bool {
        if files.is_off() || lines.is_empty() {
            *lines = &[];
            return false;
        }
        let stored = files.append(lines);
        if let (Err(error), false) =
            (&stored, self.is_failing.swap(stored.is_err(), Ordering::Relaxed))
        {
            tracing::warn!("cannot write the history in {}: {error}", files.folder().display());
        }
        stored.unwrap_or(false) && files.first_after_a_gap().is_some()
    }

    /// The oldest file may have had the only record of a peer that still has access.
    fn store_state(&self, lines: &[u8]) -> io::Result<()> {
        let path = self.state_path();
        let draft = path.with_added_extension("new");
        let mut file = private_file(&draft)?;
        file.write_all(lines)?;
        file.sync_all()?;
        std::fs::rename(draft, path)
    }

    fn state_path(&self) -> PathBuf {
        self.events.folder().join("peers.jsonl")
    }

    fn count_dropped(&self, lines: &[u8]) {
        let count = lines.iter().filter(|byte| **byte == b'\n').count();
        self.dropped.fetch_add(count as u64, Ordering::Relaxed);
    }
}

/// Bypasses the lock of `io::stdout`: a reader that stalls must not hold up `up`'s own lines.
fn print(mut lines: &[u8]) {
    while !lines.is_empty() {
        let part = &lines[..lines.len().min(ATOMIC_WRITE)];
        let length = part.iter().rposition(|byte| *byte == b'\n').map_or(part.len(), |end| end + 1);
        let Ok(written @ 1..) = nix::unistd::write(io::stdout(), &part[..length]) else { return };
        lines = &lines[written..];
    }
}
