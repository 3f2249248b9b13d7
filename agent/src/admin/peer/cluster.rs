//! `wgnode peer` against a cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::Api;
use serde_json::json;
use wgnode_api::{ObjectId, Wireguard, WireguardPeer};
use wgnode_core::keys::SecretKey;

use super::model::{Deliver, NewPeer, Peers, Row, rotation, with_key};
use crate::admin::lookup::Cluster;
use crate::inspect::PeerName;
use crate::kube::client::{self, Namespaced, REQUEST_TIMEOUT, post_params, within};
use crate::kube::names::install_namespace;
use crate::kube::people::marks::{ENROLLED_BY, Origin, account};
use crate::kube::people::{Edit, Editor, Person, is_blocked, until_applied, until_configured};
use crate::signals::Stop;

pub struct InCluster {
    cluster: Cluster,
    editor: Editor,
    timeout: Duration,
}

impl InCluster {
    pub async fn connect(timeout: Duration) -> Result<Self> {
        let cluster = Cluster::connect().await?;
        let (api, question) = (Api::all(cluster.requests.0.clone()), SelfSubjectReview::default());
        let review = within(REQUEST_TIMEOUT, api.create(&post_params(), &question)).await?;
        let user = review.status.and_then(|status| status.user_info?.username).unwrap_or_default();
        Ok(Self { editor: Editor::new(&cluster.requests, "wgnode-peer", &user), cluster, timeout })
    }

    pub fn default_namespace(&self) -> &str {
        self.cluster.default_namespace()
    }

    /// Returns whether the person was blocked.
    pub async fn unblock(&self, owner: &str, namespace: Option<&str>) -> Result<bool> {
        let (person, mut was_blocked) = (Person::new(owner, std::iter::empty()), false);
        for namespace in self.namespaces(namespace).await? {
            was_blocked |= person.unblock(&self.editor, &namespace).await?;
        }
        Ok(was_blocked)
    }

    async fn all<K: Namespaced>(&self, namespace: Option<&str>) -> Result<Vec<K>> {
        match namespace {
            Some(namespace) => self.cluster.requests.list(namespace).await,
            None => (client::list(Api::all(self.cluster.requests.0.clone()), <_>::default()).await)
                .context("cannot search every namespace; name one with -n"),
        }
    }

    /// The given one, or else each that has a network.
    async fn namespaces(&self, given: Option<&str>) -> Result<BTreeSet<String>> {
        let networks = self.all::<Wireguard>(given).await?;
        ensure!(
            !networks.is_empty(),
            "there is no Wireguard in {}",
            given.unwrap_or("the cluster")
        );
        Ok(networks.iter().map(|network| network.id().namespace).collect())
    }

    async fn edit(
        &self,
        peer: &PeerName,
        decide: impl Fn(&WireguardPeer) -> Option<Edit>,
    ) -> Result<WireguardPeer> {
        let id = self.cluster.id_of(peer);
        let peer = self.editor.edit(&id, |peer| Ok(decide(peer))).await?;
        let peer = peer.with_context(|| {
            format!("there is no WireguardPeer {id}; name its namespace with -n")
        })?;
        warn_of_manifest(&peer);
        Ok(peer)
    }

    async fn until_applied(&self, peers: &[WireguardPeer]) -> Result<()> {
        until_applied(&self.cluster.requests, &install_namespace(), peers, self.timeout)
            .await
            .context("the change is stored, but not known to be in force")
    }
}

