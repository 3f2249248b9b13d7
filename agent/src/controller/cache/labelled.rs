//! A cache of objects that are watched by a label.
//!
//! An object that the watch does not show may still exist without the label: it may be someone
//! else's, or its label may have been removed. So it is looked up by name before it is created.

use std::collections::BTreeMap;
use std::time::Duration;

use kube::runtime::watcher::Event;
use tokio::time::Instant;
use wgnode_api::ObjectId;

use crate::controller::request::{Request, Verb};
use crate::kube::cache::Cache;
use crate::kube::client::Kind;

/// How long a lookup is trusted. No watch reports a change to what it found.
pub const LOOKUP_TTL: Duration = Duration::from_secs(10);

pub enum Found<'a, V> {
    /// It is not watched, and has not been looked up yet.
    Unknown,
    Absent,
    Present(&'a V),
}

pub struct LabelledCache<V> {
    pub watched: Cache<V>,
    lookups: BTreeMap<ObjectId, (Instant, Option<V>)>,
}

impl<V> Default for LabelledCache<V> {
    fn default() -> Self {
        Self { watched: Cache::default(), lookups: BTreeMap::new() }
    }
}

impl<V> LabelledCache<V> {
    /// Also returns whether the object needs a new lookup.
    pub fn find(&self, id: &ObjectId, now: Instant) -> (Found<'_, V>, bool) {
        match (self.watched.get(id), self.lookups.get(id)) {
            (Some(object), _) => (Found::Present(object), false),
            (None, Some((at, object))) => {
                (object.as_ref().map_or(Found::Absent, Found::Present), *at + LOOKUP_TTL <= now)
            }
            (None, None) => (Found::Unknown, true),
        }
    }

    /// Returns the objects that changed, each with its previous value.
    pub fn apply<K: Kind>(
        &mut self,
        event: Event<K>,
        keep: impl FnOnce(K) -> V,
    ) -> Vec<(ObjectId, Option<V>)> {
        let changed = self.watched.apply(event, keep);
        changed.iter().for_each(|(id, _)| self.forget_lookup(id));
        changed
    }

    pub fn store_answer<K: Kind>(
        &mut self,
        request: &Request,
        object: Option<K>,
        keep: impl FnOnce(K) -> V,
        now: Instant,
    ) {
        let id = request.target.id.clone();
        self.forget_lookup(&id);
        match (request.verb, object) {
            (Verb::Get, object) => _ = self.lookups.insert(id, (now, object.map(keep))),
            (_, Some(object)) => _ = self.watched.remember(object, keep),
            (_, None) => _ = self.watched.remove(id),
        }
    }

    pub fn forget_lookup(&mut self, id: &ObjectId) {
        self.lookups.remove(id);
    }

    /// Drops the lookups that no plan has renewed, such as those of a deleted network.
    pub fn drop_old_lookups(&mut self, now: Instant) {
        self.lookups.retain(|_, (at, _)| now < *at + 6 * LOOKUP_TTL);
    }
}
