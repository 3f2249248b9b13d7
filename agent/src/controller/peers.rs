//! Writes to peers: the record and the status, and what goes back into the spec.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use jiff::Timestamp;
use serde_json::{Value, json};
use wgnode_api::{ObjectId, PeerStatus, WireguardPeer};
use wgnode_core::resolve::{PeerOutcome, Verdict};

use super::cache::{ControllerCache, slim_peer};
use super::events::Events;
use super::peer_status::{Served, address_field, judge, write_back};
use crate::kube::client::{Requests, is_conflict, merge_patch};
use crate::kube::secrets::REQUESTS_AT_ONCE;

/// The most peers that one pass writes to, after which other networks get their turn.
pub const PEERS_IN_A_PASS: usize = 128;
/// Clocks are set and machines sleep, so a far expiry is looked at again in between.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

enum Write {
    Status(Box<PeerStatus>),
    Spec(Value),
}

/// Returns after how long the peers need another look.
pub async fn write(
    world: &mut ControllerCache,
    network: &ObjectId,
    peers: &[Arc<WireguardPeer>],
    outcomes: &[PeerOutcome],
    config_secrets: &HashMap<String, String>,
    served: Served<'_>,
) -> Result<Option<Duration>> {
    let (mut jobs, mut next_expiry) = (Vec::new(), None::<Timestamp>);
    world.waiting.remove(network);
    for (peer, resolved) in peers.iter().zip(outcomes) {
        let judgement = judge(peer, resolved, config_secrets.get(peer.name()), served);
        if judgement.is_waiting {
            world.waiting.insert(network.clone());
        }
        next_expiry = next_expiry.into_iter().chain(judgement.expires_at).min();
        if let Some(write) = next_write(peer, resolved, judgement.status) {
            jobs.push((Arc::clone(peer), write));
        }
    }
    // A revocation or a new peer does not wait behind thousands that are merely becoming ready.
    jobs.sort_by_key(|(peer, write)| matches!(write, Write::Status(status) if status.accepted == peer.status.accepted));
    jobs.truncate(PEERS_IN_A_PASS);
    let jobs: Vec<_> = jobs
        .into_iter()
        .map(|(peer, write)| send(world.requests.clone(), world.events.clone(), peer, write))
        .collect();
    let answers: Vec<_> =
        futures::stream::iter(jobs).buffer_unordered(REQUESTS_AT_ONCE).collect().await;

    let (mut has_written, mut failure) = (false, None::<anyhow::Error>);
    for answer in answers {
        match answer {
            Ok(peer) => has_written |= world.peers.remember(peer, slim_peer).is_some(),
            Err(error) => failure = failure.filter(|first| !is_conflict(first)).or(Some(error)),
        }
    }
    let until_expiry = next_expiry
        .map(|end| Duration::try_from(Timestamp::now().duration_until(end)).unwrap_or_default());
    match failure {
        _ if has_written => Ok(Some(Duration::ZERO)),
        Some(error) => Err(error),
        None => Ok(until_expiry.map(|wait| wait.min(LONGEST_WAIT))),
    }
}

/// One write at a time, in an order that a kill between any two cannot spoil.
fn next_write(peer: &WireguardPeer, resolved: &PeerOutcome, status: PeerStatus) -> Option<Write> {
    if let Some(family) = resolved.doubly_assigned {
        return Some(Write::Spec(json!({"spec": {address_field(family): null}})));
    }
    if matches!(resolved.outcome.verdict, Verdict::NeedsKey(_)) {
        return None;
    }
    // A key in the spec that is not the record's reads as the user's own. So when a Secret's key has
    // changed, ours leaves the spec before the record moves on, and comes back afterwards.
    if let Some(new) = &status.accepted
        && resolved.outcome.verdict == Verdict::Accepted
        && new.key_from_secret
        && !["", &new.public_key].contains(&peer.spec.public_key.trim())
    {
        return Some(Write::Spec(json!({"spec": {"publicKey": null}})));
    }
    match write_back(peer, resolved) {
        Some(change) if status.accepted == peer.status.accepted => Some(Write::Spec(change)),
        _ => (status != peer.status).then(|| Write::Status(status.into())),
    }
}

async fn send(
    requests: Requests,
    events: Events,
    peer: Arc<WireguardPeer>,
    write: Write,
) -> Result<WireguardPeer> {
    match write {
        Write::Spec(change) => requests.patch(&*peer, change).await,
        Write::Status(status) => {
            let written = requests
                .patch_status(&*peer, merge_patch(&json!(peer.status), &json!(status)))
                .await?;
            events.announce(&peer, &peer.status.conditions, &status.conditions, false).await;
            Ok(written)
        }
    }
}
