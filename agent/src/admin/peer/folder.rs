//! `wgnode peer -f`: writes manifests into the folder that `up` watches, and asks `up` for the result.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::time::{Instant, sleep};
use wgnode_api::manifest::{Manifest, decode};
use wgnode_api::{API_VERSION, ObjectId, PeerSpec, Spec, WireguardPeer};
use wgnode_core::keys::SecretKey;

use super::documents;
use super::model::{Deliver, NewPeer, Peers, Row, rotation, with_key};
use crate::inspect::model::{GatewayStatus, PeerState, PeerStatus};
use crate::inspect::{PeerName, Question, Socket};
use crate::kube::people::Person;
use crate::signals::Stop;
use crate::standalone::{Files, State};

const POLL: Duration = Duration::from_millis(250);

pub struct InFolder {
    folder: PathBuf,
    state_dir: PathBuf,
    timeout: Duration,
}

impl InFolder {
    pub fn open(folder: PathBuf, state_dir: PathBuf, timeout: Duration) -> Result<Self> {
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        Ok(Self { folder, state_dir, timeout })
    }

    /// A file that cannot be read is only a warning, so that it stands in the way of no revocation.
    fn files(&self) -> Files {
        let (files, errors) = Files::open(vec![self.folder.clone()]);
        errors.iter().for_each(|error| eprintln!("warning: {error}"));
        files
    }

    fn find(&self, files: &Files, name: &PeerName) -> Result<ObjectId> {
        let ids: std::collections::BTreeSet<_> = peers(files).map(WireguardPeer::id).collect();
        Ok(name.pick(ids.into_iter().map(|id| (id, ())), &self.place())?.0)
    }

    fn place(&self) -> String {
        format!("in {}", self.folder.display())
    }

    /// Keeps two commands from rewriting one file at once.
    fn lock(&self) -> Result<File> {
        let folder = File::open(&self.folder)?;
        folder.lock().with_context(|| format!("locking {}", self.folder.display())).map(|()| folder)
    }

    /// Changes the peer in every file that defines it. Without `spec`, removes it.
    fn change(&self, files: &Files, id: &ObjectId, spec: Option<&Value>) -> Result<()> {
        let _lock = self.lock()?;
        let has_it = |manifest: &Manifest| manifest.peers.iter().any(|peer| peer.id() == *id);
        for (path, _) in files.manifests().iter().filter(|(_, manifest)| has_it(manifest)) {
            let rewrite = || match documents::change(&decode(&fs::read(path)?)?, id, spec)? {
                text if text.trim().is_empty() => Ok(fs::remove_file(path)?),
                text => replace(&path.canonicalize()?, &text),
            };
            rewrite().with_context(|| format!("changing {id} in {}", path.display()))?;
        }
        Ok(())
    }

    fn config(&self, id: &ObjectId) -> Result<String> {
        let stored = State::read(&self.state_dir)?.and_then(|mut state| state.peers.remove(id));
        let stored =
            stored.with_context(|| format!("`wgnode up` has not read WireguardPeer {id}"))?;
        if let Some(problem) = stored.problem {
            bail!("WireguardPeer {id} is not served: {problem}");
        }
        stored.config.context("its Wireguard has no address for clients: set spec.externalAddress")
    }

    fn gateway(&self) -> Result<Socket> {
        let socket = Socket::find(&self.state_dir)?;
        socket.with_context(|| {
            format!("no `wgnode up` runs with the state folder {}", self.state_dir.display())
        })
    }

    /// The peers of the running gateway.
    async fn served(&self) -> Result<Vec<(ObjectId, PeerStatus)>> {
        let question = serde_json::to_string(&Question::Status { peer: None })?;
        let answer: Result<GatewayStatus, String> =
            serde_json::from_slice(&self.gateway()?.ask(&question).await?)?;
        let networks = answer.map_err(|message| anyhow!(message))?.networks.into_iter();
        let peers = networks.flat_map(|network| {
            network.peers.into_iter().map(move |peer| (network.name.sibling(&peer.name), peer))
        });
        Ok(peers.collect())
    }

