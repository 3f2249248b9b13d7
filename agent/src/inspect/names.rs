//! From a peer's name to what the gateway knows of it, and back from the maps' ids.

use std::collections::HashMap;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use wgnode_abi::flow::Tuple;
use wgnode_abi::{Address, protocol};
use wgnode_api::{ObjectId, Problem};
use wgnode_core::desired::{Entry, Network};

use super::Inspection;
use crate::node::{BoundNetwork, Desired};

/// A peer as a user names it.
#[derive(Clone, Serialize, Deserialize)]
pub struct PeerName {
    pub namespace: Option<String>,
    pub name: String,
}

impl PeerName {
    /// From `NAME` or `NAMESPACE/NAME`.
    pub fn parse(text: &str, namespace: Option<&str>) -> Result<Self> {
        let (namespace, name) = text
            .split_once('/')
            .map_or((namespace, text), |(namespace, name)| (Some(namespace), name));
        Problem::unless_name("the peer", name)?;
        namespace
            .iter()
            .try_for_each(|namespace| Problem::unless_name("the namespace", namespace))?;
        Ok(Self { namespace: namespace.map(str::to_owned), name: name.to_owned() })
    }

    /// The one of `candidates` that is meant. `place` says where they were looked for.
    pub fn pick<T>(
        &self,
        candidates: impl Iterator<Item = (ObjectId, T)>,
        place: &str,
    ) -> Result<(ObjectId, T)> {
        let is_meant = |id: &ObjectId| {
            id.name == self.name
                && self.namespace.as_ref().is_none_or(|given| id.namespace == *given)
        };
        let mut found: Vec<_> = candidates.filter(|(id, _)| is_meant(id)).collect();
        if found.len() > 1 {
            let names: Vec<String> = found.iter().map(|(id, _)| id.to_string()).collect();
            bail!("several peers have that name; give one of {}", names.join(", "));
        }
        found
            .pop()
            .with_context(|| format!("there is no peer {} {place}", Problem::quote(&self.name)))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Found<'a> {
    pub name: &'a str,
    pub entry: &'a Entry,
    pub network: &'a Network,
    /// `None` if the network is not served.
    pub bound: Option<&'a BoundNetwork>,
}

impl Found<'_> {
    pub fn id(&self) -> ObjectId {
        self.network.id.sibling(self.name)
    }
}

impl Inspection {
    pub(super) fn desired(&self) -> Result<&Desired> {
        self.snapshot
            .desired
            .as_ref()
            .context("the agent has not listed the resources yet: it cannot reach the API server")
    }

    /// As far as the node has admitted them.
    pub(super) fn networks(&self) -> impl Iterator<Item = (&Network, Option<&BoundNetwork>)> {
        self.snapshot.desired.iter().flat_map(|desired| &desired.networks).map(|network| {
            let bound = self.snapshot.bound.get(&network.id);
            (bound.map_or(network, |bound| &bound.admitted.network), bound)
        })
    }

    pub(super) fn find(&self, peer: &PeerName) -> Result<Found<'_>> {
        self.desired()?;
        let candidates = self.networks().filter_map(|(network, bound)| {
            let (name, entry) = network.peers.get_key_value(&peer.name)?;
            Some((network.id.sibling(name), Found { name, entry, network, bound }))
        });
        Ok(peer.pick(candidates, &format!("on {}", self.node))?.1)
    }

    /// That peer, or else every peer, by the id under which the maps know it.
    pub(super) fn by_id(&self, peer: Option<&PeerName>) -> Result<HashMap<u64, Found<'_>>> {
        let peers: Vec<Found<'_>> = match peer {
            Some(peer) => vec![self.find(peer)?],
            None => (self.networks())
                .flat_map(|(network, bound)| {
                    network.peers.iter().map(move |(name, entry)| Found {
                        name,
                        entry,
                        network,
                        bound,
                    })
                })
                .collect(),
        };
        Ok(peers
            .into_iter()
            .filter_map(|peer| Some((peer.network.id_of(peer.entry.as_ref().ok()?), peer)))
            .collect())
    }
}

pub(super) fn protocol_name(number: u32) -> String {
    match number as u8 {
        protocol::TCP => "tcp".to_owned(),
        protocol::UDP => "udp".to_owned(),
        protocol::ICMP | protocol::ICMPV6 => "icmp".to_owned(),
        other => format!("ip-{other}"),
    }
}

/// Its source and its destination, as the peer knows them.
pub(super) fn ends<A: Address>(
    tuple: &Tuple<A>,
    bound: Option<&BoundNetwork>,
) -> (SocketAddr, SocketAddr) {
    let alias = bound.and_then(|bound| bound.admitted.alias);
    let end = |address: A, port: u16| {
        let address = address.ip().to_canonical();
        SocketAddr::new(alias.map_or(address, |alias| alias.in_tunnel(address)), u16::from_be(port))
    };
    (end(tuple.source, tuple.source_port), end(tuple.destination, tuple.destination_port))
}
