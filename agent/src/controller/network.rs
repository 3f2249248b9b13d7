//! One pass over one network, from its Service to its peers' status.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use serde_json::json;
use wgnode_api::{ObjectId, Problem, Wireguard, WireguardPeer, WireguardStatus};
use wgnode_core::keys::GatewayKeys;
use wgnode_core::resolve::{
    self, Environment, Input, Resolution, Verdict, peer_secret_name, secrets_of,
};
use wgnode_core::settings::NetworkSettings;

use super::cache::{ControllerCache, slim};
use super::keys::{self, Wanted};
use super::network_status::{Facts, left_alone};
use super::peer_status::Served;
use super::peers::{self, PEERS_IN_A_PASS};
use super::{configs, routing, service, slices, websocket};
use crate::kube::client::{merge_patch, status_code};
use crate::kube::endpoint;
use crate::kube::names::owner;
use crate::kube::names::{self, CUTTING_OVER, PREPARING, ROLLED_BACK};

const OLD_ORPHAN_MESSAGE: &str = "Waiting for wireguard resource";
/// Nothing tells us when a quota is raised or an admission policy changed.
const RETRY_REFUSED: Duration = Duration::from_secs(10);

/// Returns after how long the network needs another look, if nothing changes.
pub async fn reconcile(world: &mut ControllerCache, id: &ObjectId) -> Result<Option<Duration>> {
    let is_member = |peer: &&Arc<WireguardPeer>| {
        peer.spec.wireguard_ref == id.name && peer.metadata.deletion_timestamp.is_none()
    };
    let mut peers: Vec<_> =
        world.peers.in_namespace(&id.namespace).filter(is_member).cloned().collect();
    peers.sort_by_key(|peer| peer.metadata.creation_timestamp.clone());
    let used_before = world.secrets.begin(id);

    let wireguard = world
        .wireguards
        .get(id)
        .filter(|found| found.metadata.deletion_timestamp.is_none())
        .map(|found| placed(found, &world.options.namespace));
    // Once the Service is ours, an old Deployment serves no one. It may be one whose deletion has
    // yet to reach us, or one that the old operator made again.
    let has_old_pod = world.deployments.get(&names::old_deployment(id)).is_some()
        && !world.services.get(&names::service(id)).is_some_and(crate::kube::services::is_taken);
    let result = match wireguard.as_ref().map(|wireguard| (wireguard, names::migration(wireguard)))
    {
        None => absent(world, id, &peers).await,
        Some((wireguard, Some(PREPARING))) => serve(world, wireguard, &peers, false).await,
        Some((wireguard, Some(CUTTING_OVER))) => serve(world, wireguard, &peers, true).await,
        Some((wireguard, stage)) if has_old_pod || stage == Some(ROLLED_BACK) => {
            leave_alone(world, wireguard).await
        }
        Some((wireguard, _)) => serve(world, wireguard, &peers, true).await,
    };
    match (&result, wireguard) {
        // The pass may have ended before it came to its Secrets, and the next needs them all.
        (Err(_), _) => world.secrets.keep(id, used_before),
        (Ok(_), Some(_)) => world.secrets.release(used_before),
        // Nothing watches on behalf of a network that is gone.
        (Ok(_), None) => {
            let unused = world.secrets.begin(id);
            world.secrets.release(&used_before | &unused);
        }
    }
    result
}

/// Gateways can read every Secret in the install namespace, so no peer's key may be made there.
fn placed(wireguard: &Arc<Wireguard>, install_namespace: &str) -> Arc<Wireguard> {
    let mut wireguard = Arc::clone(wireguard);
    if wireguard.id().namespace == install_namespace {
        let cause = "gateways can read the Secrets of wgnode's own namespace; use another";
        Arc::make_mut(&mut wireguard).fault = Some(Problem::new("metadata.namespace", cause));
    }
    wireguard
}

/// Its peers keep their keys and addresses, and wait.
async fn absent(
    world: &mut ControllerCache,
    id: &ObjectId,
    peers: &[Arc<WireguardPeer>],
) -> Result<Option<Duration>> {
    keys::withdraw_from_gateways(world, id).await?;
    // wireguard-operator says the same in its own words, and while it runs it would put them back.
    let is_told = |peer: &WireguardPeer| peer.status.message.starts_with(OLD_ORPHAN_MESSAGE);
    let peers: Vec<_> = peers.iter().filter(|peer| !is_told(peer)).cloned().collect();
    let outcomes: Vec<_> = peers.iter().map(|peer| resolve::orphan(peer)).collect();
    peers::write(world, id, &peers, &outcomes, &HashMap::new(), Served::default()).await
}

