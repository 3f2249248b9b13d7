use ipnetwork::IpNetwork;
use wgnode_api::{NetworkRecord, ObjectId, PeerRecord, Wireguard};

use super::*;
use crate::assemble::{ClusterFacts, ClusterNode};

fn prefixes(text: &str) -> Vec<IpNetwork> {
    text.split_whitespace().map(|one| one.parse().unwrap()).collect()
}

fn texts(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

fn network(name: &str, pool: &str, held: &str) -> Wireguard {
    let mut wireguard = Wireguard::named(&ObjectId::new("default", name));
    let record = NetworkRecord { pools: texts(pool), cluster_routes: true, ..<_>::default() };
    (wireguard.status.accepted, wireguard.status.cluster_routes) = (Some(record), texts(held));
    wireguard
}

fn published(own: &Wireguard, routes: &[(&str, bool)], others: &[Wireguard]) -> (String, String) {
    let peers: Vec<_> = (routes.iter())
        .map(|(routes, is_served)| {
            (PeerRecord { routes: texts(routes), ..<_>::default() }, is_served)
        })
        .collect();
    let found = publish(
        own,
        (own.status.accepted.as_ref().unwrap(), true),
        peers.iter().map(|(record, is_served)| (record, **is_served)),
        others.iter().chain([own]),
        &prefixes("10.8.0.0/16 192.168.0.0/16"),
    );
    (found.prefixes.join(" "), found.warning.map(|warning| warning.cause).unwrap_or_default())
}

#[test]
fn a_prefix_is_published_within_the_ranges_once_a_gateway_has_served_it() {
    let own = network("b", "10.8.0.0/24", "192.168.3.0/24 192.168.9.0/24");
    let routes =
        [("192.168.1.0/24 8.8.8.0/24", true), ("192.168.2.0/24", false), ("192.168.3.0/24", false)];
    let (prefixes, warning) = published(&own, &routes, &[]);
    assert_eq!(prefixes, "10.8.0.0/24 192.168.1.0/24 192.168.3.0/24");
    assert!(warning.starts_with("8.8.8.0/24 is outside"), "{warning}");
}

#[test]
fn a_shared_pool_is_not_published_and_a_later_network_takes_nothing_away() {
    let (new, holder) =
        (network("b", "10.8.0.0/24", ""), network("b", "10.8.0.0/24", "10.8.0.0/24"));
    let sharing = [network("a", "10.8.0.0/23", "")];
    let (prefixes, warning) = published(&new, &[], &sharing);
    assert!(prefixes.is_empty() && warning.contains("of Wireguard default/a"), "{warning}");
    assert_eq!(published(&holder, &[], &sharing).0, "10.8.0.0/24");
    for (name, kept) in [("a", ""), ("c", "10.8.0.0/24")] {
        assert_eq!(published(&holder, &[], &[network(name, "10.8.0.0/24", "10.8.0.0/24")]).0, kept);
    }
}

fn plan_on(node: &str, gateway: &str, routed: &str, tunnels: &[(&str, &str)]) -> RoutePlan {
    let cluster_node = |number: u8| ClusterNode {
        addresses: vec![[172, 30, 0, number].into()],
        pod_ranges: prefixes(&format!("10.244.{number}.0/24")),
    };
    let id = |name: &str| ObjectId::new("default", name);
    let routes = ClusterRoutes {
        node: node.to_owned(),
        nodes: [("one".to_owned(), cluster_node(1)), ("two".to_owned(), cluster_node(2))].into(),
        networks: vec![RoutedNetwork {
            id: id("vpn"),
            prefixes: prefixes(routed),
            gateway: gateway.into(),
        }],
    };
    let tunnels: Vec<_> = (tunnels.iter())
        .map(|(name, routed)| LocalTunnel {
            network: id(name),
            device: 7,
            prefixes: prefixes(routed),
        })
        .collect();
    let cluster =
        ClusterFacts { nodes: routes.nodes.values().cloned().collect(), ..<_>::default() };
    routes.plan(&prefixes("10.0.0.0/8"), &cluster.reserved(), &tunnels)
}

#[test]
fn the_gateway_serves_what_its_device_has_and_every_other_node_routes_to_it() {
    let (pool, one) = ("10.8.0.0/24".parse().unwrap(), [172, 30, 0, 1].into());
    let tunnels = [("vpn", "10.8.0.0/24"), ("other", "10.9.0.0/24")];
    let active = plan_on("one", "one", "10.8.0.0/24 10.20.0.0/24", &tunnels).targets;
    let two = [172, 30, 0, 2].into();
    let expected = [Target::Served, Target::Tunnel, Target::Pods(two), Target::Node(two)];
    assert!(active.values().eq(&expected), "{active:?}");
    for tunnels in [&tunnels[..], &[]] {
        assert_eq!(
            plan_on("two", "one", "10.8.0.0/24", tunnels).targets[&pool],
            Target::Remote(Some(one))
        );
    }
    assert_eq!(plan_on("two", "", "10.8.0.0/24", &[]).targets[&pool], Target::Remote(None));
}

#[test]
fn a_node_refuses_what_a_status_should_never_have_named() {
    for (prefix, cause) in [
        ("8.8.8.0/24", "clusterRouteRanges"),
        ("10.244.0.0/16", "a node's pod range"),
        ("10.9.0.128/25", "Wireguard default/other here"),
    ] {
        let plan = plan_on("two", "one", prefix, &[("other", "10.9.0.0/24")]);
        assert!(plan.targets.is_empty());
        assert!(plan.refused.values().any(|found| found.contains(cause)), "{plan:?}");
    }
}
