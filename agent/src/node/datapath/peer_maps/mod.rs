//! Keeps the maps of peers, sites, limits and policies equal to the networks that the node serves.

mod entry;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use aya::Ebpf;
use wgnode_abi::hosts;
use wgnode_abi::peer::flag;
use wgnode_core::desired::Member;
use wgnode_core::policy::{Evaluator, HostRules, Profile};

pub use self::entry::CommonEntry;
use self::entry::{NodeSettings, Peer, PeerKey, describe, stale_keys};
use self::tables::PeerTables;
use super::conntrack::ConntrackCleanup;
use super::hosts::{Holder, OpenedAddresses};
use super::pins::Pins;
use super::policies::Policies;
use super::slots::Slots;
use crate::node::model::BoundNetwork;
use crate::node::options::Options;

/// The peers that could not be written to the maps and so get no traffic: by device index and peer
/// name, the cause.
pub type BlockedPeers = BTreeMap<u32, BTreeMap<String, String>>;

pub struct PeerMaps {
    tables: PeerTables,
    slots: Slots,
    policies: Policies,
    cleanup: ConntrackCleanup,
    opened: Arc<OpenedAddresses>,
    settings: NodeSettings,
}

/// The policies of one network's peers. Those of a team are resolved and hashed once, not for each member.
struct Roots<'a> {
    evaluator: Evaluator<'a>,
    known: HashMap<Profile<'a>, Result<Installed, String>>,
}

/// A policy's root table, and its rules by name.
type Installed = (u64, Option<Arc<HostRules>>);

impl<'a> Roots<'a> {
    fn of(bound: &'a BoundNetwork) -> Self {
        Self { evaluator: bound.admitted.network.evaluator(), known: HashMap::new() }
    }

    fn install(
        &mut self,
        policies: &mut Policies,
        member: &'a Member,
    ) -> Result<Installed, String> {
        let known = self.known.entry(self.evaluator.profile(member.subject()));
        let install = |profile: &Profile<'_>| {
            let rules = self.evaluator.rules(profile);
            let hosts = rules.hosts.clone();
            policies.install(rules).map(|root| (root, hosts))
        };
        known.or_insert_with_key(install).clone()
    }
}

impl PeerMaps {
    pub fn open(
        ebpf: &mut Ebpf,
        pins: &Pins,
        options: &Options,
        cleanup: ConntrackCleanup,
        opened: Arc<OpenedAddresses>,
    ) -> Result<Self> {
        Ok(Self {
            tables: PeerTables::open(ebpf, pins)?,
            slots: Slots::open(pins, options.max_flows)?,
            policies: Policies::open(pins)?,
            cleanup,
            opened,
            settings: NodeSettings {
                flows_per_peer: options.flows_per_peer.into(),
                has_closed_ranges: options.close_nodes || !options.closed_ranges.is_empty(),
            },
        })
    }

    /// Writes every peer of `networks`, and removes all others.
    pub fn apply(&mut self, networks: &[&BoundNetwork]) -> Result<BlockedPeers> {
        let mut peers = Vec::new();
        for bound in networks {
            peers.extend(bound.admitted.network.members().map(|member| Peer::of(bound, member)));
        }
        // Removals come first, since the new peers may need the room.
        for key in stale_keys(self.tables.entries(), &peers) {
            self.release(key)?;
        }
        self.slots.keep_only(&self.tables.entries().map(|(_, entry)| entry.id).collect())?;

        let mut blocked = BlockedPeers::new();
        for of_network in peers.chunk_by(|one, next| std::ptr::eq(one.bound, next.bound)) {
            let mut roots = Roots::of(of_network[0].bound);
            for peer @ Peer { bound, member, .. } in of_network.iter().copied() {
                let policy = roots.install(&mut self.policies, member);
                if let Err(cause) = policy.and_then(|policy| self.write(peer, policy)) {
                    // Fail closed: the peer must not go on under its old policy.
                    self.remove(peer, &[])?;
                    blocked.entry(bound.device).or_default().insert(member.name.clone(), cause);
                }
            }
        }
        self.policies.prune(self.tables.entries().map(|(_, entry)| entry.policy).collect())?;
        let named = self.tables.entries().filter(|(_, entry)| entry.flags & flag::HOST_RULES != 0);
        self.opened.prune(&named.map(|(_, entry)| hosts::owner(&entry)).collect())?;
        self.tables.mark_other_prefixes()?;
        Ok(blocked)
    }

