//! The metrics that have a series for each peer. The prometheus crate would hold several kilobytes for
//! each peer during a scrape, so their text is made here, a few peers at a time as it is sent.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::model::{NetworkStatus, PeerState, PeerStatus};
use crate::node::Role;

const PEERS_IN_A_CHUNK: usize = 128;

struct Metric {
    name: &'static str,
    kind: &'static str,
    help: &'static str,
    /// The labels and the value of each of the peer's series.
    series: fn(&Row) -> Vec<(String, u64)>,
}

/// The three `wireguard_*` metrics match wireguard-operator's, labels included.
const METRICS: [Metric; 4] = [
    Metric {
        name: "wgnode_peer_drops_total",
        kind: "counter",
        help: "Packets of a known peer that the datapath dropped.",
        series: |row| row.drops.iter().map(|(labels, count)| (labels.clone(), *count)).collect(),
    },
    Metric {
        name: "wireguard_latest_handshake_seconds",
        kind: "gauge",
        help: "Unix time of the last handshake, or 0.",
        series: |row| vec![(row.labels.clone(), row.handshake)],
    },
    Metric {
        name: "wireguard_received_bytes_total",
        kind: "counter",
        help: "Bytes received from the peer.",
        series: |row| vec![(row.labels.clone(), row.received)],
    },
    Metric {
        name: "wireguard_sent_bytes_total",
        kind: "counter",
        help: "Bytes sent to the peer.",
        series: |row| vec![(row.labels.clone(), row.sent)],
    },
];

/// All that a scrape keeps of a peer.
struct Row {
    labels: String,
    handshake: u64,
    received: u64,
    sent: u64,
    /// By their labels.
    drops: BTreeMap<String, u64>,
}

/// The text of the metrics, in pieces.
pub(super) fn text(networks: Vec<NetworkStatus>) -> impl Iterator<Item = String> + Send {
    let rows: Vec<Row> = networks.into_iter().flat_map(rows).collect();
    let chunks = rows.len().div_ceil(PEERS_IN_A_CHUNK);
    let pieces = METRICS.iter().flat_map(move |metric| (0..chunks).map(move |n| (metric, n)));
    let mut described = "";
    pieces.map(move |(Metric { name, kind, help, series }, number)| {
        let mut text = String::new();
        let chunk = rows.iter().skip(number * PEERS_IN_A_CHUNK).take(PEERS_IN_A_CHUNK);
        for (labels, value) in chunk.flat_map(series) {
            if std::mem::replace(&mut described, name) != *name {
                writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}").ok();
            }
            writeln!(text, "{name}{{{labels}}} {value}").ok();
        }
        text
    })
}

fn rows(network: NetworkStatus) -> impl Iterator<Item = Row> {
    let NetworkStatus { name, role, device, peers, .. } = network;
    let id = String::from(name);
    // wireguard-operator's dashboard counts peers by their series, so only one gateway may export a
    // given peer.
    let is_exported = move |peer: &PeerStatus| match role {
        Role::Active => matches!(peer.state, PeerState::Connected | PeerState::Idle),
        Role::Shared => peer.state == PeerState::Connected,
        Role::Standby => false,
    };
    peers.into_iter().filter(is_exported).map(move |peer| {
        let prefixes: Vec<String> = peer.allowed_ips.iter().map(ToString::to_string).collect();
        let drops = peer.drops.iter().map(|(reason, count)| {
            (labels([("network", &id), ("peer_name", &peer.name), ("reason", reason)]), *count)
        });
        Row {
            labels: labels([
                ("allowed_ips", &prefixes.join(",")),
                ("interface", &device),
                ("peer_name", &peer.name),
                ("public_key", peer.public_key.as_deref().unwrap_or_default()),
            ]),
            handshake: peer.last_handshake.map_or(0, |time| time.as_second().unsigned_abs()),
            received: peer.received_bytes,
            sent: peer.sent_bytes,
            drops: drops.collect(),
        }
    })
}

/// Escapes the values as Prometheus's text format asks.
fn labels<const N: usize>(pairs: [(&str, &str); N]) -> String {
    let escaped =
        |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    pairs.map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).join(",")
}
