//! Writes to peers in a person's name, so that the history shows who has changed what.

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use kube::Api;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::{ApiResource, DynamicObject};
use serde_json::{Value, json};
use wgnode_api::{API_VERSION, CONFIG_DELIVERED, Object, ObjectId, PeerSpec, Spec, WireguardPeer};

use super::marks::{LAST_CHANGE, LastChange};
use crate::kube::client::{Requests, conditional, is_conflict, send};
use crate::kube::config_checksums;

/// A write fails if the object has changed since it was read. The controller's own writes cause that.
const ATTEMPTS: usize = 10;
/// The API server's limit for the name of a field manager.
const LONGEST_MANAGER: usize = 128;

/// A merge patch, and the words for it in the history.
#[derive(Debug, PartialEq)]
pub struct Edit {
    pub what: String,
    pub patch: Value,
}

impl Edit {
    pub fn new(what: impl Into<String>, patch: Value) -> Self {
        Self { what: what.into(), patch }
    }

    /// `spec` sets the new key, and `config` is what the client gets with it.
    pub fn replace_key(spec: Value, config: &str) -> Self {
        let annotations = json!({CONFIG_DELIVERED: config_checksums::of_config(config)});
        Self::new(
            "its key was replaced",
            json!({"metadata": {"annotations": annotations}, "spec": spec}),
        )
    }

    /// `None` if the peer is revoked already.
    pub fn revoke(peer: &WireguardPeer, what: &str) -> Option<Self> {
        (!peer.spec.disabled).then(|| Self::new(what, json!({"spec": {"disabled": true}})))
    }
}

pub struct Editor {
    pub requests: Requests,
    /// The tool and the person, as in `portal:ada@example.com`.
    pub actor: String,
}

impl Editor {
    pub fn new(requests: &Requests, tool: &str, person: &str) -> Self {
        let mut actor = format!("{tool}:{}", person.replace(|c: char| !c.is_ascii_graphic(), "?"));
        actor.truncate(LONGEST_MANAGER);
        Self { requests: requests.clone(), actor }
    }

    pub async fn add(&self, id: &ObjectId, Edit { what, mut patch }: Edit) -> Result<()> {
        self.note(&mut patch, &what, false);
        self.create::<PeerSpec>(id, patch).await
    }

    pub(super) async fn create<S: Spec>(&self, id: &ObjectId, mut object: Value) -> Result<()> {
        (object["apiVersion"], object["kind"]) = (API_VERSION.into(), S::KIND.into());
        object["metadata"]["name"] = id.name.clone().into();
        let resource = ApiResource::erase::<Object<S>>(&());
        let api = Api::<DynamicObject>::namespaced_with(
            self.requests.0.clone(),
            &id.namespace,
            &resource,
        );
        let params = PostParams { field_manager: Some(self.actor.clone()), ..<_>::default() };
        send("creating", S::KIND, id, api.create(&params, &serde_json::from_value(object)?))
            .await?;
        Ok(())
    }

    /// Applies what `decide` makes of the peer as it is now, so no decision rests on a stale copy.
    /// Returns the peer as it is afterwards, or `None` if there is none.
    pub async fn edit(
        &self,
        id: &ObjectId,
        decide: impl Fn(&WireguardPeer) -> Result<Option<Edit>>,
    ) -> Result<Option<WireguardPeer>> {
        for _ in 0..ATTEMPTS {
            let Some(peer) = self.requests.get(id).await? else { return Ok(None) };
            let Some(edit) = decide(&peer)? else { return Ok(Some(peer)) };
            match self.patch(&peer, edit, false).await {
                Err(error) if is_conflict(&error) => {}
                result => return result.map(Some),
            }
        }
        bail!("WireguardPeer {id} keeps being changed by others; try again")
    }

    /// Deletes the peer if `is_meant` accepts it as it is now. Returns whether it has.
    pub async fn remove(
        &self,
        id: &ObjectId,
        is_meant: impl Fn(&WireguardPeer) -> Result<bool>,
    ) -> Result<bool> {
        for _ in 0..ATTEMPTS {
            let Some(peer) = self.requests.get(id).await? else { return Ok(false) };
            if !is_meant(&peer)? {
                return Ok(false);
            }
            match self.delete(&peer).await {
                Err(error) if is_conflict(&error) => {}
                result => return result.map(|()| true),
            }
        }
        bail!("WireguardPeer {id} keeps being changed by others; try again")
    }

    /// Removes a peer whose enrolment has failed, and returns the error to report. The key tells it from
    /// someone else's peer of that name.
    pub async fn undo_add(
        &self,
        id: &ObjectId,
        public_key: &str,
        error: anyhow::Error,
    ) -> anyhow::Error {
        let is_ours =
            |peer: &WireguardPeer| Ok(peer.spec.public_key == public_key && !peer.spec.disabled);
        match self.remove(id, is_ours).await.context("it may be left behind") {
            Ok(_) => error,
            Err(second) => anyhow::anyhow!("{error:#}; {second:#}"),
        }
    }

    /// A deletion names no field manager, so the peer is first annotated with who deletes it.
    async fn delete(&self, peer: &WireguardPeer) -> Result<()> {
        let noted = self.patch(peer, Edit::new("removed", json!({})), true).await?;
        let (uid, resource_version) = (noted.metadata.uid, noted.metadata.resource_version);
        let params =
            DeleteParams::background().preconditions(Preconditions { uid, resource_version });
        let (id, api) = (peer.id(), self.requests.api::<WireguardPeer>(&peer.id().namespace));
        send("deleting", PeerSpec::KIND, &id, api.delete(&id.name, &params)).await.map(drop)
    }

    async fn patch(
        &self,
        seen: &WireguardPeer,
        edit: Edit,
        deletes: bool,
    ) -> Result<WireguardPeer> {
        let (id, mut patch) = (seen.id(), edit.patch);
        self.note(&mut patch, &edit.what, deletes);
        let params = PatchParams { field_manager: Some(self.actor.clone()), ..<_>::default() };
        let (api, patch) =
            (self.requests.api(&id.namespace), Patch::Merge(conditional(seen, patch)));
        send("changing", PeerSpec::KIND, &id, api.patch(&id.name, &params, &patch)).await
    }

    fn note(&self, object: &mut Value, what: &str, deletes: bool) {
        let (what, by) = (what.to_owned(), self.actor.clone());
        let change = LastChange { what, by, at: Timestamp::now(), deletes };
        object["metadata"]["annotations"][LAST_CHANGE] = json!(change).to_string().into();
    }
}