async fn leave_alone(
    world: &mut ControllerCache,
    wireguard: &Wireguard,
) -> Result<Option<Duration>> {
    let id = wireguard.id();
    world.waiting.remove(&id);
    slices::remove(world, &id).await?;
    websocket::remove(world, &id).await?;
    write_status(world, wireguard, left_alone(wireguard)).await?;
    keys::withdraw_from_gateways(world, &id).await.map(|()| None)
}

async fn serve(
    world: &mut ControllerCache,
    wireguard: &Wireguard,
    peers: &[Arc<WireguardPeer>],
    may_cut_over: bool,
) -> Result<Option<Duration>> {
    let id = wireguard.id();
    // What the API server refuses goes into the status, and the rest of the pass goes on.
    let mut failure = None;
    let mut service = world.services.get(&names::service(&id)).cloned();
    if let (Ok(settings), None) = (NetworkSettings::parse(&wireguard.spec), &wireguard.fault)
        && world.options.bounds.check_namespace(&id.namespace).is_ok()
        && world.options.bounds.check_pools(&settings.pools).is_ok()
    {
        match service::ensure(world, wireguard, &settings, may_cut_over).await {
            Ok(ensured) => service = Some(ensured),
            Err(error) => failure = Some(refusal(error)?),
        }
    }

    let copy = keys::gateway_secret(world, &id);
    let names = peers.iter().flat_map(|peer| secrets_of(peer)).chain([id.name.clone()]);
    world.secrets.load(&id, names.map(|name| id.sibling(name)).chain([copy.clone()])).await?;
    keys::rescue(world, &id, &owner(wireguard)).await?;
    for peer in peers.iter().filter(|peer| peer.status.accepted.is_none()) {
        keys::rescue(world, &id.sibling(peer_secret_name(peer.name())), &owner(peer)).await?;
    }
    let copied = world.secrets.get(&copy).and_then(|stored| keys::gateway_keys(stored));
    let around = surroundings(world, wireguard, service.as_ref());
    let (resolution, keys_again) =
        with_keys(world, wireguard, peers, copied.as_ref(), &around, &mut failure).await?;

    // Keys, then configs, then records: whatever a status promises is there by then.
    if let Some(keys) =
        resolution.gateway_keys.as_ref().filter(|keys| Some(*keys) != copied.as_ref())
    {
        keys::copy_for_gateways(world, &id, keys).await?;
    }
    let record = resolution.network.record.as_ref();
    let config_secrets = match record {
        Some(_) => configs::store(world, wireguard, peers, &resolution.peers).await,
        None => Ok(HashMap::new()),
    };
    let config_secrets = match config_secrets {
        Ok(places) => Some(places),
        Err(error) => {
            failure = Some(refusal(error)?);
            None
        }
    };

    let gateway = routing::gateway(world, wireguard);
    let mut lacks_tunnel = false;
    if let Some(record) = record {
        let gateways = routing::gateways(world, &id, record, gateway.as_ref());
        let pods = match websocket::ensure(world, wireguard, record, &gateways).await {
            Ok(pods) => pods,
            Err(error) => {
                failure = Some(refusal(error)?);
                Vec::new()
            }
        };
        lacks_tunnel = record.tunnel_port.is_some() && pods.is_empty();
        if let Some(service) = service.as_ref().filter(|_| may_cut_over) {
            routing::lead(world, &id, service, record, &gateways, pods).await?;
        }
    }
    let failure_text = failure.as_ref().map(|error| format!("{error:#}"));
    let (outcome, gateways) = (&resolution.network, &world.gateways);
    let facts = Facts {
        wireguard,
        outcome,
        failure: failure_text.as_deref(),
        gateways,
        gateway: gateway.as_ref(),
        lacks_tunnel,
    };
    let keys_version = world.secrets.get(&copy).map(|stored| stored.version);
    let (status, confirmation) = (facts.status(), facts.confirmation().cloned());
    write_status(world, wireguard, status).await?;

    let confirmation = confirmation
        .filter(|served| Some(served.keys_version) == keys_version && served.error.is_none());
    let served = Served {
        has_gateway: gateway.is_some(),
        confirmed: gateway
            .as_ref()
            .zip(confirmation.as_ref())
            .map(|(g, served)| (g.node.as_str(), served, g.report.peers_version)),
        has_endpoint: config_secrets.is_some()
            && record.is_some_and(|record| !record.endpoint_host.is_empty()),
    };
    let config_secrets = config_secrets.unwrap_or_else(|| {
        peers
            .iter()
            .filter_map(|peer| Some((peer.name().to_owned(), peer.status.config_secret.clone()?)))
            .collect()
    });
    let again = peers::write(world, &id, peers, &resolution.peers, &config_secrets, served).await?;
    let again = again.into_iter().chain(keys_again).min();
    match failure {
        _ if again == Some(Duration::ZERO) => Ok(Some(Duration::ZERO)),
        Some(error) => Err(error),
        None => Ok(again),
    }
}

