//! Which file each object came from. When `up` starts and cannot read a file, this tells the objects
//! that were removed from the other files from those that may still be in that one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use wgnode_api::{Object, ObjectId};

use super::files::{EMPTIED, Files, Manifests, absolute, printable};
use crate::stored_file::Remembered;

const FILE: &str = "origins.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Origins(BTreeMap<PathBuf, Names>);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Names {
    pub networks: BTreeSet<ObjectId>,
    pub peers: BTreeSet<ObjectId>,
    pub policies: BTreeSet<ObjectId>,
    has_secrets: bool,
}

impl Origins {
    pub fn open(state_dir: &Path) -> Remembered<Self> {
        Remembered::open(state_dir.join(FILE))
    }

    pub fn of(files: &Manifests) -> Self {
        let names = files.iter().map(|(path, manifest)| {
            let networks = manifest.wireguards.iter().map(Object::id).collect();
            let peers = manifest.peers.iter().map(Object::id).collect();
            let policies = manifest.policies.iter().map(Object::id).collect();
            (
                absolute(path),
                Names { networks, peers, policies, has_secrets: !manifest.secrets.is_empty() },
            )
        });
        Self(names.collect())
    }

    /// An error for each file that held Secrets and is empty now. Serving without them would replace
    /// private keys and drop preshared ones.
    pub fn emptied_secrets(&self, files: &Files) -> Vec<String> {
        let emptied =
            self.0.iter().filter(|(path, names)| names.has_secrets && files.is_empty(path));
        emptied.map(|(path, _)| format!("{}: {EMPTIED}", printable(path))).collect()
    }

    /// The objects of the files that `includes` selects.
    pub fn names(&self, includes: impl Fn(&Path) -> bool) -> Names {
        let mut all = Names::default();
        for (_, Names { networks, peers, policies, .. }) in
            self.0.iter().filter(|(path, _)| includes(path))
        {
            all.networks.extend(networks.iter().cloned());
            all.peers.extend(peers.iter().cloned());
            all.policies.extend(policies.iter().cloned());
        }
        all
    }
}
