//! Decides which of a network's prefixes the cluster routes to it.

use std::collections::{BTreeSet, HashSet};

use ipnetwork::IpNetwork;
use wgnode_api::{NetworkRecord, PeerRecord, Problem, Wireguard};

use crate::pool::{covers, overlaps};

/// The most prefixes of one network. Every node watches the status that lists them.
pub const MOST_PREFIXES: usize = 2048;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Published {
    pub prefixes: Vec<String>,
    /// The first prefix that was left out, and how many were.
    pub warning: Option<Problem>,
}

/// The record and each of the `peers` come with whether a gateway serves them now. Only a gateway
/// checks a prefix against the cluster's own addresses, so a new one waits for that.
pub fn publish<'a>(
    wireguard: &Wireguard,
    (record, is_served): (&NetworkRecord, bool),
    peers: impl Iterator<Item = (&'a PeerRecord, bool)>,
    others: impl Iterator<Item = &'a Wireguard>,
    ranges: &[IpNetwork],
) -> Published {
    if !record.cluster_routes {
        return Published::default();
    }
    let (held, pools): (HashSet<_>, Vec<_>) =
        (parse(&wireguard.status.cluster_routes).collect(), parse(&record.pools).collect());
    let of_peers = peers.flat_map(|(peer, is_served)| {
        let all = parse(&peer.addresses).chain(parse(&peer.routes));
        let outside = all.filter(|prefix| !pools.iter().any(|pool| covers(*pool, *prefix)));
        outside.map(move |prefix| (prefix, is_served))
    });
    // Those that it holds come first, so that a new one cannot push them over the limit.
    let wanted: BTreeSet<(bool, IpNetwork)> = (pools.iter().map(|pool| (*pool, is_served)))
        .chain(of_peers)
        .filter(|(prefix, is_served)| *is_served || held.contains(prefix))
        .map(|(prefix, _)| (!held.contains(&prefix), prefix))
        .collect();

    let claims: Vec<_> = others.flat_map(|other| claims(other, wireguard)).collect();
    let (mut prefixes, mut causes) = (BTreeSet::new(), Vec::new());
    for (is_new, prefix) in wanted {
        let is_in_the_way =
            |claim: &&Claim<'_>| overlaps(claim.prefix, prefix) && (is_new || claim.beats_a_holder);
        let cause = match (outside(prefix, ranges), claims.iter().find(is_in_the_way)) {
            (Some(cause), _) => cause,
            (_, Some(Claim { prefix: other, owner, .. })) => {
                format!("{prefix} overlaps {other} of Wireguard {}", owner.id())
            }
            _ if prefixes.len() >= MOST_PREFIXES => {
                format!("{prefix} is past the limit of {MOST_PREFIXES} prefixes")
            }
            _ => {
                prefixes.insert(prefix);
                continue;
            }
        };
        causes.push(cause);
    }
    let warning = causes.first().map(|cause| {
        let cause = match causes.len() - 1 {
            0 => format!("{cause}, so it is not routed"),
            more => format!("{cause}, so it is not routed, nor are {more} more"),
        };
        Problem::new("spec.clusterRoutes", cause)
    });
    Published { prefixes: prefixes.iter().map(IpNetwork::to_string).collect(), warning }
}

/// A prefix of another network.
struct Claim<'a> {
    prefix: IpNetwork,
    owner: &'a Wireguard,
    /// Two leaders may have published one prefix for two networks. The older network keeps it.
    beats_a_holder: bool,
}

fn claims<'a>(owner: &'a Wireguard, own: &Wireguard) -> Vec<Claim<'a>> {
    if owner.id() == own.id() {
        return Vec::new();
    }
    let age = |one: &Wireguard| (one.metadata.creation_timestamp.clone(), one.id());
    let is_older = age(owner) < age(own);
    let routed = parse(&owner.status.cluster_routes).map(|prefix| (prefix, is_older));
    let pools = owner.status.accepted.iter().flat_map(|record| parse(&record.pools));
    let all = routed.chain(pools.map(|pool| (pool, false)));
    all.map(|(prefix, beats_a_holder)| Claim { prefix, owner, beats_a_holder }).collect()
}

pub(super) fn outside(prefix: IpNetwork, ranges: &[IpNetwork]) -> Option<String> {
    (!ranges.iter().any(|range| covers(*range, prefix)))
        .then(|| format!("{prefix} is outside the install setting clusterRouteRanges"))
}

pub(super) fn parse(texts: &[String]) -> impl Iterator<Item = IpNetwork> {
    texts.iter().filter_map(|text| crate::fields::prefix(text).ok())
}
