//! Changes to some peers, at a cost that does not grow with the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use wgnode_api::ObjectId;
use wgnode_core::desired::{Entry, Member};

use super::Gateway;
use super::apply::log_diff;

/// By network and by name. `None` is a peer that has gone.
pub type PeerChanges = BTreeMap<ObjectId, BTreeMap<String, Option<Entry>>>;

impl Gateway {
    /// In the order of [`Self::apply`], to which it leaves all that is out of the ordinary.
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

    async fn change_peers(
        &mut self,
        id: &ObjectId,
        peers: BTreeMap<String, Option<Entry>>,
    ) -> Option<()> {
        let (bound, report) = (self.bound.get_mut(id)?, self.report.get_mut(id)?);
        let (mut old, mut new) = (Vec::<Arc<Member>>::new(), Vec::<Arc<Member>>::new());
        let now = Timestamp::now();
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
        // Routes must be checked against the node and its other networks.
        if old
            .iter()
            .chain(&new)
            .any(|member| bound.admitted.outside_pools(member).next().is_some())
        {
            return None;
        }
        self.alarm.set(new.iter().filter_map(|member| member.expires_at));

        let device = self.devices.get_mut(id)?;
        let (state, diff) = device.plan_change(&bound.admitted.network, &old, &new)?;
        if !new.iter().all(|member| state.peers.contains_key(&member.public_key)) {
            return None;
        }
        device.revoke(&diff).await.ok()?;
        self.datapath.change(bound, &old, &new)?;
        report.peers = state.peers.len();
        device.grant(&diff, state).await.ok()?;
        log_diff(id, &diff);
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
