//! Blocks a person, revokes their devices, and lifts a block.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use futures::future::join_all;
use kube::api::ListParams;
use serde_json::json;
use wgnode_api::{Account, BlockSpec, ObjectId, WireguardBlock, WireguardPeer};
use wgnode_core::keys::digest;

use super::editor::{Edit, Editor};
use super::marks::{ENROLLED_BY, Origin, account};
use crate::kube::client::{Requests, list_where, status_code};

/// A person, by their email address and by the accounts that have enrolled devices under it.
pub struct Person(BlockSpec);

impl Person {
    /// `accounts` has the owner and the account of each device that is known.
    pub fn new<'a>(owner: &str, accounts: impl Iterator<Item = (&'a str, Account)>) -> Self {
        let person = BlockSpec { owner: owner.trim().to_lowercase(), ..BlockSpec::default() };
        let own = accounts.filter(|(owner, _)| person.covers(owner, None));
        let own: BTreeSet<Account> = own.map(|(_, account)| account).collect();
        Self(BlockSpec { accounts: own.into_iter().collect(), ..person })
    }

    pub fn parse_owner(text: &str) -> Result<String, &'static str> {
        let text = text.trim();
        let is_valid = (1..=254).contains(&text.len()) && !text.contains(char::is_control);
        is_valid.then(|| text.to_owned()).ok_or("expected one line of 1 to 254 bytes")
    }

    pub fn covers(&self, owner: &str, account: Option<&Account>) -> bool {
        self.0.covers(owner, account)
    }

    pub fn owns(&self, peer: &WireguardPeer) -> bool {
        self.covers(&peer.spec.owner, account(&peer.metadata).as_ref())
    }

    /// Call it before listing the devices to revoke. An enrolment looks for a block after it has made
    /// its peer, so one of the two sees the other.
    pub async fn block(&self, editor: &Editor, namespace: &str) -> Result<()> {
        let id = ObjectId::new(namespace, format!("person-{}", digest(self.0.owner.as_bytes())));
        let spec = BlockSpec { blocked_by: editor.actor.clone(), ..self.0.clone() };
        match editor.create::<BlockSpec>(&id, json!({"spec": spec})).await {
            Err(error) if status_code(&error) == Some(404) => {
                Err(error).context("the CRD of WireguardBlock is not installed; see `wgnode crds`")
            }
            Err(error) if status_code(&error) != Some(409) => Err(error),
            _ => Ok(()),
        }
    }

    /// The person's peers that are not from a manifest, as the API server has them now.
    pub async fn enrolled_peers(
        &self,
        requests: &Requests,
        namespace: &str,
    ) -> Result<Vec<WireguardPeer>> {
        let is_wanted = |peer: &WireguardPeer| {
            self.owns(peer) && Origin::of(&peer.metadata) != Origin::Manifest
        };
        list_where(requests.api(namespace), ListParams::default().labels(ENROLLED_BY), is_wanted)
            .await
    }

    /// Revokes those of `peers` that are the person's. One that fails does not spare the others.
    pub async fn revoke(
        &self,
        editor: &Editor,
        peers: &[WireguardPeer],
    ) -> (Vec<WireguardPeer>, Vec<anyhow::Error>) {
        let ids: Vec<ObjectId> =
            peers.iter().filter(|peer| self.owns(peer)).map(WireguardPeer::id).collect();
        let decide = |peer: &WireguardPeer| {
            Ok(Edit::revoke(peer, "revoked with its owner").filter(|_| self.owns(peer)))
        };
        let (mut revoked, mut errors) = (Vec::new(), Vec::new());
        for result in join_all(ids.iter().map(|id| editor.edit(id, decide))).await {
            match result {
                Ok(peer) => revoked.extend(peer),
                Err(error) => errors.push(error),
            }
        }
        (revoked, errors)
    }

    /// Returns whether the namespace had a block. The devices stay revoked.
    pub async fn unblock(&self, editor: &Editor, namespace: &str) -> Result<bool> {
        let mut blocks = blocks(&editor.requests, namespace).await?;
        blocks.retain(|block| block.spec.covers(&self.0.owner, None));
        if blocks.is_empty() {
            return Ok(false);
        }
        for block in &blocks {
            editor.requests.delete::<WireguardBlock>(&block.id()).await?;
        }
        let noted = |_: &_| Ok(Some(Edit::new("its owner's block was lifted", json!({}))));
        for peer in self.enrolled_peers(&editor.requests, namespace).await? {
            editor.edit(&peer.id(), noted).await?;
        }
        Ok(true)
    }
}

/// Asks the API server, and no cache.
pub async fn is_blocked(
    requests: &Requests,
    namespace: &str,
    owner: &str,
    account: Option<&Account>,
) -> Result<bool> {
    Ok(blocks(requests, namespace).await?.iter().any(|block| block.spec.covers(owner, account)))
}

/// A cluster without the CRD has no block.
async fn blocks(requests: &Requests, namespace: &str) -> Result<Vec<WireguardBlock>> {
    match requests.list(namespace).await {
        Err(error) if status_code(&error) == Some(404) => Ok(Vec::new()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::super::marks::{ISSUER, SUBJECT};
    use super::*;

    #[test]
    fn a_person_owns_the_peers_with_their_address_in_any_case_or_with_one_of_their_accounts() {
        let account = |subject: &str| Account { issuer: "idp".into(), subject: subject.into() };
        let known = [("Ada@Example.com", account("1")), ("bo@example.com", account("2"))];
        let ada = Person::new(" ada@example.COM", known.into_iter());
        let owns = |owner: &str, issuer: &str, subject: &str| {
            let metadata = json!({"annotations": {ISSUER: issuer, SUBJECT: subject}});
            ada.owns(
                &serde_json::from_value(json!({"metadata": metadata, "spec": {"owner": owner}}))
                    .unwrap(),
            )
        };
        assert!(owns("ADA@example.com", "", "") && owns("former@example.com", "idp", "1"));
        assert!(!owns("bo@example.com", "idp", "2") && !owns("", "other", "1"));
        assert!(!Person::new("", std::iter::empty()).owns(&WireguardPeer::default()));
    }
}
