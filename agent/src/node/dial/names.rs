//! Follows the addresses of endpoints' host names with the system's resolver, off the pass's thread.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;

/// The system's resolver tells no TTL.
const REFRESH: Duration = Duration::from_secs(10);
/// Each lookup takes a thread, and a dead DNS server holds it for many seconds.
const AT_ONCE: usize = 16;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Resolved {
    /// The last that were found, IPv4 first. A failure leaves them as they are.
    pub addresses: Vec<IpAddr>,
    pub error: Option<String>,
}

/// One network's names.
pub struct Names {
    /// Each with the task that follows it.
    followed: BTreeMap<String, (Arc<Mutex<Resolved>>, JoinSet<()>)>,
    permits: Arc<Semaphore>,
    changed: Arc<Notify>,
}

impl Names {
    pub fn new(changed: Arc<Notify>) -> Self {
        Self { followed: BTreeMap::new(), permits: Arc::new(Semaphore::new(AT_ONCE)), changed }
    }

    /// What is known now. The first call for a name starts to follow it.
    pub fn get(&mut self, name: &str) -> Resolved {
        let (resolved, _) = self.followed.entry(name.to_owned()).or_insert_with_key(|name| {
            let (resolved, mut task) = (Arc::default(), JoinSet::new());
            let shared = (Arc::clone(&self.permits), Arc::clone(&self.changed));
            task.spawn(follow(name.clone(), Arc::clone(&resolved), shared));
            (resolved, task)
        });
        resolved.lock().clone()
    }

    pub fn keep_only(&mut self, names: &BTreeSet<&str>) {
        self.followed.retain(|name, _| names.contains(name.as_str()));
    }
}

async fn follow(
    name: String,
    resolved: Arc<Mutex<Resolved>>,
    (permits, changed): (Arc<Semaphore>, Arc<Notify>),
) {
    loop {
        let permit = permits.acquire().await;
        let found = tokio::net::lookup_host((name.as_str(), 0)).await;
        drop(permit);
        let before = resolved.lock().clone();
        let after = match found {
            Ok(all) => {
                let sorted: BTreeSet<IpAddr> = all.map(|one| one.ip().to_canonical()).collect();
                Resolved { addresses: sorted.into_iter().collect(), error: None }
            }
            Err(error) => Resolved { error: Some(error.to_string()), ..before.clone() },
        };
        if after != before {
            *resolved.lock() = after;
            changed.notify_one();
        }
        tokio::time::sleep(REFRESH).await;
    }
}
