//! The Secrets that networks use. Only their metadata is watched. A Secret is read when a plan
//! needs it, so the controller's memory does not grow with other people's Secrets.

use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::Secret;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Event;
use wgnode_api::{ObjectId, Problem};

use crate::kube::client::version;
use crate::kube::secrets::StoredSecret;

pub struct Secrets {
    /// `None` for a Secret that was read and does not exist.
    read: HashMap<ObjectId, Option<Box<StoredSecret>>>,
    /// The Secrets that each network's last plan used.
    used: HashMap<ObjectId, HashSet<ObjectId>>,
    /// During a listing, the Secrets in `read` that it has not shown yet.
    unlisted: Option<HashSet<ObjectId>>,
}

impl Default for Secrets {
    fn default() -> Self {
        Self { read: HashMap::new(), used: HashMap::new(), unlisted: Some(HashSet::new()) }
    }
}

impl Secrets {
    pub fn has_synced(&self) -> bool {
        self.unlisted.is_none()
    }

    /// Until this is true, `None` from [`Self::get`] does not mean that the Secret is absent.
    pub fn is_known(&self, id: &ObjectId) -> bool {
        // An invalid name is never requested: a slash in it would address some other resource.
        self.read.contains_key(id) || Problem::unless_name("", &id.name).is_err()
    }

    pub fn get(&self, id: &ObjectId) -> Option<&StoredSecret> {
        self.read.get(id)?.as_deref()
    }

    /// Forgets the Secrets that have changed, and returns the networks that use them.
    pub fn apply(&mut self, event: Event<PartialObjectMeta<Secret>>) -> Vec<ObjectId> {
        let cached = |id: &ObjectId| {
            self.read.get(id).map(|stored| stored.as_ref().map_or(0, |stored| stored.version))
        };
        let stale: Vec<ObjectId> = match event {
            Event::Init => {
                let present = self.read.iter().filter(|(_, stored)| stored.is_some());
                self.unlisted = Some(present.map(|(id, _)| id.clone()).collect());
                Vec::new()
            }
            Event::InitDone => self.unlisted.take().into_iter().flatten().collect(),
            Event::InitApply(secret) => {
                let id = ObjectId::of(&secret.metadata);
                self.unlisted.iter_mut().for_each(|unlisted| _ = unlisted.remove(&id));
                let differs = cached(&id).is_some_and(|cached| cached != version(&secret));
                differs.then_some(id).into_iter().collect()
            }
            Event::Apply(secret) | Event::Delete(secret) => {
                let id = ObjectId::of(&secret.metadata);
                let is_newer = cached(&id).is_some_and(|cached| cached < version(&secret));
                is_newer.then_some(id).into_iter().collect()
            }
        };
        stale.iter().for_each(|id| _ = self.read.remove(id));
        self.users(&stale)
    }

    /// Returns the networks that use the Secret.
    pub fn store_answer(
        &mut self,
        id: &ObjectId,
        stored: Option<Box<StoredSecret>>,
    ) -> Vec<ObjectId> {
        let users = self.users(std::slice::from_ref(id));
        if !users.is_empty() {
            self.read.insert(id.clone(), stored);
        }
        users
    }

    /// Notes which Secrets the network uses now, and drops those that no network uses any more.
    pub fn set_used(&mut self, network: &ObjectId, ids: HashSet<ObjectId>) {
        let before = match ids.is_empty() {
            true => self.used.remove(network),
            false => self.used.insert(network.clone(), ids),
        };
        let still_used = self.used.get(network);
        for id in before.iter().flatten() {
            let is_used = |used: &HashSet<ObjectId>| used.contains(id);
            if !still_used.is_some_and(is_used) && !self.used.values().any(is_used) {
                self.read.remove(id);
            }
        }
    }

    fn users(&self, ids: &[ObjectId]) -> Vec<ObjectId> {
        let users = self.used.iter().filter(|(_, used)| ids.iter().any(|id| used.contains(id)));
        users.map(|(network, _)| network.clone()).collect()
    }
}
