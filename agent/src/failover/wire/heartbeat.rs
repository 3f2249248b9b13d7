//! A heartbeat's datagram: the sender's public key, a counter, and the sealed message.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use wgnode_api::ObjectId;
use wgnode_core::keys::{PublicKey, number};

use super::cipher::{Cipher, Pairing};
use super::drops::Refusal;

/// One counter for the whole process, since a channel may be made again with the same keys.
static SENT: AtomicU64 = AtomicU64::new(1);

/// Networks are named by their [`network_number`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// The networks that the sender holds, each with its term's number.
    pub held: BTreeMap<u64, i64>,
    /// The networks for which it is a fit standby with all of the holder's state.
    pub ready: BTreeSet<u64>,
}

pub fn network_number(network: &ObjectId) -> u64 {
    number(&[network.to_string().as_bytes()])
}

pub struct HeartbeatChannel {
    own: PublicKey,
    cipher: Cipher,
    received: u64,
}

impl HeartbeatChannel {
    pub fn new(pairing: &Pairing) -> Option<Self> {
        Some(Self { own: pairing.own, cipher: pairing.cipher(b"heartbeats")?, received: 0 })
    }

    pub fn seal(&self, heartbeat: &Heartbeat) -> Option<Vec<u8>> {
        let counter = SENT.fetch_add(1, Relaxed);
        Some(
            [&self.own.0[..], &counter.to_le_bytes(), &self.cipher.seal(counter, heartbeat)?]
                .concat(),
        )
    }

    /// The key that the datagram claims to be from, and the rest for that sender's [`Self::open`].
    pub fn split(datagram: &mut [u8]) -> Result<(PublicKey, &mut [u8]), Refusal> {
        let (sender, rest) = datagram.split_first_chunk_mut().ok_or(Refusal::Malformed)?;
        Ok((PublicKey(*sender), rest))
    }

    /// A heartbeat that a later one has overtaken counts as replayed.
    pub fn open(&mut self, rest: &mut [u8]) -> Result<Heartbeat, Refusal> {
        let (counter, sealed) = rest.split_first_chunk_mut().ok_or(Refusal::Malformed)?;
        let counter = u64::from_le_bytes(*counter);
        let heartbeat = self.cipher.open(counter, sealed)?;
        if counter <= self.received {
            return Err(Refusal::Replayed);
        }
        self.received = counter;
        Ok(heartbeat)
    }
}
