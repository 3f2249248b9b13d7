//! `status`: the desired state beside what the kernel has.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::time::SystemTime;

use anyhow::Result;
use jiff::Timestamp;
use wgnode_abi::{Counter, V4, V6};
use wgnode_core::desired::{Absence, Member, Network, device_name};
use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::keys::PublicKey;

use super::inspection::Inspection;
use super::model::{
    GatewayStatus, NetworkStatus, Packets, PeerState, PeerStatus, ProgramStatus, TableUse,
};
use super::view::{NodeView, Peer};
use super::{history, system};
use crate::node::BoundNetwork;
use crate::node::datapath::{HasMaps, HookState, Maps};
use crate::node::wireguard::{SESSION_LIFETIME, Sessions};

/// Dropped packets by peer id, and then by reason.
type DropCounts = HashMap<u64, BTreeMap<String, u64>>;

/// With `only`, the answer has just that peer and its network.
pub(super) async fn read(inspection: &Inspection, only: Option<Peer<'_>>) -> Result<GatewayStatus> {
    gather(inspection, only, Purpose::Status).await
}

/// Spares the time and the memory that comparing every peer with the kernel takes.
pub(super) async fn without_drift(inspection: &Inspection) -> Result<GatewayStatus> {
    gather(inspection, None, Purpose::Metrics).await
}

/// Only the peers that have had a handshake.
pub(super) async fn sessions(inspection: &Inspection) -> Result<GatewayStatus> {
    let mut status = gather(inspection, None, Purpose::Sessions).await?;
    for network in &mut status.networks {
        network.peers.retain(|peer| peer.last_handshake.is_some());
    }
    Ok(status)
}

#[derive(PartialEq)]
enum Purpose {
    Status,
    Metrics,
    Sessions,
}

