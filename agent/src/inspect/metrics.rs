//! A gateway's metrics. They are built from its status for each scrape, so that a removed peer leaves
//! no series behind and nothing is held between scrapes.

use prometheus::core::Collector;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, Result};

use super::model::{GatewayStatus, HistoryGaps, PeerState};
use super::peer_metrics;
use crate::failover::status::Heartbeats;
use crate::telemetry::Metrics;

pub(super) fn of(status: GatewayStatus) -> Result<Metrics> {
    let registry = registry(&status)?;
    Ok(Metrics { registry, text: Box::new(peer_metrics::text(status.networks)) })
}

/// The metrics of the node and of its networks.
fn registry(status: &GatewayStatus) -> Result<Registry> {
    fn registered<C: Collector + Clone + 'static>(
        registry: &Registry,
        metric: Result<C>,
    ) -> Result<C> {
        let metric = metric?;
        registry.register(Box::new(metric.clone())).map(|()| metric)
    }
    let registry = Registry::new();
    let counter = |name: &str, help: &str, labels: &[&str]| {
        registered(&registry, IntCounterVec::new(Opts::new(name, help), labels))
    };
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        registered(&registry, IntGaugeVec::new(Opts::new(name, help), labels))
    };

    let packets = counter(
        "wgnode_packets_total",
        "Peers' packets in both directions, by the path that they took.",
        &["path"],
    )?;
    packets.with_label_values(&["direct"]).inc_by(status.packets.direct);
    packets.with_label_values(&["kernel"]).inc_by(status.packets.kernel);
    let drops = counter("wgnode_drops_total", "Packets that the datapath dropped.", &["reason"])?;
    status
        .drops
        .iter()
        .for_each(|(reason, count)| drops.with_label_values(&[reason]).inc_by(*count));
    let flows = gauge("wgnode_nat_flows", "Flows in the NAT table.", &["family"])?;
    let capacity = gauge("wgnode_nat_capacity_flows", "The size of the NAT table.", &["family"])?;
    for table in &status.nat {
        flows.with_label_values(&[&table.family]).set(table.flows.into());
        capacity.with_label_values(&[&table.family]).set(table.capacity.into());
    }
    let HistoryGaps { dropped_records, unlogged_packets } = status.history;
    for (name, help, count) in [
        (
            "wgnode_history_dropped_records_total",
            "Records that could not be stored.",
            dropped_records,
        ),
        (
            "wgnode_history_unlogged_packets_total",
            "Packets whose flow could not be logged.",
            unlogged_packets,
        ),
    ] {
        counter(name, help, &[])?.with_label_values::<&str>(&[]).inc_by(count);
    }

    let healthy = gauge(
        "wgnode_network_healthy",
        "1 if this gateway serves the network with no error or warning.",
        &["network", "interface", "role"],
    )?;
    let refused = gauge(
        "wgnode_network_refused_peers",
        "Peers of the network that this gateway cannot serve.",
        &["network"],
    )?;
    for network in &status.networks {
        let (id, role) =
            (String::from(network.name.clone()), format!("{:?}", network.role).to_lowercase());
        let is_healthy = network.implementation.is_some()
            && network.error.is_none()
            && network.warning.is_none();
        healthy.with_label_values(&[&id, &network.device, &role]).set(is_healthy.into());
        refused.with_label_values(&[&id]).set(
            network.peers.iter().filter(|peer| peer.state == PeerState::Refused).count() as i64,
        );
    }

    let Some(failover) = &status.failover else { return Ok(registry) };
    let takeovers = counter(
        "wgnode_failover_takeovers_total",
        "Networks that this gateway has claimed from a failed one.",
        &[],
    )?;
    takeovers.with_label_values::<&str>(&[]).inc_by(failover.takeovers);
    let dropped = counter(
        "wgnode_failover_dropped_total",
        "Heartbeats and state that this gateway has refused.",
        &["reason"],
    )?;
    failover
        .dropped
        .iter()
        .for_each(|(reason, count)| dropped.with_label_values(&[reason]).inc_by(*count));
    let heard = gauge(
        "wgnode_failover_gateway_heard",
        "1 if the other gateway's heartbeats arrive.",
        &["gateway"],
    )?;
    for other in &failover.gateways {
        heard
            .with_label_values(&[&other.node])
            .set((other.heartbeats == Heartbeats::Arriving).into());
    }
    let replicated = gauge(
        "wgnode_failover_replicated",
        "On a standby, 1 if it has all of the network's state.",
        &["network"],
    )?;
    for network in failover.networks.iter().filter(|one| one.holder.as_ref() != Some(&status.node))
    {
        replicated.with_label_values(&[&network.name.to_string()]).set(network.replicated.into());
    }
    Ok(registry)
}

