//! Formats the gateways' answers as text.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::SocketAddr;

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use ipnetwork::IpNetwork;
use jiff::Timestamp;

use crate::failover::status::FailoverStatus;
use crate::inspect::model::*;
use crate::text::{count, list_some};

/// How many devices or prefixes a line names at most.
const MAX_NAMED: usize = 6;

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    indent: &str,
) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    let lines = table.lines().filter(|line| !line.trim().is_empty());
    lines.map(|line| format!("{indent}{}\n", line.trim_end())).collect()
}

/// An enum variant's name in lower case, as in the JSON output.
fn word(variant: impl Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

fn some_of(items: Vec<String>) -> String {
    list_some(&items, MAX_NAMED)
}

/// Formats `number` in the largest of `units` that it reaches. Each is `step` times the one before.
pub(super) fn scaled(number: u64, step: f64, units: [&str; 5]) -> String {
    let power = ((number.max(1) as f64).log(step) as usize).min(units.len() - 1);
    format!(
        "{:.*} {}",
        usize::from(power > 0),
        number as f64 / step.powi(power as i32),
        units[power]
    )
}

fn ago(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s ago"),
        120..7200 => format!("{} min ago", seconds / 60),
        _ => format!("{} h ago", seconds / 3600),
    }
}

/// Leaves the port out for a protocol that has none.
pub(super) fn endpoint(address: SocketAddr, protocol: &str) -> String {
    if ["tcp", "udp"].contains(&protocol) { address.to_string() } else { address.ip().to_string() }
}

fn counts(by_reason: &BTreeMap<String, u64>) -> Option<String> {
    let some: Vec<String> = by_reason
        .iter()
        .filter(|(_, count)| **count > 0)
        .map(|(reason, count)| format!("{count} {reason}"))
        .collect();
    (!some.is_empty()).then(|| some.join(", "))
}

pub fn status(gateways: &[GatewayStatus]) -> String {
    gateways.iter().map(gateway).collect::<Vec<_>>().join("\n")
}

fn gateway(status: &GatewayStatus) -> String {
    let GatewayStatus { node, version, kernel, packets, .. } = status;
    let mut text = format!("Gateway {node}: wgnode {version}, Linux {kernel}\n");
    if !status.listed {
        text += "  The resources have not been listed yet, and the kernel serves what it had.\n";
    }
    let mut devices: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    status.programs.iter().for_each(|program| {
        devices.entry(&program.state).or_default().push(program.device.clone())
    });
    for (state, mut names) in devices {
        names.dedup();
        text += &format!("  Programs  {state}: {}\n", some_of(names));
    }
    let tables: Vec<String> = status
        .nat
        .iter()
        .map(|table| {
            format!(
                "{} of {} {} flows",
                table.flows,
                table.capacity,
                table.family.replace("ip", "IP")
            )
        })
        .collect();
    let all = packets.direct + packets.kernel;
    text += &format!(
        "  NAT       {}\n  Packets   {all}, {}% direct\n",
        tables.join(", "),
        100 * packets.direct / all.max(1)
    );
    text += &format!("  Drops     {}\n", counts(&status.drops).as_deref().unwrap_or("none"));
    text.extend(status.failover.iter().map(failover));
    text + &status.networks.iter().map(network).collect::<String>()
}

fn failover(status: &FailoverStatus) -> String {
    let others =
        status.gateways.iter().map(|other| format!("{} ({})", other.node, word(other.heartbeats)));
    let addresses = status.networks.iter().flat_map(|network| &network.addresses);
    let lines = [
        ("Hears", status.error.clone().unwrap_or_else(|| some_of(others.collect()))),
        ("Floating", some_of(addresses.map(ToString::to_string).collect())),
    ];
    let lines = lines.into_iter().filter(|(_, text)| !text.is_empty());
    lines.map(|(label, text)| format!("  {label:9} {text}\n")).collect()
}

