//! The `WireguardPeer` resource: one client. Doc comments here are the schema's descriptions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::object::{Object, ObjectId, Spec};
use crate::schema::{ConditionSchema, is_default};

pub type WireguardPeer = Object<PeerSpec>;

impl Spec for PeerSpec {
    type Status = PeerStatus;
    const KIND: &'static str = "WireguardPeer";
    const PLURAL: &'static str = "wireguardpeers";
    const COLUMNS: &'static [(&'static str, &'static str, &'static str)] = &[
        ("Status", ".status.status", "string"),
        ("Age", ".metadata.creationTimestamp", "date"),
        ("Network", ".spec.wireguardRef", "string"),
        ("Address", ".spec.address", "string"),
        ("Reason", ".status.conditions[?(@.type==\"Ready\")].reason", "string"),
        ("Owner", ".spec.owner", "string"),
    ];

    /// Keeps `wireguardRef`, so that the peer stays in its network and keeps its address.
    fn salvage(spec: &serde_json::Value) -> Self {
        let wireguard_ref = spec["wireguardRef"].as_str().unwrap_or_default().to_owned();
        Self { wireguard_ref, ..Self::default() }
    }
}

impl WireguardPeer {
    /// The `Wireguard` that this peer asks to join.
    pub fn network(&self) -> ObjectId {
        self.id().sibling(&self.spec.wireguard_ref)
    }
}

/// A client of a VPN network.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("required" = ["wireguardRef"]))]
pub struct PeerSpec {
    /// The Wireguard to join, in the same namespace.
    #[schemars(length(min = 1))]
    pub wireguard_ref: String,
    /// The peer's IPv4 address. When empty, the lowest free one is written here.
    pub address: String,
    /// The peer's IPv6 address. When empty, the lowest free one is written here.
    pub address_v6: String,
    /// The peer's public key. Set it alone to keep the private key out of the cluster.
    pub public_key: String,
    /// Where the private key is. When neither key is given, one is made in the Secret <name>-peer.
    pub private_key_ref: PrivateKeyRef,
    /// Who has the device, such as an email address. The history records it.
    #[schemars(length(max = 254))]
    pub owner: String,
    /// What the client sends through the tunnel. It does not change what the gateway allows. With
    /// auto, it is what the peer may reach.
    #[serde(rename = "allowedIPs")]
    pub allowed_ips: String,
    /// IPv4 prefixes of a site behind the peer. Gateways route them into the peer's tunnel.
    pub routes: Vec<String>,
    /// IPv6 prefixes behind the peer.
    pub routes_v6: Vec<String>,
    /// Where the active gateway dials the peer, as host:port. Without it the peer dials in.
    pub endpoint: String,
    /// Removes the peer from the gateways. It keeps its key and its address.
    pub disabled: bool,
    /// When the peer is removed from the gateways, in RFC 3339. Each gateway uses its own clock.
    pub expires_at: String,
    /// What the peer may reach. The first matching rule wins. If there is any rule, other traffic
    /// is rejected.
    pub egress_network_policies: Vec<PolicyRule>,
    /// DNS servers for this peer's config, in place of the network's.
    pub dns: String,
    /// The search domain for this peer's config, in place of the network's.
    pub dns_search_domain: String,
    /// Seconds between keepalives in this peer's config. 0 turns them off.
    pub persistent_keepalive: Option<i32>,
    /// A limit on traffic to the peer.
    pub download_speed: Speed,
    /// A limit on traffic from the peer.
    pub upload_speed: Speed,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("required" = ["secretKeyRef"]))]
pub struct PrivateKeyRef {
    /// An entry of a Secret in the same namespace.
    pub secret_key_ref: SecretKeyRef,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("required" = ["key"], "x-kubernetes-map-type" = "atomic"))]
