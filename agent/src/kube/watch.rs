//! Lists and watches one kind of object, with a deadline on every step.
//!
//! `kube::runtime::watcher` waits for a list without limit, and after an error it resumes from the
//! last version that it saw. A restored etcd reuses versions, so such a watch silently skips what
//! happens next, deletions included. Here a watch is resumed only if it has ended in good order and
//! the API server's version has not gone backwards. After anything else, all is listed again.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::stream::{BoxStream, StreamExt};
use kube::Api;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::runtime::watcher::Event;
use tokio::time::{Instant, sleep, timeout_at};

use super::client::{Kind, REQUEST_TIMEOUT, status_code, version, within};
use crate::telemetry::{Watchdog, note_answer};

/// A page is decoded as a whole, and with its managed fields a peer then takes about 20 KiB.
const PAGE_SIZE: u32 = 100;
pub const RETRY: Duration = Duration::from_secs(1);
/// How long past its end a watch may stay open, and the deadline of the requests between two watches.
const GRACE: Duration = Duration::from_secs(5);

/// Which objects to watch, and how closely.
#[derive(Clone)]
pub struct Selection {
    params: ListParams,
    /// A dead connection is noticed only when its watch should have ended.
    seconds: u32,
    is_optional: bool,
    is_monitored: bool,
}

impl Selection {
    pub fn all() -> Self {
        Self { params: ListParams::default(), seconds: 45, is_optional: false, is_monitored: true }
    }

    pub fn labelled(selector: &str) -> Self {
        Self { params: ListParams::default().labels(selector), ..Self::all() }
    }

    pub fn named(name: &str) -> Self {
        Self {
            params: ListParams::default().fields(&format!("metadata.name={name}")),
            ..Self::all()
        }
    }

    /// For objects whose changes take access away: a dead connection delays them by 15 s at most.
    pub fn urgent(self) -> Self {
        Self { seconds: 10, ..self }
    }

    /// For objects without which the process still does its work, and so passes its probe.
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// For objects that decide nobody's access, so that a failing watch shows in no probe or status.
    pub fn unmonitored(self) -> Self {
        Self { is_monitored: false, ..self }
    }
}

/// The events of listings and watches, for ever. A failure is logged once, and tried again.
pub fn watch<K: Kind>(api: Api<K>, selection: Selection) -> BoxStream<'static, Event<K>> {
    let watch = Watch::new(api, selection);
    futures::stream::unfold(watch, async |mut watch| Some((watch.next().await, watch))).boxed()
}

pub(super) struct Watch<K> {
    api: Api<K>,
    selection: Selection,
    state: State<K>,
    /// The newest `resourceVersion` that the API server has shown since the last listing began.
    version: u64,
    watchdog: Watchdog,
    /// The failures since a watch last worked.
    failures: u32,
}

enum State<K> {
    Unlisted,
    Listing { page: std::vec::IntoIter<K>, next_page: Option<String> },
    Listed,
    Watching { events: BoxStream<'static, kube::Result<WatchEvent<K>>>, started: Instant },
}

impl<K: Kind> Watch<K> {
    pub fn new(api: Api<K>, selection: Selection) -> Self {
        let watchdog = match selection.is_monitored {
            true => Watchdog::for_watch(&K::plural(&()), selection.is_optional),
            false => Watchdog::unmonitored(),
        };
        Self { api, selection, state: State::Unlisted, version: 0, watchdog, failures: 0 }
    }

    async fn next(&mut self) -> Event<K> {
        loop {
            match self.step().await {
                Ok(Some(event)) => return event,
                Ok(None) => {}
                Err(error) => self.fail(&error).await,
            }
        }
    }

    /// Like `next`, for a kind that may not be installed or may not be listed. Such a refusal is
    /// returned, and is no stall.
    pub async fn next_or_refusal(&mut self) -> Result<Event<K>> {
        loop {
            match self.step().await {
                Ok(Some(event)) => return Ok(event),
                Ok(None) => {}
                Err(error) if matches!(status_code(&error), Some(403 | 404)) => {
                    self.watchdog.finish(true);
                    self.restart();
                    return Err(error);
                }
                Err(error) => self.fail(&error).await,
            }
        }
    }

    /// Makes the next step list everything again.
    pub fn restart(&mut self) {
        self.state = State::Unlisted;
    }