fn network(status: &NetworkStatus) -> String {
    let NetworkStatus { name, role, device, listen_port, .. } = status;
    let pools = some_of(status.pools.iter().map(ToString::to_string).collect());
    let mut text = match status.implementation {
        Some(kind) => format!(
            "\nWireguard {name}: {}, {kind} WireGuard on {device}, UDP {listen_port}, {pools}\n",
            word(role)
        ),
        None => format!("\nWireguard {name}: not served\n"),
    };
    let notes = [
        ("Alias", status.alias.map(|alias| alias.to_string())),
        ("Error", status.error.clone()),
        ("Warning", status.warning.clone()),
    ];
    let notes =
        notes.into_iter().chain(status.drift.iter().map(|drift| ("Differs", Some(drift.clone()))));
    text.extend(notes.filter_map(|(label, note)| Some(format!("  {label:9} {}\n", note?))));

    let traffic = |bytes, rate: Option<u64>| match rate {
        Some(rate) => scaled(rate, 1000.0, ["b/s", "kb/s", "Mb/s", "Gb/s", "Tb/s"]),
        None => scaled(bytes, 1024.0, ["B", "KiB", "MiB", "GiB", "TiB"]),
    };
    let prefix = |prefix: &IpNetwork| {
        if *prefix == prefix.ip().into() { prefix.ip().to_string() } else { prefix.to_string() }
    };
    let rows = status.peers.iter().map(|peer| {
        [
            peer.name.clone(),
            word(peer.state),
            or_dash(
                Some(some_of(peer.allowed_ips.iter().map(prefix).collect()))
                    .filter(|text| !text.is_empty()),
            ),
            or_dash(peer.endpoint),
            peer.last_handshake.map_or(no_handshake(peer.state).to_owned(), |time| {
                ago(Timestamp::now().duration_since(time).as_secs().max(0).unsigned_abs())
            }),
            traffic(peer.received_bytes, peer.received_bits_per_second),
            traffic(peer.sent_bytes, peer.sent_bits_per_second),
            or_dash(counts(&peer.drops)),
        ]
    });
    text += &table(
        ["PEER", "STATE", "ADDRESSES", "ENDPOINT", "HANDSHAKE", "RECEIVED", "SENT", "DROPS"],
        rows,
        "  ",
    );
    text + &status
        .peers
        .iter()
        .filter_map(|peer| Some(format!("  {}: {}\n", peer.name, peer.message.as_ref()?)))
        .collect::<String>()
}

pub fn flows(flows: &[Flow]) -> String {
    let rows = flows.iter().map(
        |Flow { peer, protocol, source, destination, translated, state, idle_seconds, direct }| {
            let [source, destination, translated] =
                [source, destination, translated].map(|address| endpoint(*address, protocol));
            let path = if *direct { "direct" } else { "kernel" }.to_owned();
            [
                peer.to_string(),
                protocol.clone(),
                source,
                destination,
                translated,
                word(state),
                format!("{idle_seconds} s"),
                path,
            ]
        },
    );
    match flows {
        [] => "no flows\n".to_owned(),
        _ => table(
            ["PEER", "PROTOCOL", "SOURCE", "DESTINATION", "TRANSLATED", "STATE", "IDLE", "PATH"],
            rows,
            "",
        ),
    }
}

fn packet(Drops { protocol, source, destination, .. }: &Drops) -> String {
    format!("{protocol} {} > {}", endpoint(*source, protocol), endpoint(*destination, protocol))
}

pub fn drops(all: &[Drops]) -> String {
    let rows = all.iter().map(|drops| {
        [
            drops.node.clone(),
            or_dash(drops.peer.as_ref()),
            drops.reason.clone(),
            drops.count.to_string(),
            ago(drops.seconds_ago),
            packet(drops),
        ]
    });
    match all {
        [] => "no drops\n".to_owned(),
        _ => table(["NODE", "PEER", "REASON", "COUNT", "LAST", "LAST PACKET"], rows, ""),
    }
}

pub fn drop_line(drops: &Drops) -> String {
    let (time, peer) = (Timestamp::now().strftime("%H:%M:%S"), or_dash(drops.peer.as_ref()));
    format!(
        "{time}  {peer}  {} x{}  {}: {}",
        drops.reason,
        drops.count,
        packet(drops),
        drops.meaning
    )
}

