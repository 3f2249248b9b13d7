//! The Secrets that networks use. Only metadata is watched, and only these are read and kept, so the
//! controller's memory does not grow with other people's Secrets.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Event;
use wgnode_api::{ObjectId, Problem};

use crate::kube::client::{Requests, version};
use crate::kube::secrets::{REQUESTS_AT_ONCE, Stored};

pub struct Secrets {
    requests: Requests,
    /// `None` for a Secret that is known not to exist.
    known: HashMap<ObjectId, Option<Arc<Stored>>>,
    /// The Secrets that each network used when it was last reconciled.
    used: HashMap<ObjectId, HashSet<ObjectId>>,
    unlisted: Option<HashSet<ObjectId>>,
}

impl Secrets {
    pub fn new(requests: Requests) -> Self {
        Self {
            requests,
            known: HashMap::new(),
            used: HashMap::new(),
            unlisted: Some(HashSet::new()),
        }
    }

    pub fn has_synced(&self) -> bool {
        self.unlisted.is_none()
    }

    /// Of a Secret that was loaded.
    pub fn get(&self, id: &ObjectId) -> Option<&Arc<Stored>> {
        self.known.get(id)?.as_ref()
    }

    /// Forgets what has changed, and returns the networks that use it.
    pub fn apply(&mut self, event: Event<PartialObjectMeta<Secret>>) -> Vec<ObjectId> {
        let known = |id: &ObjectId| {
            self.known.get(id).map(|stored| stored.as_ref().map_or(0, |s| s.version))
        };
        let stale: Vec<ObjectId> = match event {
            Event::Init => {
                self.unlisted = Some(
                    self.known
                        .iter()
                        .filter(|(_, s)| s.is_some())
                        .map(|(id, _)| id.clone())
                        .collect(),
                );
                Vec::new()
            }
            Event::InitDone => self.unlisted.take().into_iter().flatten().collect(),
            Event::InitApply(secret) => {
                let id = ObjectId::of(&secret.metadata);
                self.unlisted.iter_mut().for_each(|unlisted| _ = unlisted.remove(&id));
                known(&id)
                    .filter(|known| *known != version(&secret))
                    .map(|_| id)
                    .into_iter()
                    .collect()
            }
            Event::Apply(secret) | Event::Delete(secret) => {
                let id = ObjectId::of(&secret.metadata);
                known(&id)
                    .filter(|known| *known < version(&secret))
                    .map(|_| id)
                    .into_iter()
                    .collect()
            }
        };
        stale.iter().for_each(|id| _ = self.known.remove(id));
        let users = self.used.iter().filter(|(_, used)| stale.iter().any(|id| used.contains(id)));
        users.map(|(network, _)| network.clone()).collect()
    }

    /// Reads those of `ids` that are not at hand, and notes that `network` uses them all.
    pub async fn load(
        &mut self,
        network: &ObjectId,
        ids: impl IntoIterator<Item = ObjectId>,
    ) -> Result<()> {
        // A name that no Secret can have would make a request for some other path.
        let ids: HashSet<ObjectId> =
            ids.into_iter().filter(|id| Problem::unless_name("", &id.name).is_ok()).collect();
        let missing: Vec<ObjectId> =
            ids.iter().filter(|id| !self.known.contains_key(id)).cloned().collect();
        self.used.entry(network.clone()).or_default().extend(ids);
        let requests = self.requests.clone();
        let read = move |id: ObjectId| {
            let requests = requests.clone();
            async move { (requests.get::<Secret>(&id).await, id) }
        };
        let mut answers =
            futures::stream::iter(missing).map(read).buffer_unordered(REQUESTS_AT_ONCE);
        while let Some((secret, id)) = answers.next().await {
            self.known.insert(id, secret?.map(|secret| Arc::new(Stored::of(secret))));
        }
        Ok(())
    }

    /// Takes in the answer to a write. After a failure the Secret is read again.
    pub fn written(&mut self, id: &ObjectId, answer: Result<Secret>) -> Result<()> {
        self.known.remove(id);
        self.known.insert(id.clone(), Some(Arc::new(Stored::of(answer?))));
        Ok(())
    }

    /// Starts a reconcile: what `network` uses is noted anew. Returns what it used before.
    pub fn begin(&mut self, network: &ObjectId) -> HashSet<ObjectId> {
        self.used.remove(network).unwrap_or_default()
    }

    pub fn keep(&mut self, network: &ObjectId, ids: HashSet<ObjectId>) {
        self.used.entry(network.clone()).or_default().extend(ids);
    }

    /// Lets go of those of `ids` that no network uses any more.
    pub fn release(&mut self, ids: HashSet<ObjectId>) {
        for id in ids.iter().filter(|id| !self.used.values().any(|used| used.contains(id))) {
            self.known.remove(id);
        }
    }
}
