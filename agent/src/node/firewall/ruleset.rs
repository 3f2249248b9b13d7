//! A fingerprint of all firewall rules, which is cheap enough to take several times a second.

use std::hash::{DefaultHasher, Hasher};

use netlink_packet_core::{DefaultNla, NLA_F_NET_BYTEORDER, NLM_F_DUMP};
use netlink_packet_netfilter::{NetfilterMessageInner, NetfilterProtoFamily};
use wgnode_core::pool::Family;

use super::{legacy, nftables};
use crate::node::nfnetlink::Netfilter;

// From linux/netfilter/nfnetlink.h and ipset/ip_set.h.
const IPSET_SUBSYSTEM: u8 = 6;
const IPSET_LIST: u8 = 7;
const IPSET_PROTOCOL: (u16, u8) = (1, 6);
const IPSET_NAMES_ONLY: (u16, u32) = (6 | NLA_F_NET_BYTEORDER, 1 << 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ruleset {
    /// The generation of nftables. `None` if it cannot be read.
    pub nftables: Option<u32>,
    /// A hash of iptables-legacy's tables. `None` if one cannot be read, or is too large.
    pub legacy: Option<u64>,
    /// The kernel announces no change to an ipset, and reading one would make `ipset destroy` fail.
    pub has_ipsets: bool,
}

impl Ruleset {
    pub fn can_change_unseen(&self) -> bool {
        self.nftables.is_none() || self.legacy.is_none() || self.has_ipsets
    }
}

#[derive(Default)]
pub struct RulesetReader {
    netfilter: Netfilter,
    last: Option<Ruleset>,
}

impl RulesetReader {
    pub fn read(&mut self) -> Ruleset {
        let (nftables, mut hasher) =
            (nftables::generation(&mut self.netfilter), DefaultHasher::new());
        let legacy = Family::ALL.into_iter().try_for_each(|one| legacy::hash(one, &mut hasher));
        let legacy = legacy.map(|()| hasher.finish());
        // A set matters only once a rule names it.
        let has_ipsets = match self.last {
            Some(last) if (last.nftables, last.legacy) == (nftables, legacy) => last.has_ipsets,
            _ => self.has_ipsets(),
        };
        *self.last.insert(Ruleset { nftables, legacy, has_ipsets })
    }

    fn has_ipsets(&mut self) -> bool {
        let attributes = vec![
            DefaultNla::new(IPSET_PROTOCOL.0, vec![IPSET_PROTOCOL.1]),
            DefaultNla::new(IPSET_NAMES_ONLY.0, IPSET_NAMES_ONLY.1.to_be_bytes().into()),
        ];
        let (subsys, mut has_sets) = (IPSET_SUBSYSTEM.into(), false);
        let request = NetfilterMessageInner::Other { subsys, message_type: IPSET_LIST, attributes };
        let family = NetfilterProtoFamily::Unspec;
        match self.netfilter.request(family, request, NLM_F_DUMP, |_| has_sets = true) {
            Ok(()) => has_sets,
            Err(error) => !nftables::is_missing(&error),
        }
    }
}
