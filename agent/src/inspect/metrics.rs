//! A gateway's metrics, made anew for each scrape from what `wgnode status` shows.

use prometheus::core::Collector;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, Result};

use crate::inspect::model::{GatewayStatus, PeerState, PeerStatus};
use crate::node::Role;

/// The labels of wireguard-operator's three.
const PEER: &[&str] = &["interface", "public_key", "peer_name", "allowed_ips"];

pub(super) fn register(registry: &Registry, status: &GatewayStatus) -> Result<()> {
    fn registered<C: Collector + Clone + 'static>(
        registry: &Registry,
        metric: Result<C>,
    ) -> Result<C> {
        let metric = metric?;
        registry.register(Box::new(metric.clone())).map(|()| metric)
    }
    let counter = |name: &str, help: &str, labels: &[&str]| {
        registered(registry, IntCounterVec::new(Opts::new(name, help), labels))
    };
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        registered(registry, IntGaugeVec::new(Opts::new(name, help), labels))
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
    let flows = gauge("wgnode_nat_flows", "Flows in the NAT's table.", &["family"])?;
    let capacity = gauge("wgnode_nat_capacity_flows", "The size of the NAT's table.", &["family"])?;
    for table in &status.nat {
        flows.with_label_values(&[&table.family]).set(table.flows.into());
        capacity.with_label_values(&[&table.family]).set(table.capacity.into());
    }

    let sent = counter("wireguard_sent_bytes_total", "Bytes sent to the peer.", PEER)?;
    let received =
        counter("wireguard_received_bytes_total", "Bytes received from the peer.", PEER)?;
    let handshake = gauge(
        "wireguard_latest_handshake_seconds",
        "Unix time of the last handshake, or 0.",
        PEER,
    )?;
    let peer_drops = counter(
        "wgnode_peer_drops_total",
        "The same, by peer.",
        &["network", "peer_name", "reason"],
    )?;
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

        // wireguard-operator's dashboard counts series, so a peer must have one on one gateway only.
        let is_ours = |peer: &&PeerStatus| match network.role {
            Role::Active => matches!(peer.state, PeerState::Connected | PeerState::Idle),
            Role::Shared => peer.state == PeerState::Connected,
            Role::Standby => false,
        };
        for peer in network.peers.iter().filter(is_ours) {
            let prefixes: Vec<String> = peer.allowed_ips.iter().map(ToString::to_string).collect();
            let labels = [
                &network.device,
                peer.public_key.as_deref().unwrap_or_default(),
                &peer.name,
                &prefixes.join(","),
            ];
            sent.with_label_values(&labels).inc_by(peer.sent_bytes);
            received.with_label_values(&labels).inc_by(peer.received_bytes);
            handshake
                .with_label_values(&labels)
                .set(peer.last_handshake.map_or(0, |time| time.as_second()));
            for (reason, count) in &peer.drops {
                peer_drops.with_label_values(&[&id, &peer.name, reason]).inc_by(*count);
            }
        }
    }
    Ok(())
}
