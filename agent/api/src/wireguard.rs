//! The `Wireguard` resource: one VPN network. Doc comments here are the schema's descriptions.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::decode::exactly;
use crate::object::{Object, Spec};
use crate::peer::PolicyRule;
use crate::schema::{ConditionSchema, is_default};

pub type Wireguard = Object<WireguardSpec>;

impl Spec for WireguardSpec {
    type Status = WireguardStatus;
    const KIND: &'static str = "Wireguard";
    const PLURAL: &'static str = "wireguards";
    const COLUMNS: &'static [(&'static str, &'static str, &'static str)] = &[
        ("Status", ".status.status", "string"),
        ("Address", ".status.address", "string"),
        ("Tunnel", ".status.tunnel", "string"),
        ("Age", ".metadata.creationTimestamp", "date"),
        ("Gateway", ".status.gateway", "string"),
    ];

    /// Keeps the policy, so that a mistake in another field does not hold up a stricter one. Rules
    /// with an unknown field are left out: a misspelt `to` would make a `Reject` match everything.
    fn salvage(spec: &Value) -> Self {
        let default_action = match &spec["defaultAction"] {
            Value::Null => "",
            action => action.as_str().unwrap_or("Reject"),
        };
        Self {
            egress_network_policies: exactly(&spec["egressNetworkPolicies"]).unwrap_or_default(),
            default_action: default_action.to_owned(),
            peer_isolation: spec["peerIsolation"] == true,
            ..Self::default()
        }
    }
}

