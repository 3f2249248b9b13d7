//! Builders of links, routes and networks, for unit tests.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddrV4};
use std::sync::Arc;

use ipnetwork::IpNetwork;
use netlink_packet_route::link::{InfoKind, LinkLayerType};
use wgnode_abi::flow::Tuple;
use wgnode_abi::{V4, protocol};
use wgnode_api::ObjectId;
use wgnode_core::desired::{Member, Network};
use wgnode_core::keys::PublicKey;
use wgnode_core::policy::Policies;
use wgnode_core::pool::Pool;
use wgnode_core::settings::NetworkSettings;

use super::Admitted;
use super::model::BoundNetwork;
use super::topology::{ALIAS_PREFIX, Address, Link, MAIN_TABLE, Route};

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn v4(text: &str) -> V4 {
    V4::new(text.parse().unwrap())
}

pub fn prefix(text: &str) -> IpNetwork {
    text.parse().unwrap()
}

pub fn pool(text: &str) -> Pool {
    Pool::new(prefix(text)).unwrap()
}

pub fn udp(from: &str, to: &str) -> Tuple<V4> {
    let [from, to]: [SocketAddrV4; 2] = [from, to].map(|text| text.parse().unwrap());
    Tuple {
        source: V4::new(*from.ip()),
        destination: V4::new(*to.ip()),
        source_port: from.port().to_be(),
        destination_port: to.port().to_be(),
        protocol: protocol::UDP.into(),
    }
}

pub fn tcp(from: &str, to: &str) -> Tuple<V4> {
    Tuple { protocol: protocol::TCP.into(), ..udp(from, to) }
}

/// A peer whose key follows from its name. Of `prefixes`, those with a length are its routes.
pub fn member(name: &str, prefixes: &[&str]) -> Member {
    let mut key = [0; 32];
    key[..name.len()].copy_from_slice(name.as_bytes());
    let (routes, addresses): (Vec<&str>, _) = prefixes.iter().partition(|text| text.contains('/'));
    Member {
        name: name.to_owned(),
        labels: Default::default(),
        owner: Default::default(),
        public_key: PublicKey(key),
        addresses: addresses.into_iter().map(ip).collect(),
        routes: routes.into_iter().map(prefix).collect(),
        endpoint: None,
        preshared: false,
        dns: None,
        allowed_ips: None,
        expires_at: None,
        rules: None,
        upload: None,
        download: None,
        is_outdated: false,
    }
}

/// The network `team/vpn`, without keys. `spec` holds the fields of a Wireguard's spec, in YAML.
pub fn network(spec: &str, members: &[Member]) -> Network {
    let spec = serde_saphyr::from_str(&format!("{{{spec}}}")).unwrap();
    let entry = |member: &Member| (member.name.clone(), Ok(Arc::new(member.clone())));
    Network {
        id: ObjectId::new("team", "vpn"),
        settings: NetworkSettings::parse(&spec).unwrap(),
        keys: None,
        peers: members.iter().map(entry).collect(),
        services: Arc::default(),
    }
}

/// Gives the network one policy, for every peer. `rules` is the inside of a YAML list.
pub fn set_policy(network: &mut Network, rules: &str) {
    let text = format!(
        "{{metadata: {{namespace: team, name: all}}, spec: {{wireguardRef: vpn, rules: [{rules}]}}}}"
    );
    let policies = Policies::of(&network.id, [&serde_saphyr::from_str(&text).unwrap()]);
    assert_eq!(policies.all()[0].refusal(), None);
    network.settings.policies = Arc::new(policies);
}

/// That [`network`], admitted whole and bound to `device`.
pub fn bound(device: u32, spec: &str, members: &[Member]) -> BoundNetwork {
    let network = network(spec, members);
    let admitted = Admitted {
        ranges: network.settings.pools.clone(),
        routes: members.iter().flat_map(|member| member.routes.clone()).collect::<BTreeSet<_>>(),
        network,
        alias: None,
        pool_conflict: None,
        floating_conflict: None,
        refused: BTreeMap::new(),
    };
    BoundNetwork { admitted, device, mtu: 1420 }
}

/// An Ethernet device that is up. A physical one has no `kind`.
pub fn link(index: u32, kind: Option<InfoKind>) -> Link {
    Link {
        index,
        name: format!("dev{index}"),
        alias: String::new(),
        kind,
        layer: LinkLayerType::Ether,
        mtu: 1500,
        is_up: true,
        has_carrier: true,
        controller: None,
        is_external: false,
        port: None,
    }
}

/// One of wgnode's own devices.
pub fn tunnel(index: u32) -> Link {
    Link { alias: format!("{ALIAS_PREFIX}team/vpn"), ..link(index, Some(InfoKind::Wireguard)) }
}

pub fn address(link: u32, subnet: &str) -> Address {
    Address { link, subnet: prefix(subnet), is_primary: true }
}

pub fn route(link: u32, destination: &str) -> Route {
    Route {
        destination: prefix(destination),
        link: Some(link),
        router: None,
        source: None,
        table: MAIN_TABLE,
        metric: 0,
        is_implied: false,
    }
}
