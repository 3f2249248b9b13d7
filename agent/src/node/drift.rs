//! Tells the gateway when the node may have drifted from what it programmed.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use jiff::Timestamp;
use netlink_packet_core::NetlinkPayload::InnerMessage;
use netlink_packet_route::RouteNetlinkMessage::NewAddress;
use rtnetlink::MulticastGroup::{
    Ipv4Ifaddr, Ipv4Route, Ipv4Rule, Ipv6Ifaddr, Ipv6Route, Ipv6Rule, Link, Tc,
};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::topology::is_floating;

/// WireGuard and tcx send no change events, so their state is read back this often.
const READ_BACK_INTERVAL: Duration = Duration::from_secs(4);
/// Link and route events come in bursts. This pause lets one pass handle a whole burst.
const DEBOUNCE: Duration = Duration::from_millis(10);

pub struct DriftWatch {
    changed: Arc<Notify>,
    read_back_at: Instant,
}

impl DriftWatch {
    pub fn new() -> Result<Self> {
        let groups = [Link, Ipv4Ifaddr, Ipv4Route, Ipv4Rule, Ipv6Ifaddr, Ipv6Route, Ipv6Rule, Tc];
        let (listener, keep_open, mut events) =
            rtnetlink::new_multicast_connection(&groups).context("opening rtnetlink")?;
        let changed = Arc::new(Notify::new());
        let notify = Arc::clone(&changed);
        tokio::spawn(listener);
        tokio::spawn(async move {
            let _keep_open = keep_open;
            while let Some((event, _)) = events.next().await {
                match event.payload {
                    InnerMessage(NewAddress(address)) if is_floating(&address) => {}
                    _ => notify.notify_one(),
                }
            }
        });
        Ok(Self { changed, read_back_at: Instant::now() })
    }

    /// Returns when a link, an address, a route, a rule or a tc filter has changed, or a read-back is due.
    pub async fn wait(&self) {
        if timeout_at(self.read_back_at, self.changed.notified()).await.is_ok() {
            // The caller's `select!` may cancel this future during the pause. Put the notification
            // back until the pause is over, so that the event is not lost.
            self.changed.notify_one();
            tokio::time::sleep(DEBOUNCE).await;
            self.changed.notified().await;
        }
    }

    /// Notifying it starts a pass.
    pub fn trigger(&self) -> Arc<Notify> {
        Arc::clone(&self.changed)
    }

    /// Whether this pass should read everything back. If so, it schedules the next read-back.
    pub fn is_read_back_due(&mut self) -> bool {
        let is_due = Instant::now() >= self.read_back_at;
        if is_due {
            self.read_back_at = Instant::now() + READ_BACK_INTERVAL;
        }
        is_due
    }

    /// Schedules a read-back for no later than the first of `times` that is still to come.
    pub fn wake_by(&mut self, times: impl Iterator<Item = Timestamp>) {
        if let Some(wait) = time_until_first(times, Timestamp::now()) {
            self.read_back_at = self.read_back_at.min(Instant::now() + wait);
        }
    }
}

/// Capped at the read-back interval, so that a far-off time cannot overflow an `Instant`.
fn time_until_first(times: impl Iterator<Item = Timestamp>, now: Timestamp) -> Option<Duration> {
    let waits = times.filter_map(|time| Duration::try_from(now.duration_until(time)).ok());
    waits.min().map(|wait| wait.min(READ_BACK_INTERVAL))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_expiry_sets_the_wait_and_past_ones_do_not() {
        let at = |second: &i64| Timestamp::from_second(*second).unwrap();
        let wait = |times: &[i64]| time_until_first(times.iter().map(at), at(&100));
        assert_eq!(wait(&[103, 99, 102]), Some(Duration::from_secs(2)));
        assert_eq!(wait(&[99]), None);
        assert_eq!(wait(&[4_000_000_000]), Some(READ_BACK_INTERVAL));
    }
}