/// A VPN network, served by the gateway nodes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WireguardSpec {
    /// The tunnel's MTU. Client configs name it only when it is set.
    #[serde(deserialize_with = "text_or_number")]
    #[schemars(with = "String")]
    pub mtu: String,
    /// The host that clients connect to. An IP address is also the Service's loadBalancerIP.
    pub address: String,
    /// The host that clients connect to. It wins over address and does not affect the Service.
    pub external_address: String,
    /// The port that clients connect to, when something in front of the Service changes it.
    pub external_port: Option<i32>,
    /// An address on the gateways' link that the active gateway holds, or one of each family with a
    /// comma between. Clients connect to it, unless externalAddress or address is set.
    pub floating_address: String,
    /// The IPv4 pool, 10.8.0.0/24 by default.
    #[serde(rename = "peerCIDR")]
    pub peer_cidr: String,
    /// The IPv6 pool. Without it peers have no IPv6 address.
    #[serde(rename = "peerCIDRv6")]
    pub peer_cidr_v6: String,
    /// The gateway's address in a pool, or one of each family with a comma between. The default is
    /// the pool's first host address.
    pub gateway_address: String,
    /// Gives peers no IPv4 address. Needs peerCIDRv6.
    pub ipv6_only: bool,
    /// DNS servers for client configs, separated by commas. The default is the cluster's DNS.
    pub dns: String,
    /// The search domain for client configs.
    pub dns_search_domain: String,
    /// Makes the gateway the clients' DNS server. It answers for <peer>.<peerDomain>, and passes other
    /// names on to the servers in dns.
    pub peer_domain: String,
    /// Routes the pools and the peers' routes from every node to the active gateway, within the
    /// ranges that the install settings allow.
    pub cluster_routes: bool,
    /// Seconds between keepalives in client configs, for peers that set none.
    pub persistent_keepalive: Option<i32>,
    /// What clients send through the tunnel, for peers that set none. With auto, that is what each
    /// peer may reach.
    #[serde(rename = "allowedIPs")]
    pub allowed_ips: String,
    /// The egress rules of peers that set none of their own.
    pub egress_network_policies: Vec<PolicyRule>,
    /// What happens to a connection that no rule matches: Accept (the default) or Reject.
    #[schemars(extend("enum" = ["ACCEPT", "REJECT", "Accept", "Reject"]))]
    pub default_action: String,
    /// Adds each flow and each rejection to the history.
    pub flow_log: bool,
    /// LoadBalancer (the default), NodePort or ClusterIP.
    pub service_type: String,
    /// Annotations for the Service.
    pub service_annotations: BTreeMap<String, String>,
    /// The Service's UDP port, 51820 by default.
    pub service_port: Option<i32>,
    /// The Service's node port. This is not the port that gateways listen on.
    pub port: Option<i32>,
    /// The UDP port that gateways listen on. The default is the first free one from 51820.
    pub agent_listen_port: Option<i32>,
    /// Node labels that narrow which gateways serve this network.
    pub node_selector: BTreeMap<String, String>,
    /// Uses the userspace device even where the kernel has WireGuard.
    pub use_wg_userspace_implementation: bool,
    /// Set to false to send every packet through the node's routing and netfilter.
    pub direct_path: Option<bool>,
    /// Keeps peers from reaching each other.
    pub peer_isolation: bool,
    /// Whether peers' packets leave the gateway with the gateway's address as their source.
    pub masquerade: Masquerade,
    /// ActiveStandby (the default) sends clients to one gateway, and ActiveActive to all.
    /// ActiveActive needs peerIsolation, and no peer may have routes.
    pub gateway_mode: String,
    /// WireGuard over WebSocket.
    pub tunnel: Tunnel,
    /// Has no effect: the DaemonSet turns forwarding on.
    pub enable_ip_forward_on_pod_init: bool,
    /// Has no effect: set tolerations on the DaemonSet.
    pub tolerations: Vec<Toleration>,
    /// Has no effect: set resources on the DaemonSet.
    pub agent: Container,
    /// Has no effect: there is no metrics container.
    pub metric: Container,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Masquerade {
    /// Set to false to keep peers' source addresses. The hosts that they reach must route the pool
    /// to the gateway.
    pub enabled: Option<bool>,
    /// Destination prefixes for which peers keep their source addresses.
    pub exclude: Vec<String>,
    /// The source of masqueraded flows: an address on the gateways' link, or one of each family with
    /// a comma between. It moves with the active gateway, so those flows outlive a failover.
    #[serde(skip_serializing_if = "is_default")]
    pub address: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Tunnel {
    /// Turns the tunnel on.
    pub enabled: bool,
    /// The tunnel program.
    #[serde(rename = "type")]
    #[schemars(extend("enum" = ["wstunnel"], "x-default" = "wstunnel"))]
    pub program: String,
    /// The tunnel's TCP port.
    #[schemars(extend("x-default" = 443))]
    pub port: Option<i32>,
    /// Serves plain UDP beside the tunnel.
    pub dual_mode: bool,
    /// The tunnel program's image.
    pub image: String,
    /// The tunnel container's resources.
    pub resources: Resources,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Container {
    /// The container's resources.
    pub resources: Resources,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Resources {
    /// The most that the container may use.
    pub limits: BTreeMap<String, Quantity>,
    /// What the container is guaranteed.
    pub requests: BTreeMap<String, Quantity>,
    /// The pod's resource claims that the container uses.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub claims: Vec<Claim>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-int-or-string" = true))]
pub struct Quantity(pub Value);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Claim {
    /// The claim's name.
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Toleration {
    /// The taint's key.
    pub key: String,
    /// Exists or Equal.
    pub operator: String,
    /// The taint's value.
    pub value: String,
    /// The taint's effect.
    pub effect: String,
    /// How long a NoExecute taint is tolerated.
    pub toleration_seconds: Option<i64>,
}

/// The network as the controller last saw it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WireguardStatus {
    /// pending, ready or error.
    pub status: String,
    /// Why the network is in that state.
    pub message: String,
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// The host in client configs.
    pub address: String,
    /// The port in client configs.
    pub port: String,
    /// The DNS servers in client configs.
    pub dns: String,
    /// The tunnel program, or disabled.
    pub tunnel: String,
    /// The server's public key.
    pub unique_identifier: String,
    /// The node that the Service sends clients to; with ActiveActive, one of them.
    pub gateway: String,
    /// The WireGuard implementation on that node: kernel or userspace.
    pub implementation: String,
    /// How many WireguardPolicies the network has.
    #[serde(skip_serializing_if = "is_default")]
    pub policies: i32,
    /// The prefixes that every node routes to the active gateway.
    #[serde(skip_serializing_if = "is_default")]
    pub cluster_routes: Vec<String>,
    /// The objects that wireguard-operator made. wgnode leaves the list as it is.
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Vec<ResourceStatus>,
    /// Ready, Progressing and Degraded; and Stalled and Managed where they apply.
    #[schemars(with = "Vec<ConditionSchema>")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The last valid settings. Gateways program these, not the spec.
    pub accepted: Option<NetworkRecord>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ResourceStatus {
    /// The object's name.
    pub name: String,
    /// The object's kind.
    #[serde(rename = "type")]
    pub kind: String,
    /// The object's state.
    pub status: String,
    /// The object's image.
    pub image: String,
}

/// The accepted settings of a network. The state file of wgnode up stores the same record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkRecord {
    /// The server's public key.
    pub public_key: String,
    /// The UDP port that gateways listen on.
    pub listen_port: i32,
    /// The address pools, at most one for each family.
    pub pools: Vec<String>,
    /// The gateway's addresses, where they are not the pools' first.
    #[serde(skip_serializing_if = "is_default")]
    pub gateway_address: String,
    /// The domain of the peers' names, if the gateway answers DNS.
    #[serde(skip_serializing_if = "is_default")]
    pub peer_domain: String,
    /// Whether every node is to route the network's prefixes to its gateway.
    #[serde(skip_serializing_if = "is_default")]
    pub cluster_routes: bool,
    /// The tunnel's MTU, if one was asked for.
    pub mtu: Option<i32>,
    /// The host in client configs.
    pub endpoint_host: String,
    /// The port in client configs.
    pub endpoint_port: i32,
    /// The DNS servers in client configs, or with a peerDomain those that the gateway asks.
    pub dns: String,
    /// The search domain in client configs.
    pub dns_search_domain: String,
    /// The default keepalive in client configs.
    pub persistent_keepalive: Option<i32>,
    /// The default AllowedIPs in client configs.
    #[serde(rename = "allowedIPs")]
    pub allowed_ips: String,
    /// The egress rules of peers that set none of their own.
    pub egress_network_policies: Vec<PolicyRule>,
    /// Whether a connection that no rule matches is rejected.
    #[serde(skip_serializing_if = "is_default")]
    pub rejects_by_default: bool,
    /// Whether the history has flows and rejections.
    #[serde(skip_serializing_if = "is_default")]
    pub flow_log: bool,
    /// The labels of the gateways that serve the network.
    #[schemars(extend("x-kubernetes-map-type" = "atomic"))]
    pub node_selector: BTreeMap<String, String>,
    /// Whether the userspace device is forced.
    pub userspace: bool,
    /// Whether offloaded flows skip routing and netfilter.
    pub direct_path: bool,
    /// Whether peers are kept from reaching each other.
    #[serde(skip_serializing_if = "is_default")]
    pub peer_isolation: bool,
    /// The source of masqueraded flows, and the destinations for which peers keep their own.
    #[serde(skip_serializing_if = "is_default")]
    pub masquerade: Masquerade,
    /// The addresses that the active gateway holds for clients.
    #[serde(skip_serializing_if = "is_default")]
    pub floating_address: String,
    /// Whether clients are sent to every gateway.
    #[serde(skip_serializing_if = "is_default")]
    pub active_active: bool,
    /// The WebSocket port in client configs, if there is a tunnel.
    #[serde(skip_serializing_if = "is_default")]
    pub tunnel_port: Option<i32>,
    /// Whether plain UDP is served beside the tunnel.
    #[serde(skip_serializing_if = "is_default")]
    pub dual_mode: bool,
}

/// The schema says string, but a manifest file may also have a number, as in `mtu: 1280`.
fn text_or_number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(text) => Ok(text),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(serde::de::Error::custom("expected a number")),
    }
}
