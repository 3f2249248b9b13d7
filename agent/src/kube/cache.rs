//! A local copy of the objects of one type, kept by a watch.
//!
//! `kube::runtime::reflector::Store` does not fit. It keeps whole objects, and a second copy of all
//! of them during a relist, where an agent has 64 MiB for 10,000 peers. It cannot take in the answer
//! to a write, so a controller would give out an address again before the watch showed it taken. And
//! it does not report the objects that a relist found deleted, whose access must be revoked.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use kube::runtime::watcher::Event;
use wgnode_api::ObjectId;

use super::client::{Kind, version};

/// Keeps only a `V` for each object, so that 10,000 of them stay small.
pub struct Cache<V> {
    objects: BTreeMap<ObjectId, (Revision, V)>,
    listing: Option<Listing<V>>,
    has_listed: bool,
    newest: u64,
}

/// A listing takes effect as a whole when it is complete. Until then the cache stays usable, and
/// never holds both a deleted peer and the one that has its address now.
struct Listing<V> {
    changed: BTreeMap<ObjectId, (Revision, V)>,
    /// The cached objects that it has not shown yet.
    unlisted: BTreeSet<ObjectId>,
    newest: u64,
}

#[derive(Clone, Copy, PartialEq)]
struct Revision {
    version: u64,
    /// A hash of the UID and the generation. A restored etcd gives out the same versions again.
    identity: u64,
}

impl Revision {
    fn of<K: Kind>(object: &K) -> Self {
        let identity = (&object.meta().uid, object.meta().generation);
        let identity = BuildHasherDefault::<DefaultHasher>::new().hash_one(identity);
        Self { version: version(object), identity }
    }
}

impl<V> Default for Cache<V> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), listing: None, has_listed: false, newest: 0 }
    }
}

impl<V> Cache<V> {
    /// Whether any listing has been completed. Until then, an object that is missing here may well exist.
    pub fn has_listed(&self) -> bool {
        self.has_listed
    }

    /// Whether, besides, no new listing is under way.
    pub fn has_synced(&self) -> bool {
        self.has_listed && self.listing.is_none()
    }

    /// The cache holds every write up to this `resourceVersion`.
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
                let unlisted = self.objects.keys().cloned().collect();
                self.listing = Some(Listing { changed: BTreeMap::new(), unlisted, newest: 0 });
                self.newest = 0;
                Vec::new()
            }
            Event::InitApply(object) => {
                let (id, revision) = (ObjectId::of(object.meta()), Revision::of(&object));
                let Some(listing) = &mut self.listing else { return Vec::new() };
                listing.unlisted.remove(&id);
                listing.newest = listing.newest.max(revision.version);
                // A listed object replaces the cached one even if it is older, as after a restore of etcd.
                if self.objects.get(&id).is_none_or(|(known, _)| *known != revision) {
                    listing.changed.insert(id, (revision, keep(object)));
                }
                Vec::new()
            }
            Event::InitDone => {
                self.has_listed = true;
                let Some(Listing { changed, unlisted, newest }) = self.listing.take() else {
                    return Vec::new();
                };
                self.newest = newest;
                let mut all: Vec<_> = unlisted.into_iter().map(|id| self.remove(id)).collect();
                all.extend(
                    changed
                        .into_iter()
                        .map(|(id, (revision, value))| self.insert(id, revision, value)),
                );
                all
            }
            Event::Apply(object) => {
                self.newest = self.newest.max(version(&object));
                self.remember(object, keep).into_iter().collect()
            }
            Event::Delete(object) => {
                let (id, version) = (ObjectId::of(object.meta()), version(&object));
                let is_known =
                    self.objects.get(&id).is_some_and(|(known, _)| known.version <= version);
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
        let (id, revision) = (ObjectId::of(object.meta()), Revision::of(&object));
        let is_newer =
            self.objects.get(&id).is_none_or(|(known, _)| known.version < revision.version);
        is_newer.then(|| self.insert(id, revision, keep(object)))
    }

    pub fn remove(&mut self, id: ObjectId) -> (ObjectId, Option<V>) {
        let before = self.objects.remove(&id).map(|(_, value)| value);
        (id, before)
    }

    fn insert(&mut self, id: ObjectId, revision: Revision, value: V) -> (ObjectId, Option<V>) {
        let before = self.objects.insert(id.clone(), (revision, value)).map(|(_, value)| value);
        (id, before)
    }
}
