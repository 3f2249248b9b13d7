//! The manifest files and the state folder together: what `up` has in place of a cluster.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use wgnode_api::manifest::Manifest;
use wgnode_api::{ObjectId, PeerRecord, PolicyRecord, Wireguard, WireguardPolicy};
use wgnode_core::Host;
use wgnode_core::assemble::{Inputs, LastGood};
use wgnode_core::bounds::Bounds;
use wgnode_core::keys::PublicKey;
use wgnode_core::resolve::Environment;

use super::files::Files;
use super::finding::Finding;
use super::origins::Origins;
use super::resolver::{resolve_all, without_resolving};
use super::state::{State, StateDir};
use crate::node::LAST_GOOD_FILE;
use crate::stored_file::Remembered;

pub struct Source {
    pub files: Files,
    dir: StateDir,
    /// Ahead of the state on disk while that cannot be written.
    state: Arc<State>,
    last_good: Remembered<LastGood>,
    origins: Remembered<Origins>,
    bounds: Bounds,
    /// The findings of the last resolve, so that each is logged only when it first appears.
    logged: HashSet<Finding>,
}

impl Source {
    /// Locks the state folder and reads it.
    pub fn open(files: Files, state_dir: &Path, bounds: Bounds) -> Result<Self> {
        let dir = StateDir::open(state_dir)?;
        Ok(Self {
            files,
            state: Arc::clone(dir.stored()),
            dir,
            last_good: Remembered::open(state_dir.join(LAST_GOOD_FILE)),
            origins: Origins::open(state_dir),
            bounds,
            logged: HashSet::new(),
        })
    }

    /// Resolves the loaded files, in memory. `main_address` is the endpoint of a network that names
    /// none. Pass the result through [`Self::servable`].
    pub fn resolve(&mut self, main_address: Option<IpAddr>) -> Result<Inputs> {
        let environment = Environment {
            endpoint_host: main_address.map(Host::Address),
            bounds: self.bounds.clone(),
            ..Environment::default()
        };
        let mut state = State::clone(&self.state);
        let resolved = resolve_all(self.files.manifests(), &mut state, &environment)?;
        let is_replacement =
            |(id, key): &(&ObjectId, _)| self.state.keys.get(id).is_some_and(|old| old != *key);
        for (secret, _) in state.keys.iter().filter(is_replacement) {
            tracing::warn!("made a new key for {secret}, since its earlier one had been replaced");
        }
        if state != *self.state {
            self.state = Arc::new(state);
        }
        for finding in resolved.findings.iter().filter(|finding| !self.logged.contains(finding)) {
            match finding.is_error {
                true => tracing::error!("{finding}"),
                false => tracing::warn!("{finding}"),
            }
        }
        self.logged = resolved.findings.into_iter().collect();
        self.origins.value = Origins::of(self.files.manifests());
        Ok(resolved.inputs)
    }

    /// The networks whose server keys were made because the folder had no state.
    pub fn networks_with_first_keys(&self) -> impl Iterator<Item = &ObjectId> {
        let networks = self.state.networks.keys().filter(|_| self.dir.is_new);
        networks.filter(|id| self.state.keys.contains_key(id))
    }

    /// Writes the state, if it has changed or its file has vanished.
    pub fn store(&mut self) -> Result<()> {
        self.dir.store(&self.state)
    }

    pub fn is_stored(&self) -> bool {
        Arc::ptr_eq(self.dir.stored(), &self.state) || *self.dir.stored() == self.state
    }

    /// No key and no address reaches a device before it is on disk. While the state is not stored,
    /// the files are served under the stored records, so whatever they take away is gone all the same.
    pub fn servable(&mut self, resolved: Inputs) -> Inputs {
        let mut inputs = match self.is_stored() {
            true => resolved,
            false => without_resolving(self.files.manifests(), &self.stored_and_not_revoked()),
        };
        self.last_good.value.restrict(&mut inputs);
        inputs
    }

    /// The stored state, in which the peers are suspended that have been refused or rotated since.
    fn stored_and_not_revoked(&self) -> State {
        let mut state = State::clone(self.dir.stored());
        for (id, stored) in &mut state.peers {
            let now = self.state.peers.get(id).and_then(|now| now.accepted.as_ref());
            if let Some((record, now)) = stored.accepted.as_mut().zip(now) {
                record.suspended |= now.suspended || now.public_key != record.public_key;
            }
        }
        state
    }

    /// Starts writing the files that only help the next process.
    pub fn remember(&mut self) {
        self.last_good.store();
        self.origins.store();
    }