impl Peers for InCluster {
    async fn add(&self, peer: NewPeer, deliver: Deliver<'_>) -> Result<()> {
        let (id, requests) = (self.cluster.id_of(&peer.name), &self.cluster.requests);
        let networks = requests.list::<Wireguard>(&id.namespace).await?;
        let place = format!("in the namespace {}", id.namespace);
        let network = peer.network_among(networks.iter().map(Wireguard::id).collect(), &place)?;
        let ensure_unblocked = async || match &peer.owner {
            Some(owner) if is_blocked(requests, &id.namespace, owner, None).await? => {
                bail!("{owner} is blocked; lift that with `wgnode peer unblock`")
            }
            _ => Ok(()),
        };
        ensure_unblocked().await?;
        let mut object = peer.object(&network, Timestamp::now());
        object["metadata"]["labels"][ENROLLED_BY] = json!("command");

        let mut stop = Stop::listen()?;
        let enrol = async {
            // An interrupted request could still create the peer after it has been looked for.
            self.editor.add(&id, Edit::new("added", object)).await?;
            ensure_unblocked().await?;
            tokio::select! {
                () = stop.requested() => bail!("interrupted"),
                ready = until_configured(requests, &id, self.timeout) => drop(ready?),
            }
            // Unlike the config of the wait, this one has a preshared key that a Secret gives the peer.
            deliver(&with_key(&self.cluster.client_config(&peer.name, false).await?, &peer.key))
        };
        let Err(error) = enrol.await else { return Ok(()) };
        Err(self.editor.undo_add(&id, &peer.key.public_key().to_string(), error).await)
    }

    async fn list(&self, namespace: Option<&str>) -> Result<Vec<Row>> {
        Ok(self.all(namespace).await?.into_iter().map(Row::of).collect())
    }

    async fn rotate(&self, peer: &PeerName, key: &SecretKey, deliver: Deliver<'_>) -> Result<()> {
        let config = with_key(&self.cluster.client_config(peer, false).await?, key);
        deliver(&config)?;
        let peer = self.edit(peer, |_| Some(Edit::replace_key(rotation(key), &config))).await;
        let id = peer.context("the new config does not work, and the old key stays")?.id();
        // The gateways serve the new key only once the controller has recorded it.
        let recorded = async {
            loop {
                let peer = self.cluster.requests.get::<WireguardPeer>(&id).await?;
                let peer = peer.with_context(|| format!("WireguardPeer {id} was deleted"))?;
                let record = peer.status.accepted.as_ref();
                if record.is_some_and(|record| record.public_key.parse() == Ok(key.public_key())) {
                    return anyhow::Ok(peer);
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        let peer = tokio::time::timeout(self.timeout, recorded).await.ok();
        let peer =
            peer.context("the new key is stored, but the controller has not accepted it yet")??;
        self.until_applied(&[peer]).await
    }

    async fn revoke(&self, peer: &PeerName) -> Result<ObjectId> {
        let peer = self.edit(peer, |peer| Edit::revoke(peer, "revoked")).await?;
        let id = peer.id();
        self.until_applied(&[peer]).await.map(|()| id)
    }

    async fn revoke_owner(&self, owner: &str, namespace: Option<&str>) -> Result<Vec<ObjectId>> {
        let known = self.all::<WireguardPeer>(namespace).await?;
        let accounts =
            known.iter().filter_map(|peer| Some((&*peer.spec.owner, account(&peer.metadata)?)));
        let (person, mut errors) = (Person::new(owner, accounts), Vec::new());
        for namespace in self.namespaces(namespace).await? {
            errors.extend(person.block(&self.editor, &namespace).await.err());
        }
        let (revoked, failed) = person.revoke(&self.editor, &self.all(namespace).await?).await;
        revoked.iter().for_each(warn_of_manifest);
        errors.extend(failed.into_iter().chain(self.until_applied(&revoked).await.err()));
        match &errors.iter().map(|error| format!("{error:#}")).collect::<Vec<_>>()[..] {
            [] => Ok(revoked.iter().map(WireguardPeer::id).collect()),
            all => Err(anyhow!("{owner} may still have access: {}", all.join("; "))),
        }
    }

    /// Revokes first, because gateways confirm changes of a peer and not its deletion.
    async fn remove(&self, peer: &PeerName) -> Result<ObjectId> {
        let peer = self.edit(peer, |peer| Edit::revoke(peer, "revoked for its removal")).await?;
        let (id, uid) = (peer.id(), peer.metadata.uid.clone());
        let confirmed = self.until_applied(&[peer]).await;
        self.editor.remove(&id, |now| Ok(now.metadata.uid == uid)).await?;
        confirmed.map(|()| id)
    }
}

fn warn_of_manifest(peer: &WireguardPeer) {
    if Origin::of(&peer.metadata) == Origin::Manifest {
        eprintln!(
            "warning: {} is from a manifest: change that too, or applying it may undo this",
            peer.id()
        );
    }
}
