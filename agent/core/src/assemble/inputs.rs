//! The resolved resources, and which of their networks a node is asked to serve.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wgnode_api::{ObjectId, Wireguard, WireguardPeer};

use super::facts::ClusterFacts;
use crate::desired::{Entry, Member, Network};
use crate::guard::ReservedPrefix;
use crate::keys::GatewayKeys;
use crate::policy::Services;
use crate::settings::NetworkSettings;

/// The resources after resolving, from the agent's cache or from manifest files.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    pub networks: Vec<NetworkInput>,
    pub services: Arc<Services>,
    /// `None` without a cluster. `nodeSelector` and `gatewayMode` then have no effect.
    pub gateway: Option<GatewayNode>,
    pub cluster: ClusterFacts,
}

/// The Node to assemble for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GatewayNode {
    pub name: String,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default)]
pub struct NetworkInput {
    /// With its record in `status.accepted`.
    pub wireguard: Wireguard,
    /// Whether `wgnode migrate` has given the network back to wireguard-operator.
    pub is_rolled_back: bool,
    pub keys: Option<Arc<GatewayKeys>>,
    /// The [`peer_entry`] of each peer that names this network, by the peer's name.
    pub peers: BTreeMap<String, Entry>,
}

/// What a gateway does with one network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Served(Role),
    /// The network has no usable record, as after a restore from a backup, which drops the status.
    /// Its device stays as it is until the controller writes the record again.
    Untouched,
    /// The network is not for this gateway, and its device is removed.
    Absent,
}

/// Whether a network's Service sends clients to this gateway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    Active,
    Standby,
    /// The network is `ActiveActive`: every gateway has some of its clients.
    Shared,
}

/// What the resources ask of a node, before admission. The troubleshooting commands show it.
#[derive(Clone, Debug, Default)]
pub struct Desired {
    /// Oldest first. Of two new networks that cannot share the node, the first is served.
    pub networks: Vec<Network>,
    /// The networks that are [`Placement::Untouched`].
    pub untouched: BTreeSet<ObjectId>,
    /// The cluster's addresses, which no pool or route may overlap.
    pub reserved: Vec<ReservedPrefix>,
    /// The addresses of the cluster's nodes, for `--close-nodes`.
    pub nodes: Vec<IpAddr>,
    /// This gateway's role in each of `networks`.
    pub roles: BTreeMap<ObjectId, Role>,
}

/// All that a gateway keeps of a peer. `None` for a peer that is being deleted: another
/// controller's finalizer must not keep it connected.
pub fn peer_entry(peer: &WireguardPeer) -> Option<Entry> {
    peer.metadata.deletion_timestamp.is_none().then(|| Member::of(peer))
}

impl Inputs {
    /// The first half of [`assemble`](super::assemble). It copies every served network's peer map.
    pub fn desired(&self) -> Desired {
        let mut desired = Desired {
            reserved: self.cluster.reserved(),
            nodes: self.cluster.node_addresses().collect(),
            ..Desired::default()
        };
        let mut by_age: Vec<&NetworkInput> = self.networks.iter().collect();
        // An object from a file has no creation time. It counts as the newest, in file order.
        by_age.sort_by_key(|input| {
            let created = &input.wireguard.metadata.creation_timestamp;
            (created.is_none(), created)
        });
        for input in by_age {
            let id = input.wireguard.id();
            match input.placement(self.gateway.as_ref()) {
                Placement::Served(role) => {
                    desired.networks.extend(match self.gateway {
                        Some(_) => input.network_with_spec_rules(&self.services),
                        None => input.network(&self.services),
                    });
                    desired.roles.insert(id, role);
                }
                Placement::Untouched => _ = desired.untouched.insert(id),
                Placement::Absent => {}
            }
        }
        desired
    }

    /// The peers of a network that has a record, to change a few without rebuilding the inputs.
    pub fn peers_mut(&mut self, network: &ObjectId) -> Option<&mut BTreeMap<String, Entry>> {
        let input = self.networks.iter_mut().find(|input| input.wireguard.id() == *network)?;
        input.wireguard.status.accepted.is_some().then_some(&mut input.peers)
    }

    /// Every accepted and enabled peer of every network.
    pub fn members(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.networks.iter().flat_map(|input| input.peers.values().flatten())
    }
}

impl NetworkInput {
    /// Does not depend on `keys` and `peers`, so a caller can skip collecting them.
    pub fn placement(&self, gateway: Option<&GatewayNode>) -> Placement {
        // A deletion and a rollback take effect at once, whatever the controller or a finalizer does.
        if self.wireguard.metadata.deletion_timestamp.is_some() || self.is_rolled_back {
            return Placement::Absent;
        }
        let Some(settings) = self.settings() else { return Placement::Untouched };
        match gateway {
            None => Placement::Served(Role::Active),
            Some(node) if !settings.selects(&node.labels) => Placement::Absent,
            Some(_) if settings.active_active => Placement::Served(Role::Shared),
            Some(node) if self.wireguard.status.gateway == node.name => {
                Placement::Served(Role::Active)
            }
            Some(_) => Placement::Served(Role::Standby),
        }
    }

    /// The network as its record describes it. `None` without a usable record.
    pub fn network(&self, services: &Arc<Services>) -> Option<Network> {
        Some(Network {
            id: self.wireguard.id(),
            settings: self.settings()?,
            keys: self.keys.clone(),
            peers: self.peers.clone(),
            services: Arc::clone(services),
        })
    }

    /// Like [`Self::network`], with the egress rules of the spec if that parses. In a cluster the
    /// record may lag behind, and access must be revocable while no controller runs.
    fn network_with_spec_rules(&self, services: &Arc<Services>) -> Option<Network> {
        let mut network = self.network(services)?;
        if self.wireguard.fault.is_none()
            && let Ok(edited) = NetworkSettings::parse(&self.wireguard.spec)
        {
            network.settings.rules = edited.rules;
        }
        Some(network)
    }

    fn settings(&self) -> Option<NetworkSettings> {
        NetworkSettings::from_record(self.wireguard.status.accepted.as_ref()?).ok()
    }
}
