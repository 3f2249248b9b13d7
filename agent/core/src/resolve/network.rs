//! A network's key, listen port and endpoint.

use wgnode_api::{NetworkRecord, Problem, WireguardPeer};

use super::model::{Environment, Input, Outcome, Verdict};
use super::warnings;
use crate::fields::{self, Host};
use crate::keys::{PRIVATE_KEY, PUBLIC_KEY, PublicKey, SecretKey};
use crate::settings::{DEFAULT_PORT, NetworkSettings};

/// The DNS server in client configs when there is no cluster DNS, as in wireguard-operator.
const PUBLIC_DNS: &str = "1.1.1.1";

/// The network that its peers are resolved against.
pub(super) struct Accepted<'a> {
    pub settings: NetworkSettings,
    pub public_key: PublicKey,
    /// `None` when both the Secret and the gateways' copy are lost.
    pub private_key: Option<&'a SecretKey>,
}

pub(super) fn resolve<'a>(input: &Input<'a>) -> (Outcome<NetworkRecord>, Option<Accepted<'a>>) {
    let wireguard = input.wireguard;
    let before = wireguard.status.accepted.as_ref();
    let last_good = before.and_then(|record| NetworkSettings::from_record(record).ok());
    let mut outcome = Outcome {
        verdict: Verdict::Accepted,
        record: before.cloned(),
        degraded: None,
        warnings: Vec::new(),
    };

    let wanted = match &wireguard.fault {
        Some(fault) => Err(fault.clone()),
        None => NetworkSettings::parse(&wireguard.spec),
    };
    let namespace = wireguard.id().namespace;
    let mut settings = match wanted
        .and_then(|wanted| permitted(&wanted, input).map(|()| wanted))
        .and_then(|wanted| spares_peers(&wanted, last_good.as_ref(), input).map(|()| wanted))
        .and_then(|wanted| complete(wanted, last_good.as_ref(), &input.surroundings, &namespace))
    {
        Ok(settings) => settings,
        Err(problem) => {
            outcome.verdict = Verdict::Refused(problem);
            let Some(last_good) = last_good else { return (outcome, None) };
            last_good
        }
    };

    settings.policies = input.surroundings.policies.clone();

    let (public_key, private_key) = match server_key(input) {
        ServerKey::Found(key) => (key.public_key(), Some(key)),
        ServerKey::Lost { public_key, copy, problem } => {
            outcome.degraded = Some(problem);
            (public_key, copy)
        }
        ServerKey::Unavailable(verdict) => return (Outcome { verdict, ..outcome }, None),
    };
    outcome.record = Some(settings.record(public_key));
    outcome.warnings =
        warnings::of_config(&settings, settings.dns.as_ref(), settings.allowed_ips.as_ref());
    (outcome, Some(Accepted { settings, public_key, private_key }))
}

fn permitted(settings: &NetworkSettings, input: &Input<'_>) -> Result<(), Problem> {
    let bounds = &input.surroundings.bounds;
    bounds.check_namespace(&input.wireguard.id().namespace)?;
    bounds.check_pools(&settings.pools)?;
    bounds.check_floating(&settings.floating)?;
    let taken = &input.surroundings.addresses_taken;
    settings.floating.check(|address| Some(format!("{address} is {}", taken.get(&address)?)))?;
    let was_active_active =
        input.wireguard.status.accepted.as_ref().is_some_and(|record| record.active_active);
    let is_site = |peer: &&&WireguardPeer| {
        let has_routes = !(peer.spec.routes.is_empty() && peer.spec.routes_v6.is_empty());
        peer.status.accepted.as_ref().is_some_and(|record| {
            has_routes && !record.routes.is_empty()
                || !peer.spec.endpoint.is_empty() && record.listen_port.is_some()
        })
    };
    match input.peers.iter().find(is_site).filter(|_| settings.active_active && !was_active_active)
    {
        Some(site) => {
            let cause =
                format!("ActiveActive would cut off the site of WireguardPeer {}", site.name());
            Err(Problem::new("spec.gatewayMode", cause))
        }
        None => Ok(()),
    }
}

/// Within a pool that stays, the gateway may not move to an address that a peer holds.
fn spares_peers(
    settings: &NetworkSettings,
    last_good: Option<&NetworkSettings>,
    input: &Input<'_>,
) -> Result<(), Problem> {
    let Some(before) = last_good else { return Ok(()) };
    for pool in settings.pools.iter().filter(|pool| before.pools.contains(pool)) {
        let gateway = settings.gateway_in(*pool);
        let holds = |peer: &&&WireguardPeer| {
            let record = peer.status.accepted.as_ref();
            record.is_some_and(|record| record.addresses.contains(&gateway.to_string()))
        };
        if gateway != before.gateway_in(*pool)
            && let Some(peer) = input.peers.iter().find(holds)
        {
            let cause = format!("{gateway} belongs to WireguardPeer {}", peer.name());
            return Err(Problem::new("spec.gatewayAddress", cause));
        }
    }
    Ok(())
}

