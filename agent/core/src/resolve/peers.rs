//! The peers of one network: each is validated alone, and then keys and addresses are allocated.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use wgnode_api::{PeerRecord, Problem, WireguardPeer};

use super::claims::{Allocator, Claims};
use super::identity::{Identity, identify};
use super::model::{Config, Input, Outcome, PeerOutcome, Verdict};
use super::network::Accepted;
use super::routes::PrefixClaims;
use super::split_tunnel::SplitTunnels;
use super::warnings;
use crate::config::ClientConfig;
use crate::keys::{PublicKey, SecretKey, fingerprint};
use crate::pool::{Family, overlaps};
use crate::settings::{NetworkSettings, PeerSettings, peer_warnings};

/// A peer whose own spec and keys are valid. It may still conflict with another peer.
struct Candidate<'a> {
    settings: PeerSettings,
    identity: Identity<'a>,
    addresses: Vec<IpAddr>,
}

/// What a peer's record says that it holds in this network.
#[derive(Default)]
struct Held {
    key: Option<PublicKey>,
    addresses: Vec<IpAddr>,
    routes: Vec<IpNetwork>,
}

pub(super) fn resolve(
    input: &Input<'_>,
    network: &Accepted<'_>,
    preshared_keys: &mut BTreeMap<String, SecretKey>,
) -> Vec<PeerOutcome> {
    let held: Vec<Held> = input.peers.iter().map(|peer| held(peer)).collect();
    let mut candidates: Vec<Result<Candidate<'_>, Verdict>> = (input.peers.iter().zip(&held))
        .map(|(peer, held)| validate(input, network, peer, held))
        .collect();
    let doubly_assigned = allocate(input, &network.settings, &held, &mut candidates);
    let id = input.wireguard.id();
    let mut split_tunnels = SplitTunnels::new(input, &id, &network.settings);

    let outcomes =
        input.peers.iter().zip(candidates).enumerate().map(|(index, (peer, candidate))| {
            let name = peer.name();
            let preshared = match &candidate {
                Ok(candidate) => candidate.identity.preshared_key,
                Err(_) => input.gateway_keys.and_then(|keys| keys.preshared_keys.get(name)),
            };
            preshared_keys.extend(preshared.map(|key| (name.to_owned(), key.clone())));
            match candidate {
                Ok(candidate) => {
                    let auto = split_tunnels.of(peer, &candidate.settings, &candidate.addresses);
                    accepted(network, peer, candidate, auto)
                }
                Err(verdict) => PeerOutcome {
                    doubly_assigned: doubly_assigned.get(&index).copied(),
                    ..not_accepted(peer, verdict, true)
                },
            }
        });
    outcomes.collect()
}

/// The outcome for a peer that has no network to join for now.
pub(super) fn waiting(peer: &WireguardPeer, why: &Problem) -> PeerOutcome {
    match settings(peer) {
        Ok(_) => not_accepted(peer, Verdict::Waiting(why.clone()), false),
        Err(verdict) => not_accepted(peer, verdict, true),
    }
}

fn settings(peer: &WireguardPeer) -> Result<PeerSettings, Verdict> {
    match &peer.fault {
        Some(fault) => Err(Verdict::Refused(fault.clone())),
        None => PeerSettings::parse(&peer.spec).map_err(Verdict::Refused),
    }
}

fn held(peer: &WireguardPeer) -> Held {
    match &peer.status.accepted {
        Some(record) if record.wireguard_ref == peer.spec.wireguard_ref => Held {
            key: record.public_key.parse().ok(),
            routes: record.routes.iter().filter_map(|text| text.parse().ok()).collect(),
            addresses: record.addresses.iter().filter_map(|text| text.parse().ok()).collect(),
        },
        _ => Held::default(),
    }
}

fn validate<'a>(
    input: &Input<'a>,
    network: &Accepted<'_>,
    peer: &WireguardPeer,
    held: &Held,
) -> Result<Candidate<'a>, Verdict> {
    let settings = settings(peer)?;
    let site_field = (settings.routes.first().map(|route| Family::of(route.ip()).routes_field()))
        .or(settings.endpoint.as_ref().map(|_| "spec.endpoint"));
    if let Some(field) = site_field.filter(|_| network.settings.active_active) {
        let cause = "a site needs one gateway, and its Wireguard has gatewayMode ActiveActive";
        return Err(refused(field, cause));
    }
    let is_outside =
        |address: &&IpAddr| !network.settings.pools.iter().any(|pool| pool.contains(**address));
    let outside_pools = settings
        .addresses
        .iter()
        .filter(is_outside)
        .map(|a| ((*a).into(), Family::of(*a).address_field()));
    let routes =
        settings.routes.iter().map(|route| (*route, Family::of(route.ip()).routes_field()));
    for (prefix, field) in outside_pools.chain(routes) {
        input.surroundings.bounds.check_route(prefix, field).map_err(Verdict::Refused)?;
    }
    let mut addresses = settings.addresses.clone();
    let is_reserved = |address: IpAddr| network.settings.reserved().any(|other| other == address);
    for pool in &network.settings.pools {
        let family = pool.family();
        if let Some(route) = settings.routes.iter().find(|route| overlaps(**route, pool.prefix())) {
            return Err(refused(
                family.routes_field(),
                format!("{route} overlaps the pool {pool}"),
            ));
        }
        match addresses.iter().find(|address| Family::of(**address) == family) {
            Some(address) if is_reserved(*address) => {
                let cause = format!("{address} is the gateway's, or an end of the pool {pool}");
                return Err(refused(family.address_field(), cause));
            }
            Some(_) => {}
            None => addresses.extend(
                held.addresses.iter().find(|held| pool.contains(**held) && !is_reserved(**held)),
            ),
        }
    }
    let identity = identify(input, peer, settings.public_key)?;
    if identity.public_key == network.public_key {
        return Err(refused("spec.publicKey", "this is the server's own key"));
    }
    Ok(Candidate { settings, identity, addresses })
}

