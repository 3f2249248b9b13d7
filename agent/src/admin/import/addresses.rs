//! Fits a server's addresses and its peers' allowed IPs to pools, peers' addresses and routes.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use anyhow::{Result, anyhow, ensure};
use ipnetwork::IpNetwork;
use wgnode_api::PeerSpec;
use wgnode_core::pool::{Family, Pool, canonical, covers, is_single_address, overlaps};
use wgnode_core::settings::PeerSettings;

use super::server::{Peer, Server};

pub struct Layout {
    /// Each with the gateway's address in it.
    pub pools: Vec<(Pool, IpAddr)>,
    /// In the order of the server's peers.
    pub peers: Vec<PeerAddresses>,
}

#[derive(Default)]
pub struct PeerAddresses {
    pub addresses: Vec<IpAddr>,
    pub routes: Vec<IpNetwork>,
}

pub fn lay_out(server: &Server, notes: &mut Vec<String>) -> Result<Layout> {
    let mut pools = Vec::new();
    for family in Family::ALL {
        let mut own = server.addresses.iter().filter(|address| Family::of(address.ip()) == family);
        pools.extend(own.next().map(|address| pool(*address, notes)).transpose()?);
        notes.extend(own.map(|other| {
            format!("Address {other} is not carried over: a network has one {family} pool")
        }));
    }
    ensure!(!pools.is_empty(), "there is no Address in an [Interface] section");

    // As in WireGuard, a prefix that two peers list is the later one's. A disabled peer takes nothing.
    let mut order: Vec<usize> = (0..server.peers.len()).rev().collect();
    order.sort_by_key(|index| server.peers[*index].is_disabled);
    let mut peers: Vec<PeerAddresses> = order.iter().map(|_| PeerAddresses::default()).collect();
    let (mut taken, mut found) = (Taken::default(), Vec::new());
    // Narrower prefixes go first, since WireGuard routes by the longest.
    let mut wanted: Vec<(usize, IpNetwork)> = (order.into_iter())
        .flat_map(|index| {
            server.peers[index].allowed_ips.iter().map(move |prefix| (index, *prefix))
        })
        .collect();
    wanted.sort_by_key(|(_, prefix)| Family::of(prefix.ip()).bits() - prefix.prefix());
    for (index, written) in wanted {
        if let Some(cause) = place(written, (index, &mut peers[index]), &pools, &mut taken) {
            found.push((index, written, cause));
        }
    }
    found.sort();
    notes.extend(found.into_iter().map(|(index, written, cause)| {
        let Peer { place, .. } = &server.peers[index];
        format!("{place}: AllowedIPs {written} {cause}")
    }));
    Ok(Layout { pools, peers })
}

fn pool(address: IpNetwork, notes: &mut Vec<String>) -> Result<(Pool, IpAddr)> {
    let (own, family) = (address.ip(), Family::of(address.ip()));
    let mut subnet = address;
    if family.bits() - address.prefix() < 2 {
        subnet = canonical(IpNetwork::new(own, if own.is_ipv4() { 24 } else { 64 })?);
        notes.push(format!("Address {address} has no room for peers, so the pool is {subnet}"));
    }
    let pool = Pool::new(subnet).map_err(|cause| anyhow!("Address: {cause}"))?;
    if own == pool.gateway() || !pool.reserves(own) {
        return Ok((pool, own));
    }
    notes.push(format!(
        "Address {own} is an end of its subnet, so the gateway gets {}",
        pool.gateway()
    ));
    Ok((pool, pool.gateway()))
}

/// Peers' addresses within the pools, and the prefixes outside them with their peers.
#[derive(Default)]
struct Taken {
    addresses: HashSet<IpAddr>,
    prefixes: BTreeMap<IpAddr, (IpNetwork, usize)>,
}

/// Returns what must be said if the peer does not get just this prefix.
fn place(
    written: IpNetwork,
    (index, peer): (usize, &mut PeerAddresses),
    pools: &[(Pool, IpAddr)],
    taken: &mut Taken,
) -> Option<String> {
    let (prefix, address) = (canonical(written), written.ip());
    let refused = |cause: &str| Some(format!("is not carried over: {cause}"));
    let has_address = peer.addresses.iter().any(|own| own.is_ipv4() == address.is_ipv4());
    if let Some((pool, gateway)) = pools.iter().find(|(pool, _)| overlaps(pool.prefix(), prefix)) {
        let is_usable =
            pool.contains(address) && pool.reserved_with(*gateway).all(|one| one != address);
        return match (is_usable, has_address) {
            _ if is_single_address(prefix) && peer.addresses.contains(&address) => None,
            (false, _) if is_single_address(prefix) => {
                refused("it is the gateway's, or an end of the pool")
            }
            (false, _) => refused("a route cannot overlap the pool"),
            (true, true) => refused("a peer has one address in a pool"),
            (true, false) if !taken.addresses.insert(address) => refused("another peer has it"),
            (true, false) => {
                peer.addresses.push(address);
                (!is_single_address(prefix))
                    .then(|| format!("overlaps the pool, so the peer gets only {address}"))
            }
        };
    }

    let route = vec![prefix.to_string()];
    let (routes, routes_v6) =
        if address.is_ipv4() { (route, Vec::new()) } else { (Vec::new(), route) };
    let spec = PeerSpec { wireguard_ref: "any".to_owned(), routes, routes_v6, ..<_>::default() };
    if PeerSettings::parse(&spec).is_err() {
        return refused("a route is a unicast prefix of /8 or longer");
    }
    let inside =
        taken.prefixes.range(prefix.ip()..).take_while(|(_, (other, _))| covers(prefix, *other));
    if inside.clone().any(|(_, (_, holder))| *holder != index) {
        return refused("it overlaps another peer's");
    }
    for start in inside.map(|(start, _)| *start).collect::<Vec<_>>() {
        taken.prefixes.remove(&start);
    }
    taken.prefixes.insert(prefix.ip(), (prefix, index));
    if is_single_address(prefix)
        && !has_address
        && pools.iter().all(|(pool, _)| pool.family() != Family::of(address))
    {
        peer.addresses.push(address);
    } else if !peer.addresses.contains(&address) || !is_single_address(prefix) {
        peer.routes.push(prefix);
    }
    None
}
