//! Applies changes to a few peers, at a cost that does not depend on the number of others.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use wgnode_api::ObjectId;
use wgnode_core::desired::{Entry, Member};

use super::log::log_diff;
use super::state::Gateway;

/// By network and peer name. `None` stands for a deleted peer.
pub type PeerChanges = BTreeMap<ObjectId, BTreeMap<String, Option<Entry>>>;

impl Gateway {
    /// Applies `changes` in the same order as [`Self::apply`], and falls back on that for anything
    /// unusual.
    pub async fn change(&mut self, changes: PeerChanges) -> Result<()> {
        let mut is_done = true;
        for (id, peers) in changes {
            let known = self.inputs.as_mut().and_then(|inputs| inputs.peers_mut(&id));
            let Some(known) = known else { continue };
            for (name, entry) in peers.clone() {
                replace(known, name, entry);
            }
            is_done = is_done && self.change_peers(&id, peers).await.is_some();
        }
        if is_done { Ok(()) } else { self.apply().await }
    }

    /// `None` if the change needs a full pass, which also repairs whatever this one left half done.
    async fn change_peers(
        &mut self,
        id: &ObjectId,
        peers: BTreeMap<String, Option<Entry>>,
    ) -> Option<()> {
        let (bound, report) = (self.bound.get_mut(id)?, self.report.get_mut(id)?);
        let (mut old, mut new) = (Vec::<Arc<Member>>::new(), Vec::<Arc<Member>>::new());
        let now = Timestamp::now();
        let names: Vec<String> = peers.keys().cloned().collect();
        for (name, entry) in peers {
            if report.refused.contains_key(&name) {
                return None;
            }
            let entry = entry
                .map(|entry| entry.and_then(|member| member.expiry(now).map_or(Ok(member), Err)));
            new.extend(entry.clone().and_then(Result::ok));
            old.extend(
                replace(&mut bound.admitted.network.peers, name, entry).and_then(Result::ok),
            );
        }
        // A prefix outside the pools must be admitted against the node's routes and its other
        // networks, and an endpoint must be dialled.
        let is_a_site = |member: &Arc<Member>| {
            member.endpoint.is_some() || bound.admitted.outside_pools(member).next().is_some()
        };
        if old.iter().chain(&new).any(is_a_site) {
            return None;
        }
        if bound.admitted.network.changes_others(&old, &new) {
            return None;
        }
        self.drift.wake_by(new.iter().filter_map(|member| member.expires_at));

        let device = self.devices.get_mut(id)?;
        let (state, diff) = device.plan_change(&bound.admitted.network, &old, &new)?;
        if !new.iter().all(|member| state.peers.contains_key(&member.public_key)) {
            return None;
        }
        device.revoke(&diff).await.ok()?;
        self.datapath.peer_maps().change(bound, &old, &new)?;
        self.dns.change(&bound.admitted.network, &old, &new);
        report.peers = state.peers.len();
        device.grant(&diff, state).await.ok()?;
        log_diff(id, &diff);
        self.history.note_peers(&bound.admitted.network, &names);
        Some(())
    }
}

fn replace(
    peers: &mut BTreeMap<String, Entry>,
    name: String,
    entry: Option<Entry>,
) -> Option<Entry> {
    match entry {
        Some(entry) => peers.insert(name, entry),
        None => peers.remove(&name),
    }
}
