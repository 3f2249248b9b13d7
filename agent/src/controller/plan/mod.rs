//! Plans one network: a pure function from the cache to the requests that are needed.
//!
//! Whatever a status promises is stored before it. So the writes depend on each other in this order:
//! a key, the gateways' copy of it, the configs, the network's record, a peer's record. A step that
//! needs the answer to an earlier one, such as a config for a new key, is left to the next plan.

mod cluster_routes;
mod config_change;
mod configs;
mod draft;
mod environment;
mod keys;
mod member;
mod network_status;
mod peer_status;
mod peers;
mod policies;
mod service;
mod shards;
mod websocket;

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use wgnode_api::{NetworkRecord, ObjectId, Wireguard, WireguardPeer, WireguardStatus};
use wgnode_core::keys::SecretKey;
use wgnode_core::policy::Policies;
use wgnode_core::resolve::{self, Input, Outcome, Verdict, secrets_of};

use self::draft::Draft;
use self::member::Member;
use self::network_status::Facts;
use self::peer_status::Gateway;

use super::cache::networks::Ownership;
use super::cache::{ControllerCache, Needs};
use super::events;
use super::failover::{choice, slices};
use super::request::{Kind, Request, Target};
use super::write::{Attempts, Plan, PlanBuilder, Write};
use crate::kube::client::{merge_patch, version};
use crate::kube::clock::Now;
use crate::kube::install::refuse_install_namespace;
use crate::kube::names::owner;
use crate::kube::provisional::Provisional;
use crate::kube::report::GatewayReport;

const OLD_ORPHAN_MESSAGE: &str = "Waiting for wireguard resource";
/// How long a network's status is left as it is while the failover loop moves the network. Without
/// this wait, every failover would make the network unready for a moment.
const FAILOVER_GRACE: Duration = Duration::from_secs(2);

pub fn plan(
    cache: &ControllerCache,
    network: &ObjectId,
    attempts: &Attempts,
    now: Now,
) -> (Plan, Needs) {
    let plan = PlanBuilder::new(network, attempts, now.instant);
    let mut draft =
        Draft { cache, now, plan, needs: Needs::default(), refusal: None, failing: None };
    match cache.networks.ownership(network) {
        Ownership::Nobody => plan_deleted(&mut draft, network),
        Ownership::OldOperator(wireguard) => plan_unmanaged(&mut draft, wireguard),
        Ownership::Migrating(wireguard) => plan_served(&mut draft, wireguard, false),
        Ownership::Wgnode(wireguard) => plan_served(&mut draft, wireguard, true),
    }
    (draft.plan.finish(), draft.needs)
}

/// The network's peers, oldest first.
fn peers_of<'a>(cache: &'a ControllerCache, network: &'a ObjectId) -> Vec<&'a WireguardPeer> {
    let in_namespace = cache.peers.in_namespace(&network.namespace).map(Box::as_ref);
    let mut peers: Vec<_> = in_namespace
        .filter(|peer| peer.spec.wireguard_ref == network.name)
        .filter(|peer| peer.metadata.deletion_timestamp.is_none())
        .collect();
    peers.sort_by_key(|peer| peer.metadata.creation_timestamp.clone());
    peers
}

/// The peers of a deleted network keep their keys and addresses, and wait for it.
fn plan_deleted(draft: &mut Draft<'_>, network: &ObjectId) {
    keys::withdraw_from_gateways(draft, network, Vec::new());
    // wireguard-operator says the same in its own words, and while it runs it would put them back.
    let members: Vec<_> = (peers_of(draft.cache, network).into_iter())
        .filter(|peer| !peer.status.message.starts_with(OLD_ORPHAN_MESSAGE))
        .map(|peer| Member::new(peer, resolve::orphan(peer), true))
        .collect();
    peers::plan(draft, &members, &peers::Network::default());
    policies::plan_orphans(draft, network);
}

fn plan_unmanaged(draft: &mut Draft<'_>, wireguard: &Wireguard) {
    let network = wireguard.id();
    websocket::remove(draft, &network);
    let status = network_status::unmanaged(wireguard, draft.now.time);
    write_status(draft, wireguard, &status, Vec::new());
    policies::plan_orphans(draft, &network);
    keys::withdraw_from_gateways(draft, &network, vec![Kind::Wireguard.named(network.clone())]);
}