/// Fills in what the spec leaves open.
fn complete(
    mut settings: NetworkSettings,
    last_good: Option<&NetworkSettings>,
    environment: &Environment,
    namespace: &str,
) -> Result<NetworkSettings, Problem> {
    const FIELD: &str = "spec.agentListenPort";
    let free = |port: &u16| !environment.ports_taken.contains(port);
    let held = last_good.and_then(|settings| settings.listen_port);
    let listen_port = match settings.listen_port {
        Some(port) if free(&port) => port,
        Some(port) => {
            return Err(Problem::new(FIELD, format!("another Wireguard has port {port}")));
        }
        None => held.into_iter().chain(DEFAULT_PORT..=u16::MAX).find(free).ok_or_else(|| {
            Problem::new(FIELD, format!("every port from {DEFAULT_PORT} up is taken"))
        })?,
    };
    settings.listen_port = Some(listen_port);
    if let Some(tunnel) = &mut settings.tunnel {
        let external = settings.endpoint_port.filter(|_| !tunnel.dual_mode);
        tunnel.port = external.or(environment.tunnel_port).unwrap_or(tunnel.port);
    }
    // A WebSocket tunnel's pod is behind the Service, and a config has one host for both.
    if let (None, None, Some(floating)) =
        (&settings.endpoint_host, settings.tunnel, settings.floating.clients.first())
    {
        settings.endpoint_host = Some(Host::Address(*floating));
        settings.endpoint_port.get_or_insert(listen_port);
    }
    settings.endpoint_port =
        settings.endpoint_port.or(environment.endpoint_port).or(Some(listen_port));
    // A load balancer's address can vanish from the Service for a moment. Falling back on the last
    // good host keeps the client configs unchanged.
    settings.endpoint_host = (settings.endpoint_host.take())
        .or_else(|| environment.endpoint_host.clone())
        .or_else(|| {
            let NetworkSettings { endpoint_host, floating, .. } = last_good?;
            let was_floating = |host: &Host| host.address() == floating.clients.first().copied();
            endpoint_host.clone().filter(|host| floating.clients.is_empty() || !was_floating(host))
        });

    if settings.dns.is_none() {
        let server =
            environment.cluster_dns.map_or(PUBLIC_DNS.to_owned(), |server| server.to_string());
        settings.dns = fields::hosts(&server).ok();
        if environment.cluster_dns.is_some() && settings.search_domains.is_none() {
            settings.search_domains = fields::hosts(&format!("{namespace}.svc.cluster.local")).ok();
        }
    }
    Ok(settings)
}

enum ServerKey<'a> {
    Found(&'a SecretKey),
    Lost { public_key: PublicKey, copy: Option<&'a SecretKey>, problem: Problem },
    Unavailable(Verdict),
}

fn server_key<'a>(input: &Input<'a>) -> ServerKey<'a> {
    let wireguard = input.wireguard;
    let name = wireguard.name();
    let secret = (input.secrets)(name);
    let damage = match secret.and_then(|secret| secret.get(PRIVATE_KEY)) {
        Some(Ok(key)) => return ServerKey::Found(key),
        Some(Err(error)) => Some(error),
        None => None,
    };
    let field = format!("Secret {name}, entry {PRIVATE_KEY}");
    // wireguard-operator left the public key in `uniqueIdentifier`.
    let status = &wireguard.status;
    let known = status.accepted.as_ref().map_or(&status.unique_identifier, |r| &r.public_key);
    match (known.parse::<PublicKey>(), damage) {
        (Ok(public_key), _) => {
            let state = damage.map_or("missing".to_owned(), |error| error.to_string());
            let cause = format!("{state}; restore it, since a new key would lock out every client");
            let copy = input.gateway_keys.map(|keys| &keys.private_key);
            let copy = copy.filter(|key| key.public_key() == public_key);
            ServerKey::Lost { public_key, copy, problem: Problem::new(field, cause) }
        }
        (Err(_), Some(error)) => {
            ServerKey::Unavailable(Verdict::Refused(Problem::new(field, error)))
        }
        (Err(_), None) if secret.is_some_and(|secret| secret.get(PUBLIC_KEY).is_some()) => {
            let cause = "missing, though the Secret has a publicKey; restore it";
            ServerKey::Unavailable(Verdict::Refused(Problem::new(field, cause)))
        }
        (Err(_), None) => ServerKey::Unavailable(Verdict::NeedsKey(name.to_owned())),
    }
}
