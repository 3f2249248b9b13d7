//! The `WireguardPolicy` resource: rules for the peers that a selector picks. Doc comments here are
//! the schema's descriptions.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::decode::exactly;
use crate::object::{Object, ObjectId, Spec};
use crate::peer::ServiceRef;
use crate::schema::{ConditionSchema, is_default};

pub type WireguardPolicy = Object<PolicySpec>;

impl Spec for PolicySpec {
    type Status = PolicyStatus;
    const KIND: &'static str = "WireguardPolicy";
    const PLURAL: &'static str = "wireguardpolicies";
    const COLUMNS: &'static [(&'static str, &'static str, &'static str)] = &[
        ("Status", ".status.status", "string"),
        ("Network", ".spec.wireguardRef", "string"),
        ("Peers", ".status.selectedPeers", "integer"),
        ("Reason", ".status.conditions[?(@.type==\"Ready\")].reason", "string"),
        ("Age", ".metadata.creationTimestamp", "date"),
    ];

    /// Keeps what says which peers to close. A selector that cannot be read selects them all.
    fn salvage(spec: &Value) -> Self {
        Self {
            wireguard_ref: spec["wireguardRef"].as_str().unwrap_or_default().to_owned(),
            peer_selector: exactly(&spec["peerSelector"]).unwrap_or_default(),
            rules: Vec::new(),
        }
    }
}

impl WireguardPolicy {
    /// The `Wireguard` that the spec names.
    pub fn network(&self) -> ObjectId {
        self.id().sibling(&self.spec.wireguard_ref)
    }
}

/// What the peers with certain labels may reach.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("required" = ["wireguardRef"]))]
pub struct PolicySpec {
    /// The Wireguard whose peers are selected, in the same namespace.
    #[schemars(length(min = 1))]
    pub wireguard_ref: String,
    /// The peers that the rules are for. An empty selector selects every peer of the network.
    #[serde(skip_serializing_if = "is_default")]
    pub peer_selector: LabelSelector,
    /// What those peers may and may not connect to. The order does not matter: a Reject of any policy
    /// beats every Accept.
    #[schemars(length(max = 1000))]
    #[serde(skip_serializing_if = "is_default")]
    pub rules: Vec<AccessRule>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct LabelSelector {
    /// Labels that a peer must all have.
    #[serde(skip_serializing_if = "is_default")]
    pub match_labels: BTreeMap<String, String>,
    /// Requirements that a peer's labels must all meet.
    #[serde(skip_serializing_if = "is_default")]
    pub match_expressions: Vec<LabelRequirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("required" = ["key", "operator"]))]
pub struct LabelRequirement {
    /// The label's key.
    #[schemars(length(min = 1))]
    pub key: String,
    /// How the label is compared with values.
    #[schemars(extend("enum" = ["In", "NotIn", "Exists", "DoesNotExist"]))]
    pub operator: String,
    /// At least one value for In and NotIn, and none for the other operators.
    #[serde(skip_serializing_if = "is_default")]
    pub values: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("required" = ["action"]))]
pub struct AccessRule {
    /// What to do with a connection that matches.
    #[schemars(extend("enum" = ["ACCEPT", "REJECT", "Accept", "Reject"]))]
    pub action: String,
    /// The protocol to match. With a port and no protocol, TCP and UDP match.
    #[schemars(extend("enum" = ["TCP", "UDP", "ICMP"]))]
    #[serde(skip_serializing_if = "is_default")]
    pub protocol: String,
    /// The destination to match, as the client addressed it. With none of ip, host, service and
    /// peers, every address matches.
    #[serde(skip_serializing_if = "is_default")]
    pub to: AccessTarget,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("not" = {"anyOf": [
    {"required": ["ip", "service"]}, {"required": ["ip", "peers"]}, {"required": ["service", "peers"]},
    {"required": ["host", "service"]}, {"required": ["host", "peers"]},
]}))]
pub struct AccessTarget {
    /// An address or a prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip: Option<String>,
    /// A DNS name, or *.DOMAIN for every name below a domain. Only for Accept. The rule follows the
    /// name's addresses, and with ip beside it only those within that prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// A Service. The rule follows its cluster IPs.
    #[schemars(extend("required" = ["name"]))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceRef>,
    /// Peers of the same network, by label. The rule follows their addresses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<LabelSelector>,
    /// A TCP or UDP port.
    #[schemars(range(min = 1, max = 65535))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<i32>,
    /// The last port of a range that starts at port.
    #[schemars(range(min = 1, max = 65535))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_port: Option<i32>,
}

/// The policy as the controller last saw it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyStatus {
    /// pending, ready or error. A policy is ready once every gateway in use enforces it.
    pub status: String,
    /// Why the policy is in that state, and what is likely to be a mistake.
    pub message: String,
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// How many peers the policy selects.
    pub selected_peers: Option<i32>,
    /// The rules that match nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub unmatched_rules: Vec<UnmatchedRule>,
    /// Ready; and Stalled where it applies.
    #[schemars(with = "Vec<ConditionSchema>")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The last valid spec. It stays in force while the spec is invalid.
    pub accepted: Option<PolicyRecord>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UnmatchedRule {
    /// The rule's index in spec.rules, from 0.
    pub index: i32,
    /// Why it matches nothing.
    pub message: String,
}

/// A valid form of a policy. The state file of wgnode up stores the same record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PolicyRecord {
    /// The generation that had this spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<i64>,
    /// The spec.
    pub spec: PolicySpec,
}