/// `owns_service` is false while the Service must still lead to wireguard-operator's pod.
fn plan_served(draft: &mut Draft<'_>, wireguard: &Wireguard, owns_service: bool) {
    let (cache, network) = (draft.cache, wireguard.id());
    let wireguard = &*refuse_install_namespace(wireguard, &cache.options.namespace);
    let peers = peers_of(cache, &network);
    draft.needs.listen_port = cache.reserved_ports.get(&network).copied();

    // The failover loop keeps clients from older gateways by this count, so it waits for nothing.
    let in_force = Arc::new(Policies::of(&network, cache.policies.of_network(&network)));
    let policies = match cache.policies.error {
        Some(_) => wireguard.status.policies,
        None => in_force.all().len() as i32,
    };
    if policies > 0 && wireguard.status.policies == 0 {
        write_status(
            draft,
            wireguard,
            &WireguardStatus { policies, ..wireguard.status.clone() },
            Vec::new(),
        );
    }

    // Records and configs are made from the Service and the Secrets, so those come first.
    let service = service::plan(draft, wireguard, owns_service);
    let copy_id = keys::gateway_secret(cache, &network);
    let has_keys = draft.use_secret(network.clone()) & draft.use_secret(copy_id.clone());
    let config_secrets = configs::read(draft, wireguard, &peers);
    let has_secrets: Vec<bool> = (peers.iter())
        .map(|peer| secrets_of(peer).map(|name| draft.use_secret(network.sibling(name))))
        .map(|known| known == [true; 2])
        .collect();
    let (Some(service), true, Some(config_secrets)) = (service, has_keys, config_secrets) else {
        return;
    };

    let copy = cache.secrets.get(&copy_id);
    let copied_keys = copy.and_then(keys::parse_gateway_keys);
    let server_key = copied_keys.as_ref().map(|keys| &keys.private_key);
    let provisional: Vec<_> =
        peers.iter().map(|peer| with_provisional_record(peer, server_key?)).collect();
    let peers: Vec<_> =
        peers.iter().zip(&provisional).map(|(peer, new)| new.as_deref().unwrap_or(peer)).collect();
    let resolution = resolve::resolve(&Input {
        wireguard,
        peers: &peers,
        secrets: &|name| cache.secrets.get(&network.sibling(name)).map(|stored| &stored.keys),
        gateway_keys: copied_keys.as_ref(),
        surroundings: environment::of(cache, wireguard, service.found, &in_force),
    });
    let (outcome, record) = (&resolution.network, resolution.network.record.as_ref());
    draft.needs.listen_port = record.map(|record| record.listen_port);
    let mut members: Vec<_> =
        (peers.iter().zip(resolution.peers).zip(has_secrets).zip(&provisional))
            .map(|(((peer, resolved), has_secrets), provisional)| Member {
                is_provisional: provisional.is_some(),
                ..Member::new(peer, resolved, has_secrets)
            })
            .collect();
    let mut gateway_keys = resolution.gateway_keys;
    gateway_keys.iter_mut().for_each(|wanted| {
        keys::refuse_beyond_capacity(wanted, copied_keys.as_ref(), &mut members)
    });

    keys::adopt(draft, &network, &owner(wireguard));
    if matches!(outcome.verdict, Verdict::NeedsKey(_)) && keys::make_server_key(draft, wireguard) {
        return;
    }
    keys::make_peer_keys(draft, &mut members);
    let more_are_coming = draft.plan.count() > 0;
    let keys = keys::copy_for_gateways(draft, &network, copied_keys.as_ref(), gateway_keys);
    let configs = match record {
        Some(_) => configs::plan(
            draft,
            wireguard,
            &config_secrets,
            &members,
            &keys.server_key(),
            more_are_coming,
        ),
        None => configs::Placement::default(),
    };
    let tunnel = record.map(|record| websocket::plan(draft, wireguard, record));

    let is_new_record = outcome.record != wireguard.status.accepted;
    let (status, confirmed) = judge_network(draft, wireguard, outcome, owns_service);
    let mut status = WireguardStatus { policies, ..status };
    cluster_routes::add_to(&mut status, cache, (wireguard, !confirmed.is_empty()), &members);
    if is_new_record || !is_failing_over(draft, wireguard) {
        // The tunnel's objects are made from the record, so a new record does not wait for them.
        let tunnel = tunnel.filter(|_| !is_new_record && draft.failing.is_none());
        let after = (keys.server_key().into_iter())
            .chain(configs.unwritten().cloned())
            .chain(tunnel.into_iter().flatten());
        write_status(draft, wireguard, &status, after.collect());
    }
    let served =
        policies::Network { wireguard, record, in_force: &in_force, confirmed: &confirmed };
    policies::plan(draft, &served, &members);
    let network = peers::Network {
        new_record: is_new_record.then(|| Kind::Wireguard.named(network.clone())),
        has_gateway: !wireguard.status.gateway.is_empty(),
        confirmed,
        server_key,
        record,
        keys,
        configs,
    };
    peers::plan(draft, &members, &network);
}