    /// For a start at which some files cannot be read: the others under the stored records, and the
    /// keys of the peers that may be in the unread files.
    pub fn partial_inputs(&self) -> (Inputs, BTreeSet<(ObjectId, PublicKey)>) {
        let present = Origins::of(self.files.manifests()).names(|_| true);
        let accounted_for = self.origins.value.names(|path| self.files.accounts_for(path));

        let unread =
            |id: &&ObjectId| !present.networks.contains(id) && !accounted_for.networks.contains(id);
        let policy = |(id, record): (&ObjectId, &PolicyRecord)| {
            let is_unread = !present.policies.contains(id) && !accounted_for.policies.contains(id);
            is_unread.then(|| WireguardPolicy {
                spec: record.spec.clone(),
                ..WireguardPolicy::named(id)
            })
        };
        let remembered = Manifest {
            wireguards: self.state.networks.keys().filter(unread).map(Wireguard::named).collect(),
            policies: self.state.policies.iter().filter_map(policy).collect(),
            services: self.last_good.value.services().clone().into_iter().collect(),
            ..Manifest::default()
        };
        // The empty path comes first, so a Service in a readable file replaces the remembered one.
        let mut files = self.files.manifests().clone();
        files.insert(PathBuf::new(), remembered);
        let mut inputs = without_resolving(&files, &self.state);
        self.last_good.value.clone().restrict(&mut inputs);

        let unread =
            |id: &ObjectId| !present.peers.contains(id) && !accounted_for.peers.contains(id);
        let spared =
            self.state.peers.iter().filter(|(id, _)| unread(id)).filter_map(|(id, stored)| {
                let PeerRecord { wireguard_ref, public_key, .. } = stored.accepted.as_ref()?;
                let network = id.sibling(wireguard_ref);
                inputs.networks.iter().find(|input| input.wireguard.id() == network)?;
                Some((network, public_key.parse().ok()?))
            });
        let spared = spared.collect();
        (inputs, spared)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use tempfile::{TempDir, tempdir};

    use super::super::fixtures::{id, network, peer, secret};
    use super::*;

    /// The state as release 0.1.0 wrote it. Every later release must read all of it.
    const FORMAT_1: &str = include_str!("state-1.json");

    /// Opens `folder/state` with the manifests that [`FORMAT_1`] was written for.
    fn open(folder: &TempDir) -> Result<Source> {
        let file = folder.path().join("vpn.yaml");
        let vpn = network("vpn", "peerCIDRv6: 'fd00:8::/64'");
        fs::write(&file, vpn + &peer("alice", "") + &peer("bob", ""))?;
        Source::open(Files::read(vec![file])?, &folder.path().join("state"), Bounds::default())
    }

    /// One pass of `up`: what it serves, and whether the state was stored.
    fn serve(source: &mut Source) -> (Inputs, Result<()>) {
        let (resolved, stored) = (source.resolve(None).unwrap(), source.store());
        (source.servable(resolved), stored)
    }

    fn members(inputs: &Inputs) -> Vec<&str> {
        inputs.members().map(|member| member.name.as_str()).collect()
    }

    fn with_state(text: &str) -> TempDir {
        let folder = tempdir().unwrap();
        fs::create_dir(folder.path().join("state")).unwrap();
        fs::write(folder.path().join("state/state.json"), text).unwrap();
        folder
    }

    fn stored(folder: &TempDir) -> String {
        fs::read_to_string(folder.path().join("state/state.json")).unwrap()
    }

    #[test]
    fn new_keys_are_on_disk_private_and_versioned_before_they_are_used() {
        let folder = tempdir().unwrap();
        let inputs = serve(&mut open(&folder).unwrap()).0;
        let server_key = &inputs.networks[0].keys.as_ref().unwrap().private_key;
        let state: serde_json::Value = serde_json::from_str(&stored(&folder)).unwrap();
        assert_eq!(state["keys"]["default/vpn"], server_key.expose_base64());
        assert_eq!(state["version"], 1);
        let mode = |path| folder.path().join(path).metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!((mode("state"), mode("state/state.json")), (0o700, 0o600));
    }

    #[test]
    fn a_state_folder_of_format_1_keeps_every_key_address_and_config() {
        let folder = with_state(FORMAT_1);
        let mut source = open(&folder).unwrap();
        let before = source.state.clone();
        let inputs = serve(&mut source).0;
        assert!(source.state.keys == before.keys && source.state.peers == before.peers);
        assert_eq!(inputs.networks[0].keys.as_ref().unwrap().private_key, before.keys[&id("vpn")]);
        assert_eq!(inputs.members().count(), 2);
    }

    #[test]
    fn a_damaged_or_newer_state_file_is_refused_unquoted_and_left_as_it_is() {
        let key = "qHnO+Y+JkdEc9Bj03y6zMfXcz87lQRRAoLit1SwTOE8=";
        for (text, cause) in [
            (FORMAT_1[..FORMAT_1.len() / 2].to_owned(), "is damaged"),
            (FORMAT_1.replace("51820,", &format!("\"{key}\",")), "is damaged"),
            (FORMAT_1.replace("\"version\": 1", "\"version\": 2"), "has format version 2"),
        ] {
            let folder = with_state(&text);
            let error = format!("{:#}", open(&folder).err().unwrap());
            assert!(
                error.contains(&format!("state.json {cause}")) && !error.contains(key),
                "{error}"
            );
            assert_eq!(stored(&folder), text);
        }
    }

    #[test]
    fn a_state_folder_has_one_user_at_a_time() {
        let folder = tempdir().unwrap();
        let _first = open(&folder).unwrap();
        assert!(format!("{:#}", open(&folder).err().unwrap()).ends_with("another wgnode uses it"));
    }

    #[test]
    fn no_key_is_used_while_the_state_cannot_be_written() {
        let folder = tempdir().unwrap();
        let (mut source, draft) =
            (open(&folder).unwrap(), folder.path().join("state/state.json.new"));
        fs::create_dir(&draft).unwrap();
        for _ in 0..2 {
            let (inputs, stored) = serve(&mut source);
            assert!(stored.unwrap_err().to_string().starts_with("writing "));
            assert!(members(&inputs).is_empty() && inputs.networks[0].keys.is_none());
        }
        fs::remove_dir(&draft).unwrap();
        assert_eq!(members(&serve(&mut source).0), ["alice", "bob"]);
        assert!(stored(&folder).contains("default/alice-peer"));
    }

    #[test]
    fn access_is_taken_away_while_the_state_cannot_be_written() {
        let own_key = format!("publicKey: '{}'", PublicKey([9; 32]));
        let rotation = peer("alice", "") + &secret("alice-peer", 1);
        for alice in
            [String::new(), peer("alice", "disabled: true"), peer("alice", &own_key), rotation]
        {
            let folder = with_state(FORMAT_1);
            let mut source = open(&folder).unwrap();
            fs::create_dir(folder.path().join("state/state.json.new")).unwrap();
            let vpn = network("vpn", "peerCIDRv6: 'fd00:8::/64', egressNetworkPolicies: [{}]");
            let file = folder.path().join("vpn.yaml");
            fs::write(&file, vpn + &alice + &peer("bob", "") + &peer("new", "")).unwrap();
            source.files = Files::read(vec![file]).unwrap();
            let (inputs, stored) = serve(&mut source);
            assert!(stored.is_err() && members(&inputs) == ["bob"], "{alice}");
            let vpn = inputs.desired().networks.remove(0);
            assert!(!vpn.accepts(vpn.members().next().unwrap(), [192, 0, 2, 2].into(), None, 0));
        }
    }

    #[test]
    fn a_start_with_an_unreadable_file_spares_only_the_peers_that_were_in_it() {
        let folder = tempdir().unwrap();
        let (first, second) = (folder.path().join("a.yaml"), folder.path().join("b.yaml"));
        fs::write(&first, peer("removed", "") + &peer("kept", "")).unwrap();
        fs::write(&second, network("vpn", "") + &peer("unread", "")).unwrap();
        let files = || Files::open(vec![first.clone(), second.clone()]).0;
        let mut source =
            Source::open(files(), &folder.path().join("state"), Bounds::default()).unwrap();
        let before = serve(&mut source).0;

        fs::write(&first, peer("kept", "")).unwrap();
        fs::write(&second, "broken: [").unwrap();
        source.files = files();
        let (inputs, spared) = source.partial_inputs();
        let unread = before.members().find(|member| member.name == "unread").unwrap();
        assert_eq!(
            (members(&inputs), spared),
            (vec!["kept"], [(id("vpn"), unread.public_key)].into())
        );
    }

    #[test]
    fn a_start_with_a_mistyped_path_or_an_emptied_file_or_folder_revokes_nobody() {
        let (root, state) = (tempdir().unwrap(), tempdir().unwrap());
        let (folder, file) = (root.path().join("etc"), root.path().join("etc/vpn.yaml"));
        fs::create_dir(&folder).unwrap();
        fs::write(&file, network("vpn", "") + &peer("alice", "") + &secret("alice-peer", 1))
            .unwrap();
        let files = |path: &Path| Files::open(vec![path.to_owned()]).0;
        let mut source = Source::open(files(&folder), state.path(), Bounds::default()).unwrap();
        serve(&mut source).1.unwrap();
        let mut spared = |path: &Path| {
            source.files = files(path);
            (
                source.partial_inputs().1.len(),
                source.origins.value.emptied_secrets(&source.files).len(),
            )
        };
        assert_eq!(spared(&root.path().join("ect")), (1, 0));
        fs::write(&file, "").unwrap();
        assert_eq!(spared(&folder), (1, 1));
        fs::remove_file(&file).unwrap();
        assert_eq!(spared(&folder), (1, 0));
        fs::write(folder.join("other.yaml"), network("vpn", "")).unwrap();
        assert_eq!(spared(&folder), (0, 0));
    }
}