#[cfg(test)]
mod tests {
    use prometheus::TextEncoder;

    use super::*;
    use crate::inspect::fixtures::{ALICE_KEY, healthy_status};
    use crate::inspect::model::NetworkStatus;
    use crate::node::Role;

    fn scrape(change: impl FnOnce(&mut NetworkStatus)) -> String {
        let mut status = healthy_status();
        status.networks[0].device = "wgn0".to_owned();
        change(&mut status.networks[0]);
        let Metrics { registry, text } = of(status).unwrap();
        TextEncoder::new().encode_to_string(&registry.gather()).unwrap() + &String::from_iter(text)
    }

    #[test]
    fn a_peers_series_have_the_names_and_labels_of_wireguard_operator() {
        let text = scrape(|network| {
            let alice = &mut network.peers[0];
            alice.allowed_ips.push("fd00:8::2/128".parse().unwrap());
            (alice.sent_bytes, alice.received_bytes) = (11, 22);
            alice.drops.insert("policy".to_owned(), 3);
        });
        let labels = format!(
            r#"allowed_ips="10.8.0.2/32,fd00:8::2/128",interface="wgn0",peer_name="alice",public_key="{ALICE_KEY}""#
        );
        for line in [
            &format!("wireguard_sent_bytes_total{{{labels}}} 11"),
            &format!("wireguard_received_bytes_total{{{labels}}} 22"),
            &format!("wireguard_latest_handshake_seconds{{{labels}}} 1893455990"),
            r#"wgnode_peer_drops_total{network="default/vpn",peer_name="alice",reason="policy"} 3"#,
        ] {
            assert!(text.lines().any(|found| found == line), "{line} in {text}");
        }
    }

    #[test]
    fn each_metric_is_described_once_and_has_every_peer_under_its_escaped_name() {
        let text = scrape(|network| {
            let peer = |number| {
                let mut peer = healthy_status().networks.remove(0).peers.remove(0);
                peer.name = format!("\"\\\n{number}");
                peer.drops.extend((number == 299).then(|| ("policy".to_owned(), 1)));
                peer
            };
            network.peers = (0..300).map(peer).collect();
        });
        for (name, series) in [("wireguard_sent_bytes_total", 300), ("wgnode_peer_drops_total", 1)]
        {
            let mut lines = text.lines().skip_while(|line| !line.contains(name));
            assert!(lines.next().unwrap().starts_with(&format!("# HELP {name} ")));
            assert_eq!(lines.next(), Some(&*format!("# TYPE {name} counter")));
            let own: Vec<_> = lines.take_while(|line| line.starts_with(name)).collect();
            assert_eq!((own.len(), text.matches(name).count()), (series, series + 2));
            assert!(own[series - 1].contains(r#"peer_name="\"\\\n299""#), "{own:?}");
        }
    }

    #[test]
    fn a_peer_is_exported_by_one_gateway_only() {
        for (role, state, is_exported) in [
            (Role::Active, PeerState::Idle, true),
            (Role::Active, PeerState::Disabled, false),
            (Role::Shared, PeerState::Connected, true),
            (Role::Shared, PeerState::Idle, false),
            (Role::Standby, PeerState::Connected, false),
        ] {
            let text = scrape(|network| (network.role, network.peers[0].state) = (role, state));
            assert_eq!(text.contains("alice"), is_exported, "{role:?}, {state:?}");
        }
    }

    #[test]
    fn a_network_is_unhealthy_without_a_device_or_with_an_error_or_a_warning() {
        let is_healthy =
            |change: fn(&mut NetworkStatus)| scrape(change).contains("\"active\"} 1\n");
        assert!(is_healthy(|_| {}));
        assert!(!is_healthy(|network| network.implementation = None));
        assert!(!is_healthy(|network| network.error = Some("port in use".to_owned())));
        assert!(!is_healthy(|network| network.warning = Some("firewall".to_owned())));
    }
}