/// Gives each candidate its key, addresses and routes, or refuses it. A current holder wins a
/// conflict, and otherwise the older peer does.
///
/// Returns the peers that lost an address which wgnode itself had written to their spec. That
/// happens when two controllers both act as the leader.
fn allocate(
    input: &Input<'_>,
    network: &NetworkSettings,
    held: &[Held],
    candidates: &mut [Result<Candidate<'_>, Verdict>],
) -> BTreeMap<usize, Family> {
    let mut doubly_assigned = BTreeMap::new();
    let object = |peer: usize| input.peers[peer];
    let mut by_age: Vec<usize> = (0..candidates.len()).collect();
    by_age.sort_by_key(|peer| &object(*peer).metadata.creation_timestamp);

    // Current holders claim first. A refused or waiting peer keeps everything in its record.
    let (mut keys, mut addresses) = (Claims::new(), Claims::new());
    let (mut prefix_claims, mut in_use) = (PrefixClaims::default(), HashSet::new());
    let outside = |address: &&IpAddr| !network.pools.iter().any(|pool| pool.contains(**address));
    // A peer that asked for another key or address and was refused may have lost its old one to
    // another peer since. So a suspended record claims after the records that are being served.
    let mut holders = by_age.clone();
    holders.sort_by_key(|peer| object(*peer).status.accepted.as_ref().map(|r| r.suspended));
    for peer in holders {
        let candidate = candidates[peer].as_ref().ok();
        let wants_key = |key: &PublicKey| candidate.is_none_or(|a| a.identity.public_key == *key);
        if let Some(key) = held[peer].key.filter(wants_key) {
            keys.claim(key, peer).ok();
        }
        for address in &held[peer].addresses {
            if candidate.is_none_or(|candidate| candidate.addresses.contains(address)) {
                addresses.claim(*address, peer).ok();
            }
        }
        let kept =
            held[peer].addresses.iter().filter(|address| addresses.holder(address) == Some(peer));
        let routes = held[peer].routes.iter().filter(|route| {
            candidate.is_none_or(|a| a.settings.routes.binary_search(route).is_ok())
        });
        for prefix in
            kept.filter(outside).map(|address| IpNetwork::from(*address)).chain(routes.copied())
        {
            prefix_claims.claim(prefix, peer);
        }
        let spec = &object(peer).spec;
        let named = [&spec.address, &spec.address_v6].map(|text| text.trim().parse::<IpAddr>());
        in_use.extend(named.into_iter().flatten().chain(held[peer].addresses.iter().copied()));
    }

    let mut allocators: Vec<_> = network
        .pools
        .iter()
        .map(|pool| Allocator::new(*pool, network.gateway_in(*pool), &in_use))
        .collect();
    for peer in by_age {
        let Ok(candidate) = &mut candidates[peer] else { continue };
        let taken = |field: &str, item: &str, holder: usize| {
            refused(field, format!("{item} belongs to WireguardPeer {}", object(holder).name()))
        };
        let other = |holder: &usize| *holder != peer;
        let mut claim_all = || {
            if let Some(holder) = keys.holder(&candidate.identity.public_key).filter(other) {
                return Err(taken("spec.publicKey", "this key", holder));
            }
            for address in &candidate.settings.addresses {
                if let Some(holder) = addresses.holder(address).filter(other) {
                    let (family, text) = (Family::of(*address), address.to_string());
                    if object(peer)
                        .status
                        .accepted
                        .as_ref()
                        .is_some_and(|r| r.assigned.contains(&text))
                    {
                        doubly_assigned.insert(peer, family);
                    }
                    return Err(taken(family.address_field(), &text, holder));
                }
            }
            let outside_pools = candidate
                .settings
                .addresses
                .iter()
                .filter(outside)
                .map(|address| (IpNetwork::from(*address), true));
            let prefixes: Vec<_> = outside_pools
                .chain(candidate.settings.routes.iter().map(|route| (*route, false)))
                .collect();
            for (prefix, is_address) in &prefixes {
                if let Some((other, holder)) = prefix_claims.conflict(*prefix, peer) {
                    let family = Family::of(prefix.ip());
                    let field =
                        if *is_address { family.address_field() } else { family.routes_field() };
                    return Err(taken(field, &format!("{prefix} overlaps {other}, which"), holder));
                }
            }
            // If an allocated address turns out to be another peer's, allocate a new one: the spec
            // did not ask for it, so the peer need not be refused.
            candidate.addresses.retain(|address| addresses.holder(address).filter(other).is_none());
            for allocator in &mut allocators {
                let family = allocator.pool.family();
                if !candidate.addresses.iter().any(|address| Family::of(*address) == family) {
                    let (pool, field) = (allocator.pool, family.pool_field());
                    let full = format!("the pool {pool} is full: widen {field} of the Wireguard");
                    let address = allocator.take();
                    candidate.addresses.push(address.ok_or(refused(family.address_field(), full))?);
                }
            }
            candidate.addresses.sort();
            prefixes.iter().for_each(|(prefix, _)| prefix_claims.claim(*prefix, peer));
            keys.claim(candidate.identity.public_key, peer).ok();
            candidate.addresses.iter().for_each(|address| _ = addresses.claim(*address, peer));
            Ok(())
        };
        if let Err(verdict) = claim_all() {
            candidates[peer] = Err(verdict);
        }
    }
    doubly_assigned
}

fn refused(field: &str, cause: impl std::fmt::Display) -> Verdict {
    Verdict::Refused(Problem::new(field, cause))
}

/// `auto` is the result of [`SplitTunnels::of`].
fn accepted(
    network: &Accepted<'_>,
    peer: &WireguardPeer,
    candidate: Candidate<'_>,
    auto: Option<(String, Option<Problem>)>,
) -> PeerOutcome {
    let Candidate { mut settings, identity, addresses } = candidate;
    let (allowed_ips, too_long) = auto.unwrap_or_default();
    settings.resolve_auto(&allowed_ips);
    let (config, tunnel_config) = match &identity.private_key {
        Some((_, private_key)) => {
            let config = ClientConfig {
                network: &network.settings,
                server_key: network.public_key,
                peer: &settings,
                private_key: Some(private_key),
                preshared_key: identity.preshared_key,
                addresses: &addresses,
            };
            config.render().map_or((Config::Keep, Config::Keep), |text| {
                (Config::Text(text), config.render_for_tunnel().map_or(Config::None, Config::Text))
            })
        }
        None if identity.degraded.is_some() => (Config::Keep, Config::Keep),
        None => (Config::None, Config::None),
    };
    let before = peer.status.accepted.as_ref().map_or(&[][..], |record| &record.assigned);
    let is_ours = |address: &&IpAddr| {
        !settings.addresses.contains(address) || before.contains(&address.to_string())
    };
    let record = PeerRecord {
        assigned: addresses.iter().filter(is_ours).map(IpAddr::to_string).collect(),
        keys: fingerprint(network.public_key, identity.public_key, identity.preshared_key),
        wireguard_ref: peer.spec.wireguard_ref.clone(),
        public_key: identity.public_key.to_string(),
        key_from_secret: identity.from_secret,
        replaced_keys: identity.replaced_keys,
        preshared: identity.preshared_key.is_some(),
        addresses: addresses.iter().map(IpAddr::to_string).collect(),
        routes: settings.routes.iter().map(IpNetwork::to_string).collect(),
        listen_port: settings.endpoint.as_ref().map(|endpoint| endpoint.port.into()),
        allowed_ips,
        suspended: false,
    };
    let outcome = Outcome {
        verdict: Verdict::Accepted,
        record: Some(record),
        degraded: identity.degraded,
        warnings: [
            peer_warnings(&peer.spec),
            too_long.into_iter().collect(),
            warnings::of_config(
                &network.settings,
                settings.dns.as_ref(),
                settings.allowed_ips.as_ref(),
            ),
        ]
        .concat(),
    };
    PeerOutcome {
        outcome,
        key_ref: identity.private_key.map(|(key_ref, _)| key_ref),
        config,
        tunnel_config,
        doubly_assigned: None,
    }
}

fn not_accepted(peer: &WireguardPeer, verdict: Verdict, suspend: bool) -> PeerOutcome {
    let record = (peer.status.accepted.clone())
        .map(|record| PeerRecord { suspended: record.suspended || suspend, ..record });
    let outcome = Outcome { verdict, record, degraded: None, warnings: Vec::new() };
    PeerOutcome {
        outcome,
        key_ref: None,
        config: Config::Keep,
        tunnel_config: Config::Keep,
        doubly_assigned: None,
    }
}
