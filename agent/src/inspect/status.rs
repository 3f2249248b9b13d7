//! `status`: the resources beside what the kernel has.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use jiff::Timestamp;
use wgnode_abi::{Counter, V4, V6};
use wgnode_core::desired::{Absence, Member, Network, device_name};
use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::keys::PublicKey;

use super::model::*;
use super::{Inspection, PeerName, system};
use crate::node::datapath::{HasMaps, HookState, Maps};
use crate::node::wireguard::Sessions;
use crate::node::{BoundNetwork, NetworkReport};

/// WireGuard gives a session up after this long without a handshake.
const SESSION: Duration = Duration::from_secs(180);

type DropCounts = HashMap<u64, BTreeMap<String, u64>>;

pub(super) async fn status(
    inspection: &Inspection,
    peer: Option<&PeerName>,
) -> Result<GatewayStatus> {
    let maps = &inspection.snapshot.maps;
    let only = peer.map(|peer| inspection.find(peer)).transpose()?;
    let mut drops = DropCounts::new();
    for (key, record) in maps.drops()? {
        let reason =
            Counter::ALL.get(key.reason as usize).map_or("unknown", |reason| reason.name());
        drops.entry(key.peer).or_default().insert(reason.to_owned(), record.count);
    }
    let mut networks = Vec::new();
    for (network, bound) in inspection
        .networks()
        .filter(|(network, _)| only.is_none_or(|only| only.network.id == network.id))
    {
        let mut status = network_status(inspection, network, bound, &mut drops).await;
        status.peers.retain(|peer| only.is_none_or(|only| only.name == peer.name));
        networks.push(status);
    }
    networks.sort_by(|a, b| a.name.cmp(&b.name));

    let programs = inspection.snapshot.hooks.iter().filter_map(|((device, program), state)| {
        let state = match state {
            HookState::First | HookState::Repaired(_) => "attached",
            HookState::Behind => "behind another filter",
            HookState::Failed(_) => "not attached",
        };
        Some(ProgramStatus {
            device: inspection.topology.link(*device)?.name.clone(),
            program: program.name().to_owned(),
            state: state.to_owned(),
        })
    });
    let reasons = Counter::ALL.iter().filter(|counter| counter.is_drop());
    Ok(GatewayStatus {
        node: inspection.node.clone(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        kernel: system::kernel_release(),
        listed: inspection.snapshot.desired.is_some(),
        networks,
        programs: programs.collect(),
        nat: vec![table_use::<V4>(maps)?, table_use::<V6>(maps)?],
        packets: Packets {
            direct: maps.count(Counter::Direct),
            kernel: maps.count(Counter::Kernel),
        },
        drops: reasons.map(|reason| (reason.name().to_owned(), maps.count(*reason))).collect(),
    })
}

fn table_use<A: HasMaps>(maps: &Maps) -> Result<TableUse> {
    let mut flows = 0;
    A::maps(maps).for_each_flow(|_, _| flows += 1)?;
    Ok(TableUse { family: format!("ipv{}", A::VERSION), flows, capacity: A::maps(maps).capacity() })
}

async fn network_status(
    inspection: &Inspection,
    network: &Network,
    bound: Option<&BoundNetwork>,
    drops: &mut DropCounts,
) -> NetworkStatus {
    let snapshot = &inspection.snapshot;
    let report = snapshot.report.get(&network.id).cloned().unwrap_or_default();
    let (drift, sessions) = match snapshot.devices.get(&network.id) {
        Some(device) => match device.read().await {
            Ok((state, sessions)) => (drift(inspection, network, bound, &report, &state), sessions),
            Err(error) => (vec![format!("{error:#}")], Sessions::new()),
        },
        None => Default::default(),
    };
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
            _ if session.handshake.is_some_and(|time| SystemTime::now() < time + SESSION) => {
                (PeerState::Connected, None)
            }
            _ => (PeerState::Idle, None),
        };
        PeerStatus {
            name: name.clone(),
            state,
            message,
            public_key: member.map(|member| member.public_key.to_string()),
            allowed_ips: member.into_iter().flat_map(Member::prefixes).collect(),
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
    NetworkStatus {
        name: network.id.clone(),
        role: snapshot
            .desired
            .as_ref()
            .and_then(|desired| desired.roles.get(&network.id))
            .copied()
            .unwrap_or_default(),
        device: device_name(&network.id),
        implementation: report.implementation,
        listen_port: network.listen_port(),
        pools: network.settings.pools.iter().map(|pool| pool.prefix()).collect(),
        alias: bound.and_then(|bound| Some(bound.admitted.alias?.range.prefix())),
        peers: peers.collect(),
        error: report.error,
        warning: report.warning,
        drift,
    }
}

fn drift(
    inspection: &Inspection,
    network: &Network,
    bound: Option<&BoundNetwork>,
    report: &NetworkReport,
    state: &DeviceState,
) -> Vec<String> {
    let diff = DeviceDiff::between(state, &state.serving(network, network.members()));
    let names: HashMap<PublicKey, &str> =
        network.members().map(|member| (member.public_key, member.name.as_str())).collect();
    let mut drift = Vec::new();
    drift.extend(diff.private_key.map(|_| "the device has another server key".to_owned()));
    drift.extend(
        diff.listen_port
            .map(|port| format!("the device listens on port {}, not {port}", state.listen_port)),
    );
    drift.extend(
        diff.removed.iter().map(|key| format!("the device has the key {key}, which is no peer's")),
    );
    drift.extend(diff.written.iter().map(|change| {
        let name = names.get(&change.public_key).copied().unwrap_or_default();
        format!(
            "{name} {}",
            if change.is_new { "is not on the device" } else { "has other settings on the device" }
        )
    }));

    let Some(BoundNetwork { admitted, device, .. }) = bound else { return drift };
    let (maps, routes) = (&inspection.snapshot.maps, inspection.topology.routes_on(*device));
    let routed: std::collections::HashSet<_> = routes.map(|route| route.destination).collect();
    let prefixes =
        admitted.ranges.iter().map(|range| range.prefix()).chain(admitted.routes.iter().copied());
    drift.extend(
        prefixes
            .filter(|prefix| !routed.contains(prefix))
            .map(|prefix| format!("the route to {prefix} is missing")),
    );
    for member in network.members().filter(|member| !report.refused.contains_key(&member.name)) {
        let on_node = member
            .addresses
            .iter()
            .map(|address| admitted.alias.map_or(*address, |alias| alias.on_node(*address)));
        if on_node.into_iter().any(|address| holder(maps, address) != Some(network.id_of(member))) {
            drift.push(format!("{} is not in the datapath's maps", member.name));
        }
    }
    drift
}

fn holder(maps: &Maps, address: IpAddr) -> Option<u64> {
    match address {
        IpAddr::V4(address) => V4::maps(maps).peer_at(V4::new(address)).map(|peer| peer.id),
        IpAddr::V6(address) => V6::maps(maps).peer_at(V6::new(address)).map(|peer| peer.id),
    }
}
