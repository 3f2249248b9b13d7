//! Keeps a holder's table of sessions up to date, and sends the changes to its standbys.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::replica::Replica;
use crate::failover::wire::{ENTRIES_AT_ONCE, Update};

/// How often the device is read for peers that have roamed.
const READ_EVERY: Duration = Duration::from_secs(1);
/// Reading a large device takes long, so the next read waits this many times as long.
const READ_SPACING: u32 = 30;
/// The longest such wait, for each peer and in all.
const MOST_SPACING: (Duration, Duration) = (Duration::from_micros(500), Duration::from_secs(5));
/// The pause in which handshakes collect.
const PAUSE: Duration = Duration::from_millis(10);

pub async fn track(replica: Arc<Replica>) {
    let (mut read_at, mut next_read) = (Instant::now(), Instant::now());
    loop {
        timeout(READ_EVERY, replica.has_handshakes.notified()).await.ok();
        sleep(PAUSE).await;
        let (mut unknown, mut changed) =
            (std::mem::take(&mut *replica.handshakes.lock()), HashSet::new());
        if !unknown.is_empty() {
            replica.sessions.lock().note_handshakes(&mut unknown, &mut changed);
        }
        let is_due =
            replica.has_standbys() && Instant::now() >= next_read.max(read_at + READ_EVERY);
        if is_due || !unknown.is_empty() {
            sleep_until(next_read).await;
            unknown.append(&mut replica.handshakes.lock());
            let (started, mut peers) = (Instant::now(), 0);
            if let Ok((state, sessions)) = replica.handle.read().await {
                peers = state.peers.len();
                let mut table = replica.sessions.lock();
                table.retain(|key| state.peers.contains_key(key));
                changed.extend(table.note_device(&sessions, started - read_at, SystemTime::now()));
                table.note_handshakes(&mut unknown, &mut changed);
            }
            (read_at, next_read) = (started, started + spacing(started.elapsed(), peers));
        }
        let table = replica.sessions.lock();
        let changed: Vec<_> = changed.iter().filter_map(|key| table.get(key)).collect();
        changed
            .chunks(ENTRIES_AT_ONCE)
            .for_each(|some| replica.publish(Update::Sessions(some.into())));
    }
}

/// The time from a read of `peers` that has `taken` so long to the next. Until then the standbys cannot
/// wake a client with a new endpoint. A read that has waited for a write or for the processor says
/// little about the next, so the device's size bounds it.
fn spacing(taken: Duration, peers: usize) -> Duration {
    let (for_each, in_all) = MOST_SPACING;
    (taken * READ_SPACING).min(for_each * peers as u32).min(in_all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_read_delays_the_next_only_on_a_large_device() {
        for (taken, peers, expected) in
            [(200, 40, 20), (1, 1000, 30), (30, 10_000, 900), (2000, 60_000, 5000)]
        {
            assert_eq!(spacing(Duration::from_millis(taken), peers).as_millis(), expected);
        }
    }
}