    /// Replaces the peers `old` by `new`, at a cost that does not depend on the number of others.
    /// `None` if a write fails or another peer has one of the new keys: [`Self::apply`] must follow.
    pub fn change(
        &mut self,
        bound: &BoundNetwork,
        old: &[Arc<Member>],
        new: &[Arc<Member>],
    ) -> Option<()> {
        let successors: HashMap<_, _> = new.iter().map(|new| (new.public_key, new)).collect();
        for member in old {
            let successor = successors.get(&member.public_key);
            let kept: Vec<_> =
                successor.into_iter().flat_map(|new| Peer::of(bound, new).keys()).collect();
            self.remove(Peer::of(bound, member), &kept).ok()?;
        }
        let mut roots = Roots::of(bound);
        new.iter().try_for_each(|member| {
            let peer = Peer::of(bound, member);
            let is_free = |key| self.tables.holder(key).is_none_or(|holder| holder == peer.id);
            peer.keys().all(is_free).then_some(())?;
            let policy = roots.install(&mut self.policies, member).ok()?;
            self.write(peer, policy).ok()
        })
    }

    /// Whether the maps have this very peer under all of its addresses and routes.
    pub fn has(&self, bound: &BoundNetwork, member: &Member) -> bool {
        let peer = Peer::of(bound, member);
        peer.keys().all(|key| self.tables.holder(key) == Some(peer.id))
    }

    /// An entry of each peer, by its id.
    pub fn entries(&self) -> HashMap<u64, CommonEntry> {
        self.tables.entries().map(|(_, entry)| (entry.id, entry)).collect()
    }

    pub fn remove_all(&mut self, ids: &HashSet<u64>) -> Result<()> {
        ids.iter().try_for_each(|id| self.slots.free(*id))?;
        let held = self.tables.entries().filter(|(_, entry)| ids.contains(&entry.id));
        let keys: Vec<PeerKey> = held.map(|(key, _)| key).collect();
        keys.into_iter().try_for_each(|key| self.release(key))
    }

    /// Undoes what someone else has changed in the maps. Returns how many entries that were.
    pub fn repair(&mut self) -> Result<usize> {
        Ok(self.policies.repair()? + self.slots.repair()? + self.tables.repair()?)
    }

    /// Writes the peer's limits and entries after its policy, so that an entry never refers to
    /// something missing. The error is the cause to report for the peer.
    fn write(
        &mut self,
        peer @ Peer { bound, member, .. }: Peer<'_>,
        (policy, hosts): Installed,
    ) -> Result<(), String> {
        let no_room = |error: anyhow::Error| {
            format!("the node has no room for more peers or routes: {error}")
        };
        let keys: Vec<PeerKey> = peer.keys().collect();
        let (mut entry, limits) = describe(peer, &keys, (policy, hosts.is_some()), self.settings);
        if let Some(rules) = hosts {
            let holder =
                Holder { owner: hosts::owner(&entry), policy, device: bound.device, rules };
            let asker = OpenedAddresses::asker_for(&bound.admitted.network, member);
            self.opened
                .set_holder(asker, holder)
                .map_err(|error| format!("its rules by name: {error}"))?;
        }
        entry.slot = self.slots.set(limits).map_err(no_room)?;
        for key in keys {
            if self.tables.holder(key) != Some(entry.id) {
                self.cleanup.flush_if_overlapping(key.prefix());
            }
            self.tables.set(key, &entry, peer).map_err(no_room)?;
        }
        Ok(())
    }

    /// Removes the peer's entries except `kept`, and frees its slot if none is kept.
    fn remove(&mut self, peer @ Peer { id, .. }: Peer<'_>, kept: &[PeerKey]) -> Result<()> {
        if kept.is_empty() {
            self.slots.free(id)?;
            self.opened.remove_peer(id)?;
        }
        for key in peer.keys().filter(|key| !kept.contains(key)) {
            if self.tables.holder(key) == Some(id) {
                self.release(key)?;
            }
        }
        Ok(())
    }

    fn release(&mut self, key: PeerKey) -> Result<()> {
        // The sweep that this prompts must find the entry gone.
        let removed = self.tables.remove(key);
        self.cleanup.schedule(key.prefix());
        removed
    }
}
