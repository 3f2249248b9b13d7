//! The resolved resources, and which of their networks a node is asked to serve.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use wgnode_api::{ObjectId, Wireguard, WireguardPeer, WireguardPolicy};

use super::facts::ClusterFacts;
use crate::cluster_routes::ClusterRoutes;
use crate::desired::{Entry, Member, Network};
use crate::guard::ReservedPrefix;
use crate::keys::GatewayKeys;
use crate::policy::{Policies, Restrictions, Services};
use crate::settings::NetworkSettings;

/// The resources after resolving, from the agent's cache or from manifest files.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    pub networks: Vec<NetworkInput>,
    /// Each with its last good form in `status.accepted`.
    pub policies: Vec<WireguardPolicy>,
    /// Why policies cannot be listed. [`LastGood`](super::LastGood) then supplies the last that it saw.
    pub policy_error: Option<String>,
    pub services: Arc<Services>,
    /// `None` without a cluster. `nodeSelector` and `gatewayMode` then have no effect.
    pub gateway: Option<GatewayNode>,
    pub cluster: ClusterFacts,
    pub cluster_routes: ClusterRoutes,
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
    /// Whether the record was made from the present spec. It is false if that was refused, or has
    /// not been resolved yet.
    pub is_accepted: bool,
    /// What [`LastGood`](super::LastGood) holds on top of the record.
    pub restrictions: Restrictions,
    pub isolates_peers: bool,
    pub keys: Option<Arc<GatewayKeys>>,
    /// The [`peer_entry`] of each peer that names this network, by the peer's name.
    pub peers: BTreeMap<String, Entry>,
}

/// What a gateway does with one network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Served(Role),
    /// The network is not for this gateway, or has no usable record. Its device is removed.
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
    /// The cluster's addresses, which no pool or route may overlap.
    pub reserved: Vec<ReservedPrefix>,
    /// The addresses of the cluster's nodes, for `--close-nodes`.
    pub nodes: Vec<IpAddr>,
    /// This gateway's role in each of `networks`.
    pub roles: BTreeMap<ObjectId, Role>,
    /// The prefixes that every node routes to each network's gateway.
    pub cluster_routes: BTreeMap<ObjectId, Vec<IpNetwork>>,
    /// See [`Inputs::policy_error`].
    pub policy_error: Option<String>,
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
            cluster_routes: (self.cluster_routes.networks.iter())
                .map(|network| (network.id.clone(), network.prefixes.clone()))
                .collect(),
            policy_error: self.policy_error.clone(),
            ..Desired::default()
        };
        let mut by_age: Vec<&NetworkInput> = self.networks.iter().collect();
        // An object from a file has no creation time. It counts as the newest, in file order.
        by_age.sort_by_key(|input| {
            let created = &input.wireguard.metadata.creation_timestamp;
            (created.is_none(), created)
        });
        for input in by_age {
            if let Placement::Served(role) = input.placement(self.gateway.as_ref()) {
                desired.networks.extend(self.network(input));
                desired.roles.insert(input.wireguard.id(), role);
            }
        }
        desired
    }

    /// [`NetworkInput::network`], with its policies.
    pub fn network(&self, input: &NetworkInput) -> Option<Network> {
        let mut network = input.network(&self.services)?;
        network.settings.policies = Arc::new(Policies::of(&network.id, &self.policies));
        Some(network)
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
        let Some(settings) = self.settings() else { return Placement::Absent };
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

    /// The network as its record describes it, under its restrictions. `None` without a usable record.
    pub fn network(&self, services: &Arc<Services>) -> Option<Network> {
        let mut settings = self.settings()?;
        settings.restrictions.clone_from(&self.restrictions);
        settings.peer_isolation |= self.isolates_peers;
        Some(Network {
            id: self.wireguard.id(),
            settings,
            keys: self.keys.clone(),
            peers: self.peers.clone(),
            services: Arc::clone(services),
        })
    }

    pub(super) fn settings(&self) -> Option<NetworkSettings> {
        NetworkSettings::from_record(self.wireguard.status.accepted.as_ref()?).ok()
    }
}
