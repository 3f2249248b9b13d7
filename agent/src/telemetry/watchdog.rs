//! Notices work that has made no progress for too long. `/healthz` then fails, and an agent stops
//! renewing its Lease, so that clients move to a gateway that still applies revocations.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

/// A pass over 10,000 peers takes a few seconds.
const LONGEST_PASS: Duration = Duration::from_secs(30);
/// Three attempts at a listing.
const LONGEST_STALE: Duration = Duration::from_secs(60);

static ALL: Mutex<Vec<Weak<Mutex<Wait>>>> = Mutex::new(Vec::new());
static API_WORKS_SINCE: Mutex<Option<Instant>> = Mutex::new(None);

/// It counts for as long as it exists.
pub struct Watchdog(Arc<Mutex<Wait>>);

struct Wait {
    subject: Subject,
    since: Option<Instant>,
}

enum Subject {
    Pass,
    /// The plural of the watched kind.
    Watch(String),
}

impl Watchdog {
    pub fn for_passes() -> Self {
        Self::new(Subject::Pass)
    }

    pub fn for_watch(plural: &str) -> Self {
        Self::new(Subject::Watch(plural.to_owned()))
    }

    fn new(subject: Subject) -> Self {
        let wait = Arc::new(Mutex::new(Wait { subject, since: None }));
        let mut all = lock(&ALL);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&wait));
        Self(wait)
    }

    /// Starts the wait, unless it has started already.
    pub fn start(&self) {
        lock(&self.0).since.get_or_insert_with(Instant::now);
    }

    pub fn stop(&self) {
        lock(&self.0).since = None;
    }
}

impl Wait {
    /// A watch is late only while the API server answers other requests. During an outage, neither
    /// a restart nor a failover would help.
    fn stall(&self, api_works_since: Option<Instant>, now: Instant) -> Option<String> {
        let since = self.since?;
        match &self.subject {
            Subject::Pass => (now > since + LONGEST_PASS)
                .then(|| format!("a reconcile has run for over {LONGEST_PASS:?}")),
            Subject::Watch(plural) => (now > since.max(api_works_since?) + LONGEST_STALE)
                .then(|| format!("{plural} could not be listed for over {LONGEST_STALE:?}")),
        }
    }
}

/// Records whether this process's last renewal of its Lease has worked.
pub fn note_renewal(has_succeeded: bool) {
    let mut since = lock(&API_WORKS_SINCE);
    *since = since.or(Some(Instant::now())).filter(|_| has_succeeded);
}

/// Why this process makes no progress, if it makes none.
pub fn stall() -> Option<String> {
    let (api_works_since, now) = (*lock(&API_WORKS_SINCE), Instant::now());
    lock(&ALL).iter().find_map(|wait| lock(&*wait.upgrade()?).stall(api_works_since, now))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_pass_is_a_stall_and_a_stale_watch_only_while_the_api_server_works() {
        let start = Instant::now();
        let at = |seconds: u64| start + Duration::from_secs(seconds);
        let watch = || Subject::Watch("wireguardpeers".to_owned());
        for (subject, since, api_works_since, now, is_stalled) in [
            (Subject::Pass, Some(0), None, 29, false),
            (Subject::Pass, Some(0), None, 31, true),
            (Subject::Pass, None, None, 1000, false),
            (watch(), Some(10), Some(0), 69, false),
            (watch(), Some(10), Some(0), 71, true),
            (watch(), Some(10), None, 1000, false),
            (watch(), Some(10), Some(990), 1000, false),
        ] {
            let wait = Wait { subject, since: since.map(at) };
            assert_eq!(wait.stall(api_works_since.map(at), at(now)).is_some(), is_stalled, "{now}");
        }
    }
}
