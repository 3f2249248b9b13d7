//! The networks that need a look, each at its time.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep_until};
use wgnode_api::ObjectId;

use crate::kube::client::is_conflict;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Queue {
    due: HashMap<ObjectId, Instant>,
    /// How often in a row each network has failed, and how last.
    failures: HashMap<ObjectId, (u32, String)>,
}

impl Queue {
    pub fn add(&mut self, network: ObjectId) {
        self.add_after(network, Duration::ZERO);
    }

    fn add_after(&mut self, network: ObjectId, wait: Duration) {
        let at = Instant::now() + wait;
        self.due.entry(network).and_modify(|due| *due = at.min(*due)).or_insert(at);
    }

    /// Waits until some network's time has come.
    pub async fn due(&self) {
        match self.due.values().min() {
            Some(at) => sleep_until(*at).await,
            None => std::future::pending().await,
        }
    }

    /// The network that has waited longest, so that a large one takes turns with the others.
    pub fn take(&mut self) -> Option<ObjectId> {
        let (network, _) =
            self.due.iter().filter(|(_, at)| **at <= Instant::now()).min_by_key(|(_, at)| **at)?;
        self.due.remove_entry(&network.clone()).map(|(network, _)| network)
    }

    /// `result` says after how long the network needs another look, if nothing changes.
    pub fn done(&mut self, network: ObjectId, result: Result<Option<Duration>>) {
        let wait = match result {
            Ok(again) => {
                self.failures.remove(&network);
                again
            }
            Err(error) => {
                let (count, last) = self.failures.entry(network.clone()).or_default();
                let text = format!("{error:#}");
                if !is_conflict(&error) && *last != text {
                    tracing::warn!("Wireguard {network}: {text}; trying again");
                }
                (*count, *last) = (*count + 1, text);
                Some(LONGEST_RETRY.min(FIRST_RETRY * 2u32.pow((*count - 1).min(10))))
            }
        };
        if let Some(wait) = wait {
            self.add_after(network, wait);
        }
    }
}
