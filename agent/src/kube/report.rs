//! What a gateway tells the controller. It travels in an annotation of the gateway's Lease, so a
//! gateway that joins costs one write however many peers there are.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};
use wgnode_api::{NetworkRecord, ObjectId, Wireguard};
use wgnode_core::keys::digest;

use crate::node::Implementation;

pub const ANNOTATION: &str = "vpn.wireguard-operator.io/report";
/// The most peers that a report names in each of its two lists.
pub const MOST_NAMED: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GatewayReport {
    /// Where the Service should send clients, at most one for each family.
    pub addresses: Vec<IpAddr>,
    /// Every peer whose `resourceVersion` is no greater has been applied.
    pub peers_version: u64,
    /// Whether that includes peers with only a provisional record. An older agent ignores those.
    pub reads_provisional_records: bool,
    /// Whether it follows the networks' Leases. An older agent follows `status.gateway` alone, and
    /// holds no floating address.
    pub follows_leases: bool,
    /// `None` if the agent exchanges no heartbeats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contact: Option<Contact>,
    /// `None` unless the agent answers the portal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub portal: Option<PortalContact>,
    /// Whether the node is being drained.
    pub is_cordoned: bool,
    /// Why the agent cannot list policies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy_error: Option<String>,
    pub networks: BTreeMap<ObjectId, ServedNetwork>,
}

/// How other gateways reach this one, over both UDP and TCP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Contact {
    pub address: SocketAddr,
    /// An X25519 key that lasts as long as the agent's process.
    pub public_key: String,
}

/// How the portal reaches this gateway, over TLS.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortalContact {
    pub address: SocketAddr,
    /// In base64. It is self-signed, and lasts as long as the agent's process.
    pub certificate: String,
}

/// What a gateway does about a network's floating addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Floating {
    Unable,
    Able,
    Holding,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServedNetwork {
    /// The [`record_hash`] of the record that was applied.
    pub record: String,
    /// The [`generation`] that the applied status is about. An agent of release 0.1.0 reports none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<String>,
    /// The `resourceVersion` of the gateway Secret that was applied.
    pub keys_version: u64,
    /// The digest of the policies that were applied, or an empty text for the last that were seen.
    /// `None` if the agent cannot enforce them: it is too old, or has never been able to list them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policies: Option<String>,
    /// `None` if the network is not served.
    pub implementation: Option<Implementation>,
    pub error: Option<String>,
    /// What on the node keeps the network's packets from getting through.
    pub warning: Option<String>,
    /// Whether that is about DNS, cluster routes or dialling.
    pub warns_of_sites: bool,
    /// Whether clients were sent to this gateway, and it has not ended their sessions since.
    pub has_clients: bool,
    /// `None` if the network has no floating address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floating: Option<Floating>,
    /// The peers that this gateway cannot serve, and why.
    pub refused: BTreeMap<String, String>,
    /// Whether `refused` was cut short, so that a peer that it does not name may be refused too.
    pub refused_more: bool,
    /// Peers with an outdated config that have since connected, and the keys that they used.
    pub connected: BTreeMap<String, String>,
}

impl GatewayReport {
    pub fn of(lease: &Lease) -> Self {
        let text = lease.metadata.annotations.as_ref().and_then(|all| all.get(ANNOTATION));
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}

/// Names one generation of a network. The UID tells it from the same generation of a deleted network.
pub fn generation(wireguard: &Wireguard, number: Option<i64>) -> String {
    format!("{}/{}", wireguard.metadata.uid.as_deref().unwrap_or_default(), number.unwrap_or(0))
}

/// A hash of the fields of a record that decide where and how a gateway listens. A new field counts
/// only where it is set, so that a controller and an agent of different releases compute the same hash.
pub fn record_hash(record: &NetworkRecord) -> String {
    let NetworkRecord { public_key, listen_port, pools, mtu, userspace, direct_path, .. } = record;
    let NetworkRecord { peer_isolation, masquerade, floating_address, .. } = record;
    let NetworkRecord { gateway_address, peer_domain, .. } = record;
    let parts = serde_json::json!([
        public_key,
        listen_port,
        pools,
        mtu,
        userspace,
        direct_path,
        peer_isolation,
        masquerade
    ]);
    digest(format!("{parts}{floating_address}{gateway_address}{peer_domain}").as_bytes())
}
