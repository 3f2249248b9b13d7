//! A local copy of the objects of one type, kept by a watch.
//!
//! `kube::runtime::reflector::Store` does not fit. It keeps whole objects, and a second copy of all
//! of them during a relist, where an agent has 64 MiB for 10,000 peers. It cannot take in the answer
//! to a write, so a controller would give out an address again before the watch showed it taken. And
//! it does not report the objects that a relist found deleted, whose access must be revoked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::stream::{BoxStream, StreamExt};
use kube::Api;
use kube::runtime::watcher::{self, Event};
use wgnode_api::ObjectId;

use super::client::{Kind, simplify_error, version};

const RETRY: Duration = Duration::from_secs(1);
/// Each watch is renewed after this long. A dead connection is noticed only when its watch should
/// have ended, so this bounds how long it can delay a revocation.
const WATCH_SECONDS: u32 = 45;

/// The watch's events, for ever. A failure is logged once, and tried again.
pub fn watch<K: Kind>(api: Api<K>, config: watcher::Config) -> BoxStream<'static, Event<K>> {
    let events = watcher::watcher(api, config.timeout(WATCH_SECONDS)).boxed();
    let next = |(mut events, mut is_failing): (
        BoxStream<'static, watcher::Result<Event<K>>>,
        bool,
    )| async move {
        loop {
            match events.next().await? {
                Ok(event) => {
                    is_failing &= matches!(event, Event::Init);
                    return Some((event, (events, is_failing)));
                }
                // The history was compacted, and the watcher lists again by itself.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!(
                            "cannot watch {}, and will keep trying: {}",
                            K::plural(&()),
                            simplify_error(error)
                        );
                    }
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    };
    futures::stream::unfold((events, false), next).boxed()
}

pub fn labelled(selector: &str) -> watcher::Config {
    watcher::Config::default().labels(selector)
}

pub fn named(name: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("metadata.name={name}"))
}

/// Keeps only a `V` for each object, so that 10,000 of them stay small.
pub struct Cache<V> {
    objects: BTreeMap<ObjectId, (u64, V)>,
    /// During a listing, the objects that it has not shown yet. Before the first, an empty set.
    unlisted: Option<BTreeSet<ObjectId>>,
    newest: u64,
}

impl<V> Default for Cache<V> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), unlisted: Some(BTreeSet::new()), newest: 0 }
    }
}

impl<V> Cache<V> {
    /// Whether a listing is complete. Until then, an object that is missing here may well exist.
    pub fn has_synced(&self) -> bool {
        self.unlisted.is_none()
    }

    /// Once the cache has synced, it holds every write up to this `resourceVersion`.
    pub fn newest(&self) -> u64 {
        self.newest
    }

    pub fn get(&self, id: &ObjectId) -> Option<&V> {
        self.objects.get(id).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ObjectId, &V)> {
        self.objects.iter().map(|(id, (_, value))| (id, value))
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }

    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a V> {
        self.named_in(namespace).map(|(_, value)| value)
    }

    pub fn named_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = (&'a str, &'a V)> {
        let from = self.objects.range(ObjectId::new(namespace, "")..);
        from.take_while(move |(id, _)| id.namespace == namespace)
            .map(|(id, (_, value))| (id.name.as_str(), value))
    }

    /// Returns the objects that changed, each with what was kept of it before.
    pub fn apply<K: Kind>(
        &mut self,
        event: Event<K>,
        keep: impl FnOnce(K) -> V,
    ) -> Vec<(ObjectId, Option<V>)> {
        match event {
            Event::Init => {
                (self.unlisted, self.newest) = (Some(self.objects.keys().cloned().collect()), 0);
                Vec::new()
            }
            Event::InitDone => {
                let gone = self.unlisted.take().unwrap_or_default();
                gone.into_iter().map(|id| self.remove(id)).collect()
            }
            Event::InitApply(object) => {
                // A listed object replaces the cached one even if it is older, as after a restore of etcd.
                let (id, version) = (ObjectId::of(object.meta()), version(&object));
                self.unlisted.iter_mut().for_each(|unlisted| _ = unlisted.remove(&id));
                self.newest = self.newest.max(version);
                match self.objects.get(&id) {
                    Some((known, _)) if *known == version => Vec::new(),
                    _ => vec![self.insert(id, version, keep(object))],
                }
            }
            Event::Apply(object) => {
                self.newest = self.newest.max(version(&object));
                self.remember(object, keep).into_iter().collect()
            }
            Event::Delete(object) => {
                let (id, version) = (ObjectId::of(object.meta()), version(&object));
                let is_known = self.objects.get(&id).is_some_and(|(known, _)| *known <= version);
                is_known.then(|| self.remove(id)).into_iter().collect()
            }
        }
    }

    /// Takes in the answer to a write of ours, so that the next decision need not wait for the watch.
    pub fn remember<K: Kind>(
        &mut self,
        object: K,
        keep: impl FnOnce(K) -> V,
    ) -> Option<(ObjectId, Option<V>)> {
        let (id, version) = (ObjectId::of(object.meta()), version(&object));
        let is_newer = self.objects.get(&id).is_none_or(|(known, _)| *known < version);
        is_newer.then(|| self.insert(id, version, keep(object)))
    }

    pub fn remove(&mut self, id: ObjectId) -> (ObjectId, Option<V>) {
        let before = self.objects.remove(&id).map(|(_, value)| value);
        (id, before)
    }

    fn insert(&mut self, id: ObjectId, version: u64, value: V) -> (ObjectId, Option<V>) {
        let before = self.objects.insert(id.clone(), (version, value)).map(|(_, value)| value);
        (id, before)
    }
}
