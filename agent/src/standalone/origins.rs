//! Which file each object came from. When `up` starts and cannot read a file, this tells the objects
//! that were removed from the other files from those that may still be in that one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use wgnode_api::{Object, ObjectId};

use super::files::Manifests;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Origins(BTreeMap<PathBuf, Names>);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Names {
    pub networks: BTreeSet<ObjectId>,
    pub peers: BTreeSet<ObjectId>,
}

impl Origins {
    pub fn of(files: &Manifests) -> Self {
        let names = files.iter().map(|(path, manifest)| {
            let networks = manifest.wireguards.iter().map(Object::id).collect();
            (
                path.clone(),
                Names { networks, peers: manifest.peers.iter().map(Object::id).collect() },
            )
        });
        Self(names.collect())
    }

    /// The objects of the files that `includes` selects.
    pub fn names(&self, includes: impl Fn(&Path) -> bool) -> Names {
        let mut all = Names::default();
        for (_, Names { networks, peers }) in self.0.iter().filter(|(path, _)| includes(path)) {
            all.networks.extend(networks.iter().cloned());
            all.peers.extend(peers.iter().cloned());
        }
        all
    }
}