async fn gather(
    inspection: &Inspection,
    only: Option<Peer<'_>>,
    purpose: Purpose,
) -> Result<GatewayStatus> {
    let Inspection { view, maps, devices, .. } = inspection;
    let mut drops = DropCounts::new();
    for (key, record) in maps.drops()? {
        let reason =
            Counter::ALL.get(key.reason as usize).map_or("unknown", |reason| reason.name());
        drops.entry(key.peer).or_default().insert(reason.to_owned(), record.count);
    }

    let mut networks = Vec::new();
    for (network, bound) in view.networks() {
        if only.is_some_and(|only| only.network.id != network.id) {
            continue;
        }
        let read_at = SystemTime::now();
        let (drift, sessions) = match devices.get(&network.id) {
            Some(device) => match device.read().await {
                Ok((_, sessions)) if purpose != Purpose::Status => (Vec::new(), sessions),
                Ok((state, sessions)) => {
                    let mut drift = device_drift(network, &state);
                    if let Some(bound) = bound {
                        drift.extend(node_drift(view, bound, |ip| peer_id_at(maps, ip)));
                    }
                    (drift, sessions)
                }
                Err(error) => (vec![format!("{error:#}")], Sessions::new()),
            },
            None => Default::default(),
        };
        // A connection that the portal has shown must be in the history, however short it is.
        if purpose == Purpose::Sessions && drift.is_empty() && bound.is_some() {
            inspection.history.note_sessions(network, read_at, |key| sessions.get(key)?.seen());
        }
        let mut status = network_status(view, network, &sessions, &mut drops, SystemTime::now());
        status.drift = drift;
        status.peers.retain(|peer| only.is_none_or(|only| only.name == peer.name));
        networks.push(status);
    }
    networks.sort_by(|a, b| a.name.cmp(&b.name));

    let reasons = Counter::ALL.iter().filter(|counter| counter.is_drop());
    Ok(GatewayStatus {
        node: view.node.clone(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        kernel: system::kernel_release(),
        listed: view.desired.is_some(),
        networks,
        programs: programs(view),
        nat: vec![table_use::<V4>(maps)?, table_use::<V6>(maps)?],
        packets: Packets {
            direct: maps.count(Counter::Direct),
            kernel: maps.count(Counter::Kernel),
        },
        drops: reasons.map(|reason| (reason.name().to_owned(), maps.count(*reason))).collect(),
        failover: inspection.failover.clone(),
        history: history::gaps(inspection),
    })
}

fn table_use<A: HasMaps>(maps: &Maps) -> Result<TableUse> {
    let mut flows = 0;
    A::maps(maps).for_each_flow(|_, _| flows += 1)?;
    Ok(TableUse { family: format!("ipv{}", A::VERSION), flows, capacity: A::maps(maps).capacity() })
}

fn peer_id_at(maps: &Maps, address: IpAddr) -> Option<u64> {
    match address {
        IpAddr::V4(address) => V4::maps(maps).peer_at(V4::new(address)).map(|peer| peer.id),
        IpAddr::V6(address) => V6::maps(maps).peer_at(V6::new(address)).map(|peer| peer.id),
    }
}

fn programs(view: &NodeView) -> Vec<ProgramStatus> {
    let programs = view.hooks.iter().filter_map(|((device, program), state)| {
        let state = match state {
            HookState::First | HookState::Repaired(_) => "attached",
            HookState::Behind => "behind another filter",
            HookState::Failed(_) => "not attached",
        };
        Some(ProgramStatus {
            device: view.topology.link(*device)?.name.clone(),
            program: program.name().to_owned(),
            state: state.to_owned(),
        })
    });
    programs.collect()
}

/// Everything but `drift`. The counts of this network's peers are moved out of `drops`.
pub(super) fn network_status(
    view: &NodeView,
    network: &Network,
    sessions: &Sessions,
    drops: &mut DropCounts,
    now: SystemTime,
) -> NetworkStatus {
    let report = view.report.get(&network.id).cloned().unwrap_or_default();
    let peers = network.peers.iter().map(|(name, entry)| {
        let member = entry.as_deref().ok();
        let session =
            member.and_then(|member| sessions.get(&member.public_key)).copied().unwrap_or_default();
        let (state, message) = match (entry, report.refused.get(name)) {
            (Err(Absence::Disabled), _) => (PeerState::Disabled, None),
            (Err(absence @ Absence::Expired(_)), _) => {
                (PeerState::Expired, Some(absence.to_string()))
            }
            (Err(Absence::Refused(cause)), _) | (_, Some(cause)) => {
                (PeerState::Refused, Some(cause.clone()))
            }
            _ if session.handshake.is_some_and(|time| now < time + SESSION_LIFETIME) => {
                (PeerState::Connected, None)
            }
            _ => (PeerState::Idle, None),
        };
        PeerStatus {
            name: name.clone(),
            owner: member.map(|member| member.owner.clone()).filter(|owner| !owner.is_empty()),
            state,
            message,
            public_key: member.map(|member| member.public_key.to_string()),
            allowed_ips: member.into_iter().flat_map(Member::prefixes).collect(),
            // A dual-stack socket reports an IPv4 client as an IPv4-mapped address.
            endpoint: session
                .endpoint
                .map(|endpoint| (endpoint.ip().to_canonical(), endpoint.port()).into()),
            last_handshake: session.handshake.and_then(|time| Timestamp::try_from(time).ok()),
            received_bytes: session.received,
            sent_bytes: session.sent,
            received_bits_per_second: None,
            sent_bits_per_second: None,
            drops: member
                .and_then(|member| drops.remove(&network.id_of(member)))
                .unwrap_or_default(),
        }
    });
    let role = view.desired.as_ref().and_then(|desired| desired.roles.get(&network.id));
    let alias = view.bound.get(&network.id).and_then(|bound| bound.admitted.alias);
    NetworkStatus {
        name: network.id.clone(),
        role: role.copied().unwrap_or_default(),
        device: device_name(&network.id),
        implementation: report.implementation,
        listen_port: network.listen_port(),
        pools: network.settings.pools.iter().map(|pool| pool.prefix()).collect(),
        alias: alias.map(|alias| alias.range.prefix()),
        peers: peers.collect(),
        error: report.error,
        warning: report.warning,
        drift: Vec::new(),
    }
}

/// How the WireGuard device differs from the network.
fn device_drift(network: &Network, state: &DeviceState) -> Vec<String> {
    let diff = DeviceDiff::between(state, &state.serving(network, network.members()));
    let names: HashMap<PublicKey, &str> =
        network.members().map(|member| (member.public_key, member.name.as_str())).collect();
    let mut drift = Vec::new();
    if diff.private_key.is_some() {
        drift.push("the device has another server key".to_owned());
    }
    if let Some(port) = diff.listen_port {
        drift.push(format!("the device listens on port {}, not {port}", state.listen_port));
    }
    for key in &diff.removed {
        drift.push(format!("the device has the key {key}, which is no peer's"));
    }
    for change in &diff.written {
        let name = names.get(&change.public_key).copied().unwrap_or_default();
        drift.push(match change.is_new {
            true => format!("{name} is not on the device"),
            false => format!("{name} has other settings on the device"),
        });
    }
    drift
}

/// The routes and the map entries that the network should have, and lacks.
fn node_drift(
    view: &NodeView,
    bound: &BoundNetwork,
    peer_id_at: impl Fn(IpAddr) -> Option<u64>,
) -> Vec<String> {
    let (admitted, network) = (&bound.admitted, &bound.admitted.network);
    let routed: HashSet<_> =
        view.topology.routes_on(bound.device).map(|route| route.destination).collect();
    let mut drift: Vec<String> = bound
        .routed_prefixes()
        .filter(|prefix| !routed.contains(prefix))
        .map(|prefix| format!("the route to {prefix} is missing"))
        .collect();

    let report = view.report.get(&network.id);
    let on_node = |address: &IpAddr| admitted.alias.map_or(*address, |own| own.on_node(*address));
    for member in network.members() {
        let is_refused = report.is_some_and(|report| report.refused.contains_key(&member.name));
        let is_missing = |address| peer_id_at(address) != Some(network.id_of(member));
        if !is_refused && member.addresses.iter().map(on_node).any(is_missing) {
            drift.push(format!("{} is not in the datapath's maps", member.name));
        }
    }
    drift
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;
    use wgnode_core::diff::DevicePeer;

    use super::*;
    use crate::inspect::fixtures::{self, alice, ip, now};
    use crate::node::wireguard::Session;

    fn status_of_alice(view: &NodeView, session: Session) -> PeerStatus {
        let sessions = Sessions::from([(fixtures::ALICE_KEY, session)]);
        let network = alice(view).network;
        network_status(view, network, &sessions, &mut DropCounts::new(), now().into())
            .peers
            .remove(0)
    }

    #[test]
    fn a_peer_is_connected_for_as_long_as_wireguard_keeps_its_session() {
        let view = fixtures::view(json!({}), json!({}));
        for (age, state) in [
            (Some(179), PeerState::Connected),
            (Some(180), PeerState::Idle),
            (None, PeerState::Idle),
        ] {
            let handshake = age.map(|age| SystemTime::from(now()) - Duration::from_secs(age));
            let session = Session { handshake, ..Session::default() };
            assert_eq!(status_of_alice(&view, session).state, state, "{age:?}");
        }
    }

    #[test]
    fn a_peer_that_the_node_refuses_is_not_connected_whatever_its_session() {
        let mut view = fixtures::view(json!({}), json!({}));
        fixtures::report(&mut view).refused.insert("alice".into(), "too many rules".into());
        let session = Session { handshake: Some(now().into()), ..Session::default() };
        let PeerStatus { state, message, .. } = status_of_alice(&view, session);
        assert_eq!((state, message.as_deref()), (PeerState::Refused, Some("too many rules")));
    }

    #[test]
    fn an_ipv4_client_of_a_dual_stack_socket_is_shown_with_its_ipv4_address() {
        let endpoint = "[::ffff:198.51.100.2]:4000".parse().ok();
        let view = fixtures::view(json!({}), json!({}));
        let status = status_of_alice(&view, Session { endpoint, ..Session::default() });
        assert_eq!(status.endpoint, "198.51.100.2:4000".parse().ok());
    }

    #[test]
    fn each_difference_of_the_device_is_named() {
        let view = fixtures::view(json!({}), json!({}));
        let network = alice(&view).network;
        let mut state = DeviceState::default().serving(network, network.members());
        assert_eq!(device_drift(network, &state), [""; 0]);

        let stranger = PublicKey([9; 32]);
        state.listen_port = 1;
        state.peers =
            [stranger, fixtures::ALICE_KEY].map(|key| (key, DevicePeer::default())).into();
        assert_eq!(
            device_drift(network, &state),
            [
                "the device listens on port 1, not 51820",
                &format!("the device has the key {stranger}, which is no peer's"),
                "alice has other settings on the device",
            ]
        );
        state.peers.clear();
        assert_eq!(device_drift(network, &state)[1], "alice is not on the device");
    }

    #[test]
    fn routes_and_map_entries_are_looked_for_under_the_alias() {
        let mut view = fixtures::view(json!({}), json!({}));
        let drift = |view: &NodeView| {
            let id = fixtures::map_id(view);
            node_drift(view, alice(view).bound.unwrap(), |at| (at == ip("10.8.0.2")).then_some(id))
        };
        assert_eq!(drift(&view), [""; 0]);
        fixtures::give_alias(&mut view);
        assert_eq!(
            drift(&view),
            ["the route to 250.0.0.0/24 is missing", "alice is not in the datapath's maps"]
        );
        fixtures::report(&mut view).refused.insert("alice".into(), "too many rules".into());
        assert_eq!(drift(&view).len(), 1, "a refused peer is not expected in the maps");
    }
}
