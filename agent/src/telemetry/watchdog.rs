//! Notices work that has made no progress for too long. `/healthz` then fails, and an agent stops
//! renewing its Lease, so that clients move to a gateway that still applies revocations.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A pass over 10,000 peers takes a few seconds.
const LONGEST_PASS: Duration = Duration::from_secs(30);
/// Three attempts at a listing.
const LONGEST_STALE: Duration = Duration::from_secs(60);
/// A working API server answers more often than this: every process renews a watch every 10 s.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);

static ALL: Mutex<Vec<Weak<Mutex<Wait>>>> = Mutex::new(Vec::new());
/// The first and the last of the API server's answers since its last silence.
static ANSWERS: Mutex<Option<(Instant, Instant)>> = Mutex::new(None);

/// It counts for as long as it exists.
pub struct Watchdog(Arc<Mutex<Wait>>);

struct Wait {
    subject: Subject,
    since: Option<Instant>,
}

enum Subject {
    Pass,
    Watch { plural: String, is_optional: bool },
}

impl Watchdog {
    pub fn for_passes() -> Self {
        Self::new(Subject::Pass)
    }

    /// An optional watch shows in [`stale_watch`] alone, since a restart would only lose its cache.
    pub fn for_watch(plural: &str, is_optional: bool) -> Self {
        Self::new(Subject::Watch { plural: plural.to_owned(), is_optional })
    }

    /// One that counts for nothing.
    pub fn unmonitored() -> Self {
        Self(Arc::new(Mutex::new(Wait { subject: Subject::Pass, since: None })))
    }

    fn new(subject: Subject) -> Self {
        let wait = Arc::new(Mutex::new(Wait { subject, since: None }));
        let mut all = ALL.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&wait));
        Self(wait)
    }

    /// Starts the wait, unless it has started already.
    pub fn start(&self) {
        self.0.lock().since.get_or_insert_with(Instant::now);
    }

    /// Ends the wait if the work has succeeded. Work that keeps failing is no progress either.
    pub fn finish(&self, has_succeeded: bool) {
        self.0.lock().since.take_if(|_| has_succeeded);
    }
}

impl Wait {
    /// A watch is late only while the API server answers other requests. During an outage, neither
    /// a restart nor a failover would help.
    fn stall(&self, api_works_since: Option<Instant>, now: Instant) -> Option<String> {
        let since = self.since?;
        match &self.subject {
            Subject::Pass => (now > since + LONGEST_PASS)
                .then(|| format!("no reconcile has succeeded for over {LONGEST_PASS:?}")),
            Subject::Watch { plural, .. } => (now > since.max(api_works_since?) + LONGEST_STALE)
                .then(|| format!("{plural} could not be listed for over {LONGEST_STALE:?}")),
        }
    }
}

/// Records that the API server has answered a list.
pub fn note_answer() {
    let now = Instant::now();
    let first = api_works_since(now).unwrap_or(now);
    *ANSWERS.lock() = Some((first, now));
}

fn api_works_since(now: Instant) -> Option<Instant> {
    ANSWERS.lock().filter(|(_, last)| now < *last + LONGEST_SILENCE).map(|(first, _)| first)
}

/// Why this process makes no progress, if it makes none.
pub fn stall() -> Option<String> {
    first_stall(false)
}

/// Which optional watch is far behind, if one is.
pub fn stale_watch() -> Option<String> {
    first_stall(true)
}

fn first_stall(among_optional: bool) -> Option<String> {
    let now = Instant::now();
    let api_works_since = api_works_since(now);
    ALL.lock().iter().filter_map(Weak::upgrade).find_map(|wait| {
        let wait = wait.lock();
        let is_optional = matches!(wait.subject, Subject::Watch { is_optional: true, .. });
        wait.stall(api_works_since, now).filter(|_| is_optional == among_optional)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_pass_is_a_stall_and_a_stale_watch_only_while_the_api_server_works() {
        let start = Instant::now();
        let at = |seconds: u64| start + Duration::from_secs(seconds);
        let watch = || Subject::Watch { plural: "wireguardpeers".to_owned(), is_optional: false };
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
