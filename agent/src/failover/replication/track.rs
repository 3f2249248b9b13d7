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
            let started = Instant::now();
            if let Ok((state, sessions)) = replica.handle.read().await {
                let mut table = replica.sessions.lock();
                table.retain(|key| state.peers.contains_key(key));
                changed.extend(table.note_device(&sessions, started - read_at, SystemTime::now()));
                table.note_handshakes(&mut unknown, &mut changed);
            }
            // A read that has waited for a long write says little about the next.
            let pause = (started.elapsed() * READ_SPACING).min(5 * READ_EVERY);
            (read_at, next_read) = (started, started + pause);
        }
        let table = replica.sessions.lock();
        let changed: Vec<_> = changed.iter().filter_map(|key| table.get(key)).collect();
        changed
            .chunks(ENTRIES_AT_ONCE)
            .for_each(|some| replica.publish(Update::Sessions(some.into())));
    }
}