    async fn until(
        &self,
        id: &ObjectId,
        is_done: impl Fn(Option<&PeerStatus>) -> bool,
    ) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        while !is_done(
            self.served().await?.iter().find(|(other, _)| other == id).map(|(_, peer)| peer),
        ) {
            let (seconds, place) = (self.timeout.as_secs(), self.place());
            ensure!(
                Instant::now() < deadline,
                "`wgnode up` has not applied {id} within {seconds} s; does it read the files {place}?"
            );
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn until_revoked(&self, id: &ObjectId) -> Result<()> {
        let is_off =
            |peer: &PeerStatus| !matches!(peer.state, PeerState::Connected | PeerState::Idle);
        (self.until(id, |peer| peer.is_none_or(is_off)).await)
            .context("the file is changed, but that is not known to be in force")
    }
}

impl Peers for InFolder {
    async fn add(&self, peer: NewPeer, deliver: Deliver<'_>) -> Result<()> {
        let (files, public_key) = (self.files(), peer.key.public_key().to_string());
        let networks = files.manifests().values().flat_map(|manifest| &manifest.wireguards);
        let network = peer.network_among(networks.map(|one| one.id()).collect(), &self.place())?;
        let id = network.sibling(&peer.name.name);
        ensure!(
            peers(&files).all(|other| other.id() != id),
            "WireguardPeer {id} exists already {}",
            self.place()
        );
        self.gateway()?;

        let mut object = peer.object(&network, Timestamp::now());
        (object["apiVersion"], object["kind"]) = (API_VERSION.into(), PeerSpec::KIND.into());
        (object["metadata"]["name"], object["metadata"]["namespace"]) =
            (json!(id.name), json!(id.namespace));
        let path = self.folder.join(format!("peer.{}.{}.yaml", id.namespace, id.name));
        let mut stop = Stop::listen()?;
        let create = || {
            let file = temporary(&path, &serde_saphyr::to_string(&object)?)?;
            file.as_file().set_permissions(Permissions::from_mode(0o644))?;
            anyhow::Ok(file.persist_noclobber(&path).map_err(|refusal| refusal.error)?)
        };
        create().with_context(|| format!("writing {}", path.display()))?;

        let is_judged = |served: Option<&PeerStatus>| {
            served.is_some_and(|one| {
                one.state == PeerState::Refused || one.public_key.as_ref() == Some(&public_key)
            })
        };
        let enrol = async {
            self.until(&id, is_judged).await?;
            let refusal = self.served().await?.into_iter().find(|(other, _)| *other == id);
            if let Some(cause) = refusal.and_then(|(_, served)| served.message) {
                bail!("WireguardPeer {id} is not served: {cause}");
            }
            deliver(&with_key(&self.config(&id)?, &peer.key))
        };
        let result = tokio::select! {
            () = stop.requested() => Err(anyhow!("interrupted")),
            result = enrol => result,
        };
        if result.is_err() {
            fs::remove_file(&path).with_context(|| format!("{} is left behind", path.display()))?;
        }
        result
    }

    async fn list(&self, namespace: Option<&str>) -> Result<Vec<Row>> {
        let (files, served) = (self.files(), self.served().await);
        let served =
            served.inspect_err(|error| eprintln!("warning: {error:#}")).unwrap_or_default();
        let served: std::collections::HashMap<_, _> = served.into_iter().collect();
        let state = State::read(&self.state_dir).ok().flatten().unwrap_or_default();
        let row = |peer: &WireguardPeer| {
            let mut peer = peer.clone();
            peer.status.accepted =
                state.peers.get(&peer.id()).and_then(|stored| stored.accepted.clone());
            peer.status.status = match served.get(&peer.id()).map(|one| one.state) {
                Some(PeerState::Connected | PeerState::Idle) => "ready",
                Some(PeerState::Disabled) => "disabled",
                Some(PeerState::Expired) => "expired",
                Some(PeerState::Refused) => "error",
                None => "pending",
            }
            .to_owned();
            Row::of(peer)
        };
        Ok(peers(&files).filter(|peer| is_in(peer, namespace)).map(row).collect())
    }

    async fn rotate(&self, peer: &PeerName, key: &SecretKey, deliver: Deliver<'_>) -> Result<()> {
        let (files, public_key) = (self.files(), Some(key.public_key().to_string()));
        let id = self.find(&files, peer)?;
        deliver(&with_key(&self.config(&id)?, key))?;
        self.change(&files, &id, Some(&rotation(key))).context("the new config does not work")?;
        let is_rotated =
            |one: &PeerStatus| one.public_key.is_none() || one.public_key == public_key;
        self.until(&id, |served| served.is_some_and(is_rotated)).await
    }

    async fn revoke(&self, peer: &PeerName) -> Result<ObjectId> {
        let files = self.files();
        let id = self.find(&files, peer)?;
        self.change(&files, &id, Some(&json!({"disabled": true})))?;
        self.until_revoked(&id).await.map(|()| id)
    }

    async fn revoke_owner(&self, owner: &str, namespace: Option<&str>) -> Result<Vec<ObjectId>> {
        let (files, errors) = Files::open(vec![self.folder.clone()]);
        let person = Person::new(owner, std::iter::empty());
        let own = peers(&files).filter(|peer| person.owns(peer) && is_in(peer, namespace));
        let (ids, mut errors): (Vec<_>, _) = (own.map(WireguardPeer::id).collect(), errors);
        let disabled = json!({"disabled": true});
        let failed = ids.iter().filter_map(|id| self.change(&files, id, Some(&disabled)).err());
        errors.extend(failed.map(|error| format!("{error:#}")));
        ensure!(errors.is_empty(), "{owner} may still have access: {}", errors.join("; "));
        for id in &ids {
            self.until_revoked(id).await?;
        }
        Ok(ids)
    }

    async fn remove(&self, peer: &PeerName) -> Result<ObjectId> {
        let files = self.files();
        let id = self.find(&files, peer)?;
        self.change(&files, &id, None)?;
        self.until_revoked(&id).await.map(|()| id)
    }
}

fn peers(files: &Files) -> impl Iterator<Item = &WireguardPeer> {
    files.manifests().values().flat_map(|manifest| &manifest.peers)
}

fn is_in(peer: &WireguardPeer, namespace: Option<&str>) -> bool {
    namespace.is_none_or(|namespace| peer.id().namespace == namespace)
}

/// A file beside `path` with a hidden name, which `up` skips.
fn temporary(path: &Path, text: &str) -> Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Keeps the file's owner and mode, since it may hold Secrets or be edited without root.
fn replace(path: &Path, text: &str) -> Result<()> {
    let (old, new) = (fs::metadata(path)?, temporary(path, text)?);
    fchown(new.as_file(), Some(old.uid()), Some(old.gid()))?;
    new.as_file().set_permissions(old.permissions())?;
    new.persist(path).map(drop).map_err(|refusal| refusal.error.into())
}
