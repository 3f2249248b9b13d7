//! The state folder: one file with every key, address and config, private to its owner.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use wgnode_api::{NetworkRecord, ObjectId, PeerRecord, PolicyRecord};
use wgnode_core::keys::{GatewayKeys, SecretKey};
use wgnode_core::resolve::peer_secret_name;

use crate::stored_file::{StoredFile, private_file};

const FILE: &str = "state.json";
const LOCK: &str = "lock";
const VERSION: u32 = 1;
/// The longest that a revocation waits for the disk.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// Nothing is removed when a network or a peer leaves the manifests, so a mistake in a file loses no key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct State {
    version: u32,
    /// The private keys that wgnode made, under the name of the Secret that a cluster would have.
    pub keys: BTreeMap<ObjectId, SecretKey>,
    pub networks: BTreeMap<ObjectId, StoredNetwork>,
    pub peers: BTreeMap<ObjectId, StoredPeer>,
    /// The last good form of each policy that the manifests have now.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub policies: BTreeMap<ObjectId, PolicyRecord>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct StoredNetwork {
    pub accepted: NetworkRecord,
    pub gateway_keys: Option<GatewayKeys>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct StoredPeer {
    pub accepted: Option<PeerRecord>,
    pub config: Option<String>,
    /// In dual mode, the config that goes through the tunnel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel_config: Option<String>,
    /// Why the peer is not served, if it is not.
    pub problem: Option<String>,
}

impl Default for State {
    fn default() -> Self {
        let (keys, networks, peers, policies) = Default::default();
        Self { version: VERSION, keys, networks, peers, policies }
    }
}

impl State {
    /// Whether the network or the peer for which wgnode made this key has had another since.
    pub fn is_replaced(&self, secret: &ObjectId, key: &SecretKey) -> bool {
        let network = self.networks.get(secret).map(|stored| &stored.accepted.public_key);
        let peer = (secret.name.strip_suffix(&peer_secret_name("")))
            .and_then(|name| self.peers.get(&secret.sibling(name))?.accepted.as_ref());
        let mut in_use =
            network.into_iter().chain(peer.map(|record| &record.public_key)).peekable();
        in_use.peek().is_some() && in_use.all(|text| text.parse() != Ok(key.public_key()))
    }

    pub fn exists(dir: &Path) -> bool {
        !fs::metadata(dir.join(FILE)).is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// `None` if the folder has no state yet.
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }

        let path = dir.join(FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("{} holds private keys, and only root can read it", path.display())
            }
            result => result.with_context(|| format!("reading {}", path.display()))?,
        };
        // serde's own message may quote a key, so only its line number is shown.
        let damaged = |error: serde_json::Error| {
            let (path, line) = (path.display(), error.line());
            anyhow!(
                "{path} is damaged at line {line}, and was left as it is: repair it or restore a backup"
            )
        };
        match serde_json::from_slice::<Header>(&bytes).map_err(damaged)?.version {
            VERSION => serde_json::from_slice(&bytes).map(Some).map_err(damaged),
            found => bail!(
                "{} has format version {found}, and this wgnode reads {VERSION}: use a newer wgnode",
                path.display()
            ),
        }
    }
}

/// The folder, locked for writing.
pub struct StateDir {
    dir: PathBuf,
    _lock: File,
    file: StoredFile<State>,
    /// Whether it had no state when it was opened.
    pub is_new: bool,
}

impl StateDir {
    pub fn open(dir: &Path) -> Result<Self> {
        let _lock = lock(dir)?;
        let state = State::read(dir)?;
        let is_new = state.is_none();
        let file = StoredFile::new(dir.join(FILE), Arc::new(state.unwrap_or_default()), true);
        Ok(Self { dir: dir.to_owned(), _lock, file, is_new })
    }

    /// The state as it was last read or written.
    pub fn stored(&self) -> &Arc<State> {
        self.file.stored()
    }

    /// Makes the folder hold `state`, also if someone has removed it.
    pub fn store(&mut self, state: &Arc<State>) -> Result<()> {
        if !self.dir.join(LOCK).exists() {
            self._lock = lock(&self.dir)?;
        }
        let is_written = self.file.store(state, WRITE_TIMEOUT)?;
        ensure!(is_written, "writing {}: the disk is slow", self.dir.join(FILE).display());
        Ok(())
    }
}

fn lock(dir: &Path) -> Result<File> {
    let open = || {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        // Only an empty folder is made private, so that one like /tmp keeps its mode. wgnode's own
        // files are 0600 in any case.
        if fs::read_dir(dir)?.next().is_none() {
            fs::set_permissions(dir, Permissions::from_mode(0o700))?;
        }
        // A read-only disk can still be locked, and what is stored on it served.
        let path = dir.join(LOCK);
        let lock = private_file(&path).or_else(|error| File::open(&path).map_err(|_| error))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another wgnode uses it"),
            result => Ok(result.map(|()| lock)?),
        }
    };
    open().with_context(|| format!("the state folder {}", dir.display()))
}
