//! The other gateways: what their Leases say, and what their heartbeats and probes have shown.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;
use wgnode_core::keys::{PublicKey, SecretKey};

use super::liveness::Liveness;
use super::wire::{Heartbeat, HeartbeatChannel, Pairing, Refusal};
use crate::kube::gateways::Gateways;
use crate::kube::report::Contact;

/// Another gateway, as plain data.
#[derive(Clone, Debug)]
pub struct Member {
    pub liveness: Liveness,
    /// The last one.
    pub heartbeat: Heartbeat,
    /// Whether its own Lease is valid.
    pub is_renewing: bool,
    pub is_cordoned: bool,
}

/// The way to a member.
pub struct Link {
    pub address: SocketAddr,
    pub pairing: Pairing,
    pub channel: HeartbeatChannel,
    contact: Contact,
}

/// Both maps have the same keys: the names of the other gateways that exchange heartbeats.
pub struct Members {
    key: SecretKey,
    limit: Duration,
    pub all: BTreeMap<String, Member>,
    pub links: BTreeMap<String, Link>,
}

impl Members {
    pub fn new(key: SecretKey, limit: Duration) -> Self {
        Self { key, limit, all: BTreeMap::new(), links: BTreeMap::new() }
    }

    pub fn public_key(&self) -> PublicKey {
        self.key.public_key()
    }

    /// A gateway whose agent has restarted has a new key, and starts as one that was never heard.
    /// Returns whether any link has come or gone.
    pub fn follow(&mut self, own: &str, gateways: &Gateways, now: Instant) -> bool {
        let others = || gateways.all().filter(|gateway| gateway.node != own);
        let before = self.links.len();
        self.links.retain(|node, link| {
            others()
                .any(|one| one.node == *node && one.report.contact.as_ref() == Some(&link.contact))
        });
        self.all.retain(|node, _| self.links.contains_key(node));
        let mut has_changed = self.links.len() != before;
        for gateway in others() {
            let (node, report) = (&gateway.node, &gateway.report);
            let (is_renewing, is_cordoned) = (gateway.is_alive(now), report.is_cordoned);
            if let Some(member) = self.all.get_mut(node) {
                (member.is_renewing, member.is_cordoned) = (is_renewing, is_cordoned);
            } else if let Some(link) =
                report.contact.as_ref().and_then(|contact| self.link_to(contact))
            {
                let (liveness, heartbeat) = (Liveness::new(self.limit), Heartbeat::default());
                self.all
                    .insert(node.clone(), Member { liveness, heartbeat, is_renewing, is_cordoned });
                self.links.insert(node.clone(), link);
                has_changed = true;
            }
        }
        has_changed
    }

    fn link_to(&self, contact: &Contact) -> Option<Link> {
        let pairing = Pairing::new(&self.key, contact.public_key.parse().ok()?)?;
        let channel = HeartbeatChannel::new(&pairing)?;
        Some(Link { address: contact.address, pairing, channel, contact: contact.clone() })
    }

    pub fn pairings(&self) -> HashMap<PublicKey, Pairing> {
        self.links.values().map(|link| (link.pairing.other, link.pairing.clone())).collect()
    }

    pub fn receive(&mut self, datagram: &mut [u8], now: Instant) -> Result<(), Refusal> {
        let (sender, rest) = HeartbeatChannel::split(datagram)?;
        let mut all = self.links.values_mut().zip(self.all.values_mut());
        let found = all.find(|(link, _)| link.pairing.other == sender);
        let (link, member) = found.ok_or(Refusal::UnknownSender)?;
        member.heartbeat = link.channel.open(rest)?;
        member.liveness.note_heartbeat(now);
        Ok(())
    }
}
