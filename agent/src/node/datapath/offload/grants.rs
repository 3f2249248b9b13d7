//! The flows that are approved for the direct path, and the map entries that each needs.

use std::collections::HashMap;

use wgnode_abi::flow::Tuple;
use wgnode_abi::offload::Offload;
use wgnode_abi::{Address, protocol};

/// Both directions of an approved flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant<A> {
    /// The tuple that the peer sends.
    pub sent: Tuple<A>,
    /// The WireGuard device that it arrives on.
    pub device: u32,
    /// The tuple that conntrack knows: `sent` with the network's alias applied.
    pub tracked: Tuple<A>,
    /// The tuple with which replies arrive at the node, before any NAT is undone.
    pub reply: Tuple<A>,
}

/// The map entries for one direction of a [`Grant`].
pub struct Direction<A> {
    pub offload_key: Tuple<A>,
    /// Inactive. The programs fill in the rest when a packet takes the kernel's path.
    pub offload: Offload<A>,
    pub approval_key: Tuple<A>,
}

impl<A: Address> Grant<A> {
    /// The key of the outbound offload, by which the programs name the flow.
    pub fn key(&self) -> Tuple<A> {
        self.sent.in_tunnel(self.device)
    }

    pub fn is_tcp(&self) -> bool {
        self.sent.is(protocol::TCP)
    }

    /// Outbound, then inbound.
    pub fn directions(&self) -> [Direction<A>; 2] {
        let (to_server, to_peer) = (self.reply.reversed(), self.sent.reversed());
        [
            Direction {
                offload_key: self.key(),
                offload: Offload { leaves_as: to_server, ..Offload::default() },
                approval_key: to_server,
            },
            Direction {
                offload_key: self.reply,
                offload: Offload { leaves_as: to_peer, to: self.device, ..Offload::default() },
                approval_key: to_peer.in_tunnel(self.device),
            },
        ]
    }
}

#[derive(Default)]
pub struct Grants<A> {
    /// Each grant and when it ends, by [`Grant::key`].
    by_key: HashMap<Tuple<A>, (Grant<A>, u64)>,
    key_by_reply: HashMap<Tuple<A>, Tuple<A>>,
}

impl<A: Address> Grants<A> {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    /// Adds or renews a grant. Remove its [`Self::conflicts`] first.
    pub fn insert(&mut self, grant: Grant<A>, until: u64) {
        self.by_key.insert(grant.key(), (grant, until));
        self.key_by_reply.insert(grant.reply, grant.key());
    }

    pub fn remove(&mut self, key: &Tuple<A>) -> Option<Grant<A>> {
        let (grant, _) = self.by_key.remove(key)?;
        self.key_by_reply.remove(&grant.reply);
        Some(grant)
    }

    pub fn expired(&self, now: u64) -> Vec<Grant<A>> {
        self.by_key.values().filter(|(_, until)| *until < now).map(|(grant, _)| *grant).collect()
    }

    /// The keys of the grants whose map entries are in the way of `grant`: the same flow with an
    /// earlier translation, and an earlier flow with the same translation.
    pub fn conflicts(&self, grant: &Grant<A>) -> [Option<Tuple<A>>; 2] {
        let differs = |key: &Tuple<A>| self.by_key.get(key).is_some_and(|(old, _)| old != grant);
        [Some(grant.key()), self.key_by_reply.get(&grant.reply).copied()]
            .map(|key| key.filter(differs))
    }
}

#[cfg(test)]
mod tests {
    use wgnode_abi::V4;
    use wgnode_abi::flow::Way;

    use super::*;
    use crate::node::testing::udp;

    fn grant(peer: &str, nat_port: u16) -> Grant<V4> {
        let sent = udp(peer, "192.0.2.2:7");
        let reply = udp("192.0.2.2:7", &format!("192.0.2.1:{nat_port}"));
        Grant { sent, device: 5, tracked: sent, reply }
    }

    #[test]
    fn each_direction_rewrites_to_what_the_other_end_expects_and_finds_its_opposite() {
        let [out, back] = grant("10.8.0.2:4000", 12_000).directions();
        assert_eq!(out.offload.leaves_as, udp("192.0.2.1:12000", "192.0.2.2:7"));
        assert_eq!(back.offload.leaves_as, udp("192.0.2.2:7", "10.8.0.2:4000"));
        assert_eq!(out.offload.opposite(Way::Outbound), back.offload_key);
        assert_eq!(back.offload.opposite(Way::Inbound), out.offload_key);
        assert_eq!(out.approval_key, out.offload.leaves_as);
        assert_eq!(back.approval_key, back.offload.leaves_as.in_tunnel(5));
        assert_eq!((out.offload.until, back.offload.until), (0, 0), "both start inactive");
    }

    #[test]
    fn a_grant_expires_after_its_time_unless_it_is_renewed() {
        let (mut grants, grant) = (Grants::default(), grant("10.8.0.2:4000", 12_000));
        grants.insert(grant, 100);
        assert_eq!((grants.expired(100), grants.expired(101)), (vec![], vec![grant]));
        grants.insert(grant, 200);
        assert_eq!(grants.expired(101), []);
        assert_eq!(grants.remove(&grant.key()), Some(grant));
        assert!(grants.is_empty() && grants.key_by_reply.is_empty());
    }

    #[test]
    fn a_grant_conflicts_with_its_old_translation_and_with_the_last_user_of_its_port() {
        let (alice, bob) = (grant("10.8.0.2:4000", 12_000), grant("10.8.0.3:4000", 12_001));
        let mut grants = Grants::default();
        grants.insert(alice, 100);
        grants.insert(bob, 100);
        assert_eq!(grants.conflicts(&alice), [None, None], "a renewal");
        assert_eq!(grants.conflicts(&grant("10.8.0.4:4000", 12_002)), [None, None]);
        let moved = grant("10.8.0.2:4000", 12_001);
        assert_eq!(grants.conflicts(&moved), [Some(alice.key()), Some(bob.key())]);
    }
}
