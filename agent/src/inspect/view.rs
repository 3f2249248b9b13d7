//! What the gateway knows at one moment, as plain data, and the lookup of peers in it.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use anyhow::{Context, Result};
use wgnode_api::ObjectId;
use wgnode_core::desired::{Entry, Network};

use super::question::PeerName;
use crate::node::datapath::Hooks;
use crate::node::firewall::Blocker;
use crate::node::topology::Topology;
use crate::node::{BoundNetwork, Desired, Report, SiteReport};

/// Holds no handle to the kernel, so that judgements over it can be tested without root.
#[derive(Default)]
pub(super) struct NodeView {
    /// The node's name.
    pub node: String,
    /// `None` until the resources have been listed for the first time.
    pub desired: Option<Desired>,
    /// The networks that have a device on this node.
    pub bound: BTreeMap<ObjectId, BoundNetwork>,
    pub report: Report,
    pub sites: BTreeMap<ObjectId, SiteReport>,
    pub hooks: Hooks,
    /// The firewall chains that drop forwarded packets by default.
    pub blockers: Vec<Blocker>,
    pub topology: Topology,
    /// The value of `--max-flows`.
    pub max_flows: u32,
    /// The value of `--flows-per-peer`.
    pub flows_per_peer: u32,
}

/// A peer, with the network that it belongs to.
#[derive(Clone, Copy)]
pub(super) struct Peer<'a> {
    pub name: &'a str,
    pub entry: &'a Entry,
    pub network: &'a Network,
    /// `None` if this node does not serve the network.
    pub bound: Option<&'a BoundNetwork>,
}

impl Peer<'_> {
    pub fn id(&self) -> ObjectId {
        self.network.id.sibling(self.name)
    }

    /// Translates an address in the network's pool to the alias under which the node routes it.
    /// Other addresses, and those of a network without an alias, stay as they are.
    pub fn on_node(&self, address: IpAddr) -> IpAddr {
        let alias = self.bound.and_then(|bound| bound.admitted.alias);
        alias.map_or(address, |alias| alias.on_node(address))
    }
}

impl NodeView {
    pub fn desired(&self) -> Result<&Desired> {
        self.desired
            .as_ref()
            .context("the agent has not listed the resources yet: it cannot reach the API server")
    }

    /// Every desired network. A served one is given as the node admitted it, without the pools and
    /// peers that conflict with the node's own addresses.
    pub fn networks(&self) -> impl Iterator<Item = (&Network, Option<&BoundNetwork>)> {
        self.desired.iter().flat_map(|desired| &desired.networks).map(|network| {
            let bound = self.bound.get(&network.id);
            (bound.map_or(network, |bound| &bound.admitted.network), bound)
        })
    }

    pub fn find(&self, peer: &PeerName) -> Result<Peer<'_>> {
        self.desired()?;
        let candidates = self.networks().filter_map(|(network, bound)| {
            let (name, entry) = network.peers.get_key_value(&peer.name)?;
            Some((network.id.sibling(name), Peer { name, entry, network, bound }))
        });
        Ok(peer.pick(candidates, &format!("on {}", self.node))?.1)
    }

    /// Indexes `only`, or else every peer, by the numeric id that the eBPF maps use for it.
    pub fn by_id<'a>(&'a self, only: Option<Peer<'a>>) -> HashMap<u64, Peer<'a>> {
        let with_id = |peer: Peer<'a>| Some((peer.network.id_of(peer.entry.as_ref().ok()?), peer));
        if let Some(peer) = only {
            return with_id(peer).into_iter().collect();
        }
        let peers = self.networks().flat_map(|(network, bound)| {
            network.peers.iter().map(move |(name, entry)| Peer { name, entry, network, bound })
        });
        peers.filter_map(with_id).collect()
    }
}
