//! The state folder: one file with every key, address and config, private to its owner.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use wgnode_api::{NetworkRecord, ObjectId, PeerRecord};
use wgnode_core::keys::{GatewayKeys, SecretKey};

const FILE: &str = "state.json";
const VERSION: u32 = 1;

/// Nothing is removed when an object leaves the manifests, so a mistake in a file loses no key.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct State {
    version: u32,
    /// The private keys that wgnode made, under the name of the Secret that a cluster would have.
    pub keys: BTreeMap<ObjectId, SecretKey>,
    pub networks: BTreeMap<ObjectId, StoredNetwork>,
    pub peers: BTreeMap<ObjectId, StoredPeer>,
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

impl State {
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
}

impl StateDir {
    pub fn open(dir: &Path) -> Result<Self> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            // Only an empty folder is made private, so that one like /tmp keeps its mode. wgnode's
            // own files are 0600 in any case.
            if fs::read_dir(dir)?.next().is_none() {
                fs::set_permissions(dir, Permissions::from_mode(0o700))?;
            }
            let lock = private_file(&dir.join("lock"))?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => bail!("another wgnode uses it"),
                result => result?,
            }
            Ok(Self { dir: dir.to_owned(), _lock: lock })
        };
        open().with_context(|| format!("the state folder {}", dir.display()))
    }

    /// Replaces the state file atomically and syncs it. On failure the old file is intact.
    pub fn write(&self, state: &mut State) -> Result<()> {
        state.version = VERSION;
        let (draft, path) = (self.dir.join("state.json.new"), self.dir.join(FILE));
        let write = || {
            let mut file = private_file(&draft)?;
            file.write_all(&serde_json::to_vec_pretty(state)?)?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&self.dir)?.sync_all()
        };
        let written = write().inspect_err(|_| _ = fs::remove_file(&draft));
        written.with_context(|| format!("writing {}", path.display()))
    }
}

fn private_file(path: &Path) -> std::io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let file = options.open(path)?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    Ok(file)
}