/// The peer with its provisional record in its status, if it has one. Gateways may be serving that
/// record already, so it holds its key and addresses as a stored one does.
fn with_provisional_record(
    peer: &WireguardPeer,
    server_key: &SecretKey,
) -> Option<Box<WireguardPeer>> {
    let (provisional, peer) = Provisional::of(peer)?;
    provisional.is_authentic(server_key).then(|| peer.into())
}

/// The network's status, and the gateways in use if all of them have its record and its keys.
fn judge_network<'a>(
    draft: &Draft<'a>,
    wireguard: &Wireguard,
    outcome: &Outcome<NetworkRecord>,
    owns_service: bool,
) -> (WireguardStatus, Vec<Gateway<'a>>) {
    let (cache, network) = (draft.cache, wireguard.id());
    let gateways = &cache.networks.leases.gateways;
    let facts = Facts {
        wireguard,
        outcome,
        refusal: draft.refusal.as_deref(),
        failing: draft.failing.as_ref(),
        policy_error: cache.policies.error.as_deref(),
        gateways,
        gateway: gateways.serving(&network).find(|found| found.node == wireguard.status.gateway),
        slices: slices::progress(&cache.networks, wireguard, outcome.record.as_ref(), owns_service),
        now: draft.now,
    };
    let keys = cache.secrets.get(&keys::gateway_secret(cache, &network));
    let confirmed = facts.in_use().map(|gateway| {
        let served = facts.confirmation(gateway)?;
        let GatewayReport { peers_version, reads_provisional_records, .. } = gateway.report;
        (served.error.is_none() && keys?.version == served.keys_version).then_some(Gateway {
            node: &gateway.node,
            served,
            peers_version,
            reads_provisional_records,
        })
    });
    (facts.status(), confirmed.collect::<Option<_>>().unwrap_or_default())
}

/// Whether the failover loop is about to name another gateway, and has not taken too long over it.
fn is_failing_over(draft: &mut Draft<'_>, wireguard: &Wireguard) -> bool {
    let (network, current, now) = (wireguard.id(), &wireguard.status.gateway, draft.now.instant);
    let gateways = &draft.cache.networks.leases.gateways;
    let holder = draft
        .cache
        .networks
        .leases
        .of_network(&network)
        .map_or(current, |lease| &lease.term.holder);
    let next = choice::choose(gateways, &network, holder, &choice::Load::new(), now);
    if current.is_empty() || next.is_none_or(|next| next.node == *current) {
        return false;
    }
    let since = draft.cache.failing_over_since.get(&network).copied().unwrap_or(now);
    draft.needs.failing_over_since = Some(since);
    let is_recent = now < since + FAILOVER_GRACE;
    if is_recent {
        draft.plan.again_at(since + FAILOVER_GRACE);
    }
    is_recent
}

fn write_status(
    draft: &mut Draft<'_>,
    wireguard: &Wireguard,
    status: &WireguardStatus,
    after: Vec<Target>,
) {
    let before = &wireguard.status;
    if status != before {
        let patch = merge_patch(&json!(before), &json!(status));
        let target = Kind::Wireguard.named(wireguard.id());
        let request = Request::patch_status(target, version(wireguard), patch);
        let events = events::for_conditions(wireguard, &before.conditions, &status.conditions);
        draft.plan.add(Write { request, after, events });
    }
}

#[cfg(test)]
mod tests;