pub fn trace(trace: &Trace) -> String {
    let Trace { peer, protocol, destination, node, verdict, .. } = trace;
    let steps = trace.steps.iter().map(|step| [step.stage.clone(), step.detail.clone()]);
    format!(
        "{protocol} from {peer} to {}, on {node}: {}\n{}",
        endpoint(*destination, protocol),
        word(verdict),
        table(["", ""], steps, "  ")
    )
}

pub fn findings(all: &[Finding]) -> String {
    let mut text = String::new();
    for group in all.chunk_by(|a, b| a.subject == b.subject) {
        let rows = group.iter().map(|Finding { level, check, cause, fix, .. }| {
            let level = if *level == Level::Ok { word(level) } else { word(level).to_uppercase() };
            [
                level,
                check.clone(),
                fix.as_ref().map_or(cause.clone(), |fix| format!("{cause}\nfix: {fix}")),
            ]
        });
        text += &format!("{}\n{}\n", group[0].subject, table(["", "", ""], rows, "  "));
    }
    let of = |level| all.iter().filter(|finding| finding.level == level).count();
    text + &format!("{} broken, {}\n", of(Level::Broken), count(of(Level::Warning), "warning"))
}

/// A peer that is off the device has lost the record of its handshakes there.
fn no_handshake(state: PeerState) -> &'static str {
    if matches!(state, PeerState::Connected | PeerState::Idle) { "never" } else { "-" }
}

#[cfg(test)]
mod tests {
    use wgnode_abi::Counter;

    use super::*;
    use crate::inspect::{Checks, fixtures};

    #[test]
    fn status_shows_the_node_and_then_each_network_with_its_notes_and_peers() {
        let mut gateway = fixtures::healthy_status();
        gateway.packets = Packets { direct: 3, kernel: 1 };
        gateway.drops = [("policy".to_owned(), 2), ("malformed".to_owned(), 0)].into();
        let network = &mut gateway.networks[0];
        (network.device, network.drift) = ("wgn0".to_owned(), vec!["a route".to_owned()]);
        let alice = &mut network.peers[0];
        alice.allowed_ips.push("172.30.0.0/24".parse().unwrap());
        (alice.last_handshake, alice.received_bytes) = (None, 1536);
        alice.sent_bits_per_second = Some(2_500_000);
        let expected = "\
Gateway node-1: wgnode 1.2.3, Linux 6.12.0
  NAT       3 of 1000 IPv4 flows
  Packets   4, 75% direct
  Drops     2 policy

Wireguard default/vpn: active, kernel WireGuard on wgn0, UDP 51820, 10.8.0.0/24
  Differs   a route
  PEER   STATE      ADDRESSES                ENDPOINT  HANDSHAKE  RECEIVED  SENT      DROPS
  alice  connected  10.8.0.2, 172.30.0.0/24  -         never      1.5 KiB   2.5 Mb/s  -
";
        assert_eq!(status(&[gateway]), expected);
    }

    #[test]
    fn findings_are_grouped_by_subject_with_each_fix_below_its_cause() {
        let mut checks = Checks::default();
        checks.about("node one".to_owned()).ok("kernel", "Linux 6.12");
        checks.broken("firewall", "it drops", "open it");
        checks.about("node two".to_owned()).warning("mtu", "too large", "lower it");
        let expected = "\
node one
  ok      kernel    Linux 6.12
  BROKEN  firewall  it drops
                    fix: open it

node two
  WARNING  mtu  too large
                fix: lower it

1 broken, 1 warning
";
        assert_eq!(findings(&checks.findings), expected);
    }

    #[test]
    fn a_dropped_packet_has_ports_only_if_its_protocol_does() {
        let udp = fixtures::drops(Counter::Policy, "192.0.2.2:7");
        assert_eq!(packet(&udp), "udp 10.8.0.2:4000 > 192.0.2.2:7");
        let icmp = Drops { protocol: "icmp".to_owned(), ..udp };
        assert_eq!(packet(&icmp), "icmp 10.8.0.2 > 192.0.2.2");
    }
}
