//! The manifest files and the state folder together: what `up` has in place of a cluster.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use wgnode_core::Host;
use wgnode_core::assemble::Inputs;
use wgnode_core::bounds::Bounds;
use wgnode_core::resolve::Environment;

use super::files::Files;
use super::finding::Finding;
use super::resolver::resolve_all;
use super::state::{State, StateDir};

pub struct Source {
    pub files: Files,
    dir: StateDir,
    /// Always the same as the state on disk.
    state: State,
    bounds: Bounds,
    /// The findings of the last resolve, so that each is logged only when it first appears.
    logged: HashSet<Finding>,
}

impl Source {
    /// Locks the state folder and reads it.
    pub fn open(files: Files, state_dir: &Path, bounds: Bounds) -> Result<Self> {
        let dir = StateDir::open(state_dir)?;
        let state = State::read(state_dir)?.unwrap_or_default();
        Ok(Self { files, dir, state, bounds, logged: HashSet::new() })
    }

    /// Resolves the loaded files. It fails if the state cannot be written, so no key reaches a device
    /// or a config before it is on disk. `main_address` is the endpoint of a network that names none.
    pub fn resolve(&mut self, main_address: Option<IpAddr>) -> Result<Inputs> {
        let environment = Environment {
            endpoint_host: main_address.map(Host::Address),
            bounds: self.bounds.clone(),
            ..Environment::default()
        };
        let mut state = self.state.clone();
        let resolved = resolve_all(self.files.manifests(), &mut state, &environment)?;
        if state != self.state {
            self.dir.write(&mut state)?;
        }
        self.state = state;
        for finding in resolved.findings.iter().filter(|finding| !self.logged.contains(finding)) {
            match finding.is_error {
                true => tracing::error!("{finding}"),
                false => tracing::warn!("{finding}"),
            }
        }
        self.logged = resolved.findings.into_iter().collect();
        Ok(resolved.inputs)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use tempfile::{TempDir, tempdir};

    use super::super::fixtures::{id, network, peer};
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
        let inputs = open(&folder).unwrap().resolve(None).unwrap();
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
        let inputs = source.resolve(None).unwrap();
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
            assert!(source.resolve(None).unwrap_err().to_string().starts_with("writing "));
        }
        fs::remove_dir(&draft).unwrap();
        assert_eq!(source.resolve(None).unwrap().members().count(), 2);
        assert!(stored(&folder).contains("default/alice-peer"));
    }
}
