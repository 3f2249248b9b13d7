//! Live data, from the gateways' agents.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::join_all;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use wgnode_api::ObjectId;

use super::cache::PortalCache;
use super::device::{Activity, Bytes, Device};
use crate::history::{Event, Query, Record, merge};
use crate::inspect::model::{GatewayHistory, GatewayStatus, PeerState};
use crate::inspect::{PeerName, Question, portal_endpoint};
use crate::kube::report::PortalContact;

/// However many pages are open, a replica asks each gateway for its sessions at most this often.
const SESSIONS_LIFETIME: Duration = Duration::from_secs(2);
/// Every page waits for the sessions, so a gateway that hangs is soon given up.
const SESSIONS_TIMEOUT: Duration = Duration::from_secs(3);

/// Each gateway's node, and how to reach it if its agent answers the portal.
pub type Contacts = Vec<(String, Option<PortalContact>)>;

/// The live gateways of one network, its active one first; or with `None` all.
pub fn contacts(cache: &PortalCache, network: Option<&ObjectId>) -> Contacts {
    let live = cache.leases.gateways.all().filter(|one| one.is_alive(tokio::time::Instant::now()));
    let serving = live.filter(|one| network.is_none_or(|network| one.serves(network)));
    let mut all: Contacts =
        serving.map(|one| (one.node.clone(), one.report.portal.clone())).collect();
    let active =
        network.and_then(|network| cache.networks.get(network)).map(|status| &status.gateway);
    all.sort_by_key(|(node, _)| Some(node) != active);
    all
}

#[derive(Default)]
pub struct Sessions {
    pub read_at: Timestamp,
    pub peers: HashMap<ObjectId, Activity>,
    pub bytes: Bytes,
    /// The release of each gateway that has answered, or why it has not.
    pub gateways: BTreeMap<String, Result<String, String>>,
}

impl Sessions {
    pub fn is_known(&self) -> bool {
        self.gateways.values().any(Result::is_ok)
    }

    fn add(&mut self, status: GatewayStatus) {
        for network in status.networks {
            for peer in network.peers {
                let activity = self.peers.entry(network.name.sibling(&peer.name)).or_default();
                for bytes in [&mut activity.bytes, &mut self.bytes] {
                    bytes.received = bytes.received.saturating_add(peer.received_bytes);
                    bytes.sent = bytes.sent.saturating_add(peer.sent_bytes);
                }
                if peer.last_handshake > activity.last_handshake {
                    *activity = Activity {
                        public_key: peer.public_key.unwrap_or_default(),
                        is_connected: peer.state == PeerState::Connected,
                        last_handshake: peer.last_handshake,
                        endpoint: peer.endpoint,
                        bytes: activity.bytes,
                    };
                }
            }
        }
    }
}

pub struct Gateways {
    token_file: Option<PathBuf>,
    sessions: Mutex<Option<(Instant, Arc<Sessions>)>>,
}

impl Gateways {
    pub fn new(token_file: Option<PathBuf>) -> Self {
        Self { token_file, sessions: Mutex::default() }
    }

    pub async fn sessions(&self, contacts: Contacts) -> Arc<Sessions> {
        let mut last = self.sessions.lock().await;
        if let Some((_, sessions)) =
            last.as_ref().filter(|(at, _)| at.elapsed() < SESSIONS_LIFETIME)
        {
            return Arc::clone(sessions);
        }
        let mut sessions = Sessions { read_at: Timestamp::now(), ..Sessions::default() };
        let answers = contacts.iter().map(|(_, contact)| {
            tokio::time::timeout(
                SESSIONS_TIMEOUT,
                self.ask::<GatewayStatus>(contact.as_ref(), Question::Sessions),
            )
        });
        for ((node, _), answer) in contacts.iter().zip(join_all(answers).await) {
            let answer = answer.context("it did not answer").flatten();
            let release = answer
                .as_ref()
                .map(|status| status.version.clone())
                .map_err(|error| format!("{error:#}"));
            sessions.gateways.insert(node.clone(), release);
            answer.into_iter().for_each(|status| sessions.add(status));
        }
        Arc::clone(&last.insert((Instant::now(), Arc::new(sessions))).1)
    }

    /// The answer of the device's active gateway.
    pub async fn about<T: DeserializeOwned>(
        &self,
        contacts: &Contacts,
        device: &Device,
        question: fn(PeerName) -> Question,
    ) -> Result<T> {
        let (_, contact) = contacts.first().context("no gateway serves its network")?;
        let ObjectId { namespace, name } = device.id.clone();
        self.ask(contact.as_ref(), question(PeerName { namespace: Some(namespace), name })).await
    }

    /// The device's newest records, oldest first, and the gateways that have not answered.
    pub async fn history(
        &self,
        contacts: &Contacts,
        device: &Device,
        events: &[Event],
        limit: usize,
    ) -> (Vec<Record>, Vec<String>) {
        let query = Query {
            namespace: Some(device.id.namespace.clone()),
            peer: Some(device.id.name.clone()),
            events: events.to_vec(),
            // An earlier peer may have had its name. The note of its making is a moment older than the peer.
            since: device
                .created_at
                .and_then(|at| at.checked_sub(Duration::from_secs(1)).ok())
                .unwrap_or_default(),
            limit,
            ..Query::default()
        };
        let question = Question::History { query };
        let answers = contacts
            .iter()
            .map(|(_, contact)| self.ask::<GatewayHistory>(contact.as_ref(), question.clone()));
        let (mut records, mut unanswered) = (Vec::new(), Vec::new());
        for ((node, _), answer) in contacts.iter().zip(join_all(answers).await) {
            match answer {
                Ok(history) => records.extend(history.records),
                Err(_) => unanswered.push(node.clone()),
            }
        }
        let mut records = merge(records);
        records.drain(..records.len().saturating_sub(limit));
        (records, unanswered)
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        contact: Option<&PortalContact>,
        question: Question,
    ) -> Result<T> {
        let path = self.token_file.as_ref().context("live data is off")?;
        let contact = contact.context("its agent does not answer the portal")?;
        // The kubelet replaces the token before it expires.
        let token =
            std::fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?;
        portal_endpoint::ask(contact, token.trim(), question).await
    }
}
