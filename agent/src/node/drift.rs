//! What wakes the gateway to look at the node again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use jiff::Timestamp;
use rtnetlink::MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// WireGuard and tc announce no changes, so they are read back this often.
const READ_BACK: Duration = Duration::from_secs(4);
/// Changes to links and routes come in bursts.
const SETTLE: Duration = Duration::from_millis(10);

pub struct DriftWatch {
    changed: Arc<Notify>,
    read_back_at: Instant,
}

impl DriftWatch {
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

    /// Whether it is time to read everything back.
    pub fn is_read_back_due(&mut self) -> bool {
        let is_due = Instant::now() >= self.read_back_at;
        if is_due {
            self.read_back_at = Instant::now() + READ_BACK;
        }
        is_due
    }

    /// Makes it ring no later than at the first of these times that is still to come.
    pub fn set(&mut self, times: impl Iterator<Item = Timestamp>) {
        let now = Timestamp::now();
        if let Some(wait) =
            times.filter_map(|time| Duration::try_from(now.duration_until(time)).ok()).min()
        {
            self.read_back_at = self.read_back_at.min(Instant::now() + wait.min(READ_BACK));
        }
    }
}
