//! What wakes the gateway to look at the node again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use rtnetlink::MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::Desired;

/// WireGuard and tc announce no changes, so they are read back this often.
const READ_BACK: Duration = Duration::from_secs(4);
/// Changes to links and routes come in bursts.
const SETTLE: Duration = Duration::from_millis(10);

pub struct Alarm {
    changed: Arc<Notify>,
    read_back_at: Instant,
}

impl Alarm {
    pub fn new() -> Result<Self> {
        let groups = [Link, Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route];
        let (listener, keep_open, mut events) =
            rtnetlink::new_multicast_connection(&groups).context("opening rtnetlink")?;
        let changed = Arc::new(Notify::new());
        let notify = Arc::clone(&changed);
        tokio::spawn(listener);
        tokio::spawn(async move {
            let _keep_open = keep_open;
            while events.next().await.is_some() {
                notify.notify_one();
            }
        });
        Ok(Self { changed, read_back_at: Instant::now() })
    }

    pub async fn rings(&self) {
        if timeout_at(self.read_back_at, self.changed.notified()).await.is_ok() {
            // Whoever waits for this may give up during the pause, so the next wait must wake too.
            self.changed.notify_one();
            tokio::time::sleep(SETTLE).await;
            self.changed.notified().await;
        }
    }

    /// Whether it is time to read everything back. Also sets the alarm for the next peer to expire.
    pub fn is_read_back_due(&mut self, desired: &Desired) -> bool {
        let (instant, now) = (Instant::now(), jiff::Timestamp::now());
        let is_due = instant >= self.read_back_at;
        if is_due {
            self.read_back_at = instant + READ_BACK;
        }
        let peers = desired.networks.iter().flat_map(|network| &network.peers);
        let waits = peers.filter_map(|peer| {
            Duration::try_from(now.duration_until(peer.member.expires_at?)).ok()
        });
        if let Some(wait) = waits.min() {
            self.read_back_at = self.read_back_at.min(instant + wait.min(READ_BACK));
        }
        is_due
    }
}