/// Passes on an error that trying again may cure, and returns one that the user must.
fn refusal(error: anyhow::Error) -> Result<anyhow::Error> {
    if matches!(status_code(&error), Some(400 | 403 | 413 | 422)) { Ok(error) } else { Err(error) }
}

/// Resolves the network, after making the keys that one pass has room for. Also returns when to
/// make the rest.
async fn with_keys(
    world: &mut ControllerCache,
    wireguard: &Wireguard,
    peers: &[Arc<WireguardPeer>],
    gateway_keys: Option<&GatewayKeys>,
    surroundings: &Environment,
    failure: &mut Option<anyhow::Error>,
) -> Result<(Resolution, Option<Duration>)> {
    let id = wireguard.id();
    let borrowed: Vec<&WireguardPeer> = peers.iter().map(Arc::as_ref).collect();
    let resolve = |world: &ControllerCache| {
        let secrets = &|name: &str| world.secrets.get(&id.sibling(name)).map(|stored| &stored.keys);
        resolve::resolve(&Input {
            wireguard,
            peers: &borrowed,
            secrets,
            gateway_keys,
            surroundings: surroundings.clone(),
        })
    };
    let first = resolve(world);
    let wanted: Vec<Wanted> = (first.keys_wanted().take(PEERS_IN_A_PASS))
        .map(|(secret, place)| {
            let peer = place.map(|place| &peers[place]);
            let instance = peer.map_or(wireguard.name(), |peer| peer.name()).to_owned();
            Wanted { secret: id.sibling(secret), instance, owner: peer.map(|peer| owner(peer)) }
        })
        .collect();
    if wanted.is_empty() {
        return Ok((first, None));
    }
    let asked = wanted.len();
    let mut refused = HashMap::new();
    for (secret, error) in keys::generate(world, wanted).await {
        refused.insert(secret.name, refusal(error)?);
    }
    // A refused write was forgotten, and must not read as a Secret that is absent.
    world.secrets.load(&id, refused.keys().map(|name| id.sibling(name))).await?;
    let mut resolution = resolve(world);
    for outcome in resolution.peers.iter_mut().map(|peer| &mut peer.outcome) {
        if let Verdict::NeedsKey(secret) = &outcome.verdict
            && let Some(error) = refused.get(secret)
        {
            outcome.verdict =
                Verdict::Refused(Problem::new("its key cannot be stored", format!("{error:#}")));
        }
    }
    let wants_more = refused.len() < asked && resolution.keys_wanted().next().is_some();
    let retry = (!refused.is_empty()).then_some(RETRY_REFUSED);
    *failure = failure.take().or(refused.remove(&id.name));
    Ok((resolution, if wants_more { Some(Duration::ZERO) } else { retry }))
}

fn surroundings(
    world: &ControllerCache,
    wireguard: &Wireguard,
    service: Option<&Service>,
) -> Environment {
    // For a NodePort: a gateway's own address saves a hop.
    let gateways = world
        .gateways
        .all()
        .filter_map(|gateway| world.nodes.get(&ObjectId::new("default", &gateway.node)));
    let nodes: Vec<_> = gateways.chain(world.nodes.values()).collect();
    let around =
        endpoint::surroundings(wireguard, service, &nodes, world.dns.values().find_map(|dns| *dns));

    // Of two networks that were given one port, the older keeps it.
    let port =
        |wireguard: &Wireguard| wireguard.status.accepted.as_ref().map(|record| record.listen_port);
    let age =
        |wireguard: &Wireguard| (wireguard.metadata.creation_timestamp.clone(), wireguard.id());
    let others = world
        .wireguards
        .values()
        .filter(|other| port(other) != port(wireguard) || age(other) < age(wireguard));
    Environment {
        ports_taken: others.filter_map(|other| port(other)?.try_into().ok()).collect(),
        bounds: world.options.bounds.clone(),
        ..around
    }
}

async fn write_status(
    world: &mut ControllerCache,
    wireguard: &Wireguard,
    status: WireguardStatus,
) -> Result<()> {
    if status != wireguard.status {
        let written = world
            .requests
            .patch_status(wireguard, merge_patch(&json!(wireguard.status), &json!(status)))
            .await?;
        world.wireguards.remember(written, slim);
        world
            .events
            .announce(wireguard, &wireguard.status.conditions, &status.conditions, true)
            .await;
        world.events.announce_move(wireguard, &status.gateway).await;
    }
    Ok(())
}