    async fn fail(&mut self, error: &anyhow::Error) {
        (self.state, self.failures) = (State::Unlisted, self.failures.saturating_add(1));
        self.watchdog.start();
        match self.failures {
            1 => tracing::warn!("cannot watch {}, and will keep trying: {error:#}", K::plural(&())),
            _ => sleep(RETRY).await,
        }
    }

    async fn step(&mut self) -> Result<Option<Event<K>>> {
        match &mut self.state {
            State::Unlisted => {
                self.watchdog.start();
                self.list(None).await.map(|()| Some(Event::Init))
            }
            State::Listing { page, next_page } => match page.next() {
                Some(object) => Ok(Some(Event::InitApply(object))),
                None if let Some(token) = next_page.take() => {
                    // A long listing is progress, unless it has had to start over.
                    self.watchdog.finish(self.failures == 0);
                    self.watchdog.start();
                    self.list(Some(token)).await.map(|()| None)
                }
                None => {
                    self.state = State::Listed;
                    self.watchdog.finish(true);
                    Ok(Some(Event::InitDone))
                }
            },
            State::Listed => self.open().await.map(|()| None),
            State::Watching { events, started } => {
                let started = *started;
                let deadline = started + Duration::from_secs(self.selection.seconds.into()) + GRACE;
                let event = timeout_at(deadline, events.next()).await.ok();
                match event.context("the API server has fallen silent")? {
                    Some(event) => self.take(event.map_err(super::client::simplify_error)?),
                    None => self.renew(started, deadline).await.map(|()| None),
                }
            }
        }
    }

    async fn list(&mut self, continue_token: Option<String>) -> Result<()> {
        let params =
            ListParams { continue_token, ..self.selection.params.clone() }.limit(PAGE_SIZE);
        let list = within(REQUEST_TIMEOUT, self.api.list(&params)).await?;
        note_answer();
        self.version = parse(list.metadata.resource_version.as_deref())?;
        let next_page = list.metadata.continue_.filter(|token| !token.is_empty());
        self.state = State::Listing { page: list.items.into_iter(), next_page };
        Ok(())
    }

    async fn open(&mut self) -> Result<()> {
        let ListParams { label_selector, field_selector, .. } = self.selection.params.clone();
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default() }
            .timeout(self.selection.seconds);
        let events = within(GRACE, self.api.watch(&params, &self.version.to_string())).await?;
        self.state = State::Watching { events: events.boxed(), started: Instant::now() };
        Ok(())
    }

    fn take(&mut self, event: WatchEvent<K>) -> Result<Option<Event<K>>> {
        let (version, event) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                (version(&object), Some(Event::Apply(object)))
            }
            WatchEvent::Deleted(object) => (version(&object), Some(Event::Delete(object))),
            WatchEvent::Bookmark(mark) => (parse(Some(&mark.metadata.resource_version))?, None),
            // The history was compacted, which is routine.
            WatchEvent::Error(status) if status.code == 410 => {
                self.state = State::Unlisted;
                return Ok(None);
            }
            WatchEvent::Error(status) => {
                return Err(super::client::simplify_error(kube::Error::Api(status)));
            }
        };
        self.ensure_not_behind(version)?;
        (self.version, self.failures) = (version, 0);
        Ok(event)
    }

    /// Decides how to go on after a watch has ended.
    async fn renew(&mut self, started: Instant, deadline: Instant) -> Result<()> {
        // A process that was paused cannot tell what has happened to the API server meanwhile.
        if Instant::now() > deadline {
            self.state = State::Unlisted;
            return Ok(());
        }
        // A server that ends each watch at once must not cause a busy loop.
        tokio::time::sleep_until(started + RETRY).await;
        let list = within(GRACE, self.api.list(&self.selection.params.clone().limit(1))).await?;
        note_answer();
        self.ensure_not_behind(parse(list.metadata.resource_version.as_deref())?)?;
        (self.state, self.failures) = (State::Listed, 0);
        Ok(())
    }

    fn ensure_not_behind(&self, version: u64) -> Result<()> {
        let known = self.version;
        ensure!(
            version >= known,
            "versions went back from {known} to {version}, as after a restore"
        );
        Ok(())
    }
}

fn parse(version: Option<&str>) -> Result<u64> {
    version.and_then(|text| text.parse().ok()).context("the answer has no resourceVersion")
}

#[cfg(test)]
mod tests;
