//! The state that the tasks of replication share.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast};
use wgnode_abi::failover::SentHandshake;
use wgnode_api::ObjectId;
use wgnode_core::keys::PublicKey;

use super::sessions::SessionTable;
use crate::failover::wire::{Drops, Pairing, Update};
use crate::node::ServedDevice;
use crate::node::datapath::FailoverMaps;
use crate::node::wireguard::DeviceHandle;

/// How many updates a standby may be behind: at most 8 MiB.
const BACKLOG: usize = 256;
/// The most handshakes that wait to be matched with their peers.
const MOST_HANDSHAKES: usize = 8192;

pub struct Directory {
    pub maps: Arc<FailoverMaps>,
    pub drops: Drops,
    pub pairings: Mutex<HashMap<PublicKey, Pairing>>,
    pub replicas: Mutex<BTreeMap<ObjectId, Arc<Replica>>>,
}

/// One network on one device.
pub struct Replica {
    pub network: ObjectId,
    pub device: ServedDevice,
    pub handle: DeviceHandle,
    pub sessions: Mutex<SessionTable>,
    pub is_holder: AtomicBool,
    pub progress: Mutex<Progress>,
    pub updates: broadcast::Sender<Arc<Update>>,
    pub(super) handshakes: Mutex<Vec<SentHandshake>>,
    pub(super) has_handshakes: Notify,
}

/// How far a standby has got with the present holder.
#[derive(Clone, Default)]
pub struct Progress {
    pub has_connected: bool,
    pub is_complete: bool,
    pub handshakes: u64,
    pub error: Option<String>,
}

impl Replica {
    pub fn new(
        network: ObjectId,
        (device, handle): (ServedDevice, DeviceHandle),
        sessions: SessionTable,
    ) -> Self {
        Self {
            network,
            device,
            handle,
            sessions: Mutex::new(sessions),
            is_holder: AtomicBool::new(false),
            progress: Mutex::default(),
            updates: broadcast::channel(BACKLOG).0,
            handshakes: Mutex::default(),
            has_handshakes: Notify::new(),
        }
    }

    pub(super) fn has_standbys(&self) -> bool {
        self.updates.receiver_count() > 0
    }

    pub(super) fn publish(&self, update: Update) {
        self.updates.send(Arc::new(update)).ok();
    }

    pub(super) fn note_handshake(&self, handshake: SentHandshake) {
        let mut waiting = self.handshakes.lock();
        if waiting.len() < MOST_HANDSHAKES {
            waiting.push(handshake);
        }
        self.has_handshakes.notify_one();
    }
}