pub struct SecretKeyRef {
    /// The Secret's name.
    #[schemars(extend("x-default" = ""))]
    pub name: String,
    /// The entry that holds the key.
    pub key: String,
    /// Has no effect: a peer always waits for its Secret.
    pub optional: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PolicyRule {
    /// What to do with a packet that matches. The default is to reject it.
    #[schemars(extend("enum" = ["ACCEPT", "REJECT", "Accept", "Reject"]))]
    #[serde(skip_serializing_if = "is_default")]
    pub action: String,
    /// The protocol to match. With a port and no protocol, TCP and UDP match.
    #[schemars(extend("enum" = ["TCP", "UDP", "ICMP"]))]
    #[serde(skip_serializing_if = "is_default")]
    pub protocol: String,
    /// The destination to match, as the client addressed it.
    pub to: Destination,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Destination {
    /// An address or a prefix.
    pub ip: String,
    /// A TCP or UDP port.
    pub port: i32,
    /// The last port of a range that starts at port.
    #[serde(rename = "endPort", skip_serializing_if = "is_default")]
    pub end_port: i32,
    /// A Service to match in place of ip. The rule follows the Service's cluster IPs.
    #[serde(skip_serializing_if = "is_default")]
    pub service: ServiceRef,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceRef {
    /// The Service's name.
    pub name: String,
    /// The Service's namespace. The default is that of the object that has the rule.
    pub namespace: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Speed {
    /// The rate. 0 is no limit.
    pub config: i64,
    /// Megabits (the default) or kilobits a second.
    #[schemars(extend("enum" = ["mbps", "kbps"]))]
    pub unit: String,
}

/// The peer as the controller last saw it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PeerStatus {
    /// pending, ready, disabled, expired or error. A peer is ready once the network's gateway has it.
    pub status: String,
    /// Why the peer is in that state.
    pub message: String,
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// The Secret that holds the peer's client config, under the peer's name.
    pub config_secret: Option<String>,
    /// Checksums of the lines of the config that the client is taken to hold, for ConfigChanged.
    #[serde(skip_serializing_if = "is_default")]
    pub config_checksums: String,
    /// Ready; and Stalled, Degraded, ConfigOutdated and ConfigChanged where they apply.
    #[schemars(with = "Vec<ConditionSchema>")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The key and the addresses that the peer holds. Gateways program these, not the spec.
    pub accepted: Option<PeerRecord>,
}

/// What was accepted of a peer. The state file of wgnode up stores the same record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PeerRecord {
    /// The network in which the peer holds its key and addresses.
    pub wireguard_ref: String,
    /// The peer's public key.
    pub public_key: String,
    /// Whether the public key is derived from a Secret, rather than given in the spec.
    pub key_from_secret: bool,
    /// Public keys that the peer once had, and whose private keys are still in its Secrets. Such a
    /// key is used again only if spec.publicKey names it.
    #[serde(skip_serializing_if = "is_default")]
    pub replaced_keys: Vec<String>,
    /// Whether the peer has a preshared key.
    pub preshared: bool,
    /// The peer's addresses, at most one for each family.
    pub addresses: Vec<String>,
    /// The addresses that wgnode chose, rather than the spec.
    pub assigned: Vec<String>,
    /// The prefixes behind the peer.
    #[serde(skip_serializing_if = "is_default")]
    pub routes: Vec<String>,
    /// The port of the peer's endpoint, on which a site's config listens.
    #[serde(skip_serializing_if = "is_default")]
    pub listen_port: Option<i32>,
    /// What allowedIPs: auto stands for.
    #[serde(rename = "allowedIPs", skip_serializing_if = "is_default")]
    pub allowed_ips: String,
    /// A digest of the three keys in the peer's config. It changes when one is rotated.
    pub keys: String,
    /// Whether the spec is invalid. The peer then keeps its key and addresses, but no gateway
    /// serves it.
    pub suspended: bool,
}

/// The condition of a peer whose keys were rotated, until it connects with the new ones.
pub const CONFIG_OUTDATED: &str = "ConfigOutdated";
/// The condition of a peer whose config has changed in more than its keys, until it is delivered.
pub const CONFIG_CHANGED: &str = "ConfigChanged";
/// The annotation by which a user says which config the client has.
pub const CONFIG_DELIVERED: &str = "vpn.wireguard-operator.io/config-delivered";
