//! CEL validation rules, with which the API server rejects a mistake when it is applied.
//!
//! The rules reject only what could never have worked in wireguard-operator, and leave the rest to
//! the controller. A stored object that breaks a rule must stay writable. From 1.30 on, the API
//! server skips a rule whose value is unchanged, so each rule is on the innermost field possible.

use serde_json::{Value, json};

use crate::object::Spec;
use crate::peer::PeerSpec;

/// Where a rule goes, as a JSON pointer below the spec's `properties`, and the rule.
type Rule = (&'static str, Value);

pub(crate) fn add(kind: &str, spec: &mut Value) {
    let own = if kind == PeerSpec::KIND { peer() } else { network() };
    for (field, rule) in own.into_iter().chain(shared()) {
        if let Some(schema) = spec.pointer_mut(&format!("/properties/{field}")) {
            schema["x-kubernetes-validations"] = json!([rule]);
        }
    }
}

fn network() -> Vec<Rule> {
    vec![
        ("mtu", text("[0-9]+", "a number in quotes, such as \"1380\"")),
        ("peerCIDR", text("([0-9]+[.]){3}[0-9]+/[0-9]+", "an IPv4 prefix, such as 10.8.0.0/24")),
        (
            "peerCIDRv6",
            text("[0-9a-fA-F]*:[0-9a-fA-F:.]+/[0-9]+", "an IPv6 prefix, such as fd00::/64"),
        ),
        (
            "serviceType",
            text("LoadBalancer|NodePort|ClusterIP", "LoadBalancer, NodePort or ClusterIP"),
        ),
        ("gatewayMode", text("ActiveStandby|ActiveActive", "ActiveStandby or ActiveActive")),
        ("port", sixteen_bits()),
        ("externalPort", sixteen_bits()),
        ("agentListenPort", sixteen_bits()),
    ]
}

fn peer() -> Vec<Rule> {
    let time = "[0-9-]{10}[Tt ][0-9:.]+([Zz]|[+-][0-9:]+)";
    vec![
        ("publicKey", text("[A-Za-z0-9+/]{43}=", "a WireGuard key: 44 characters of base64")),
        ("address", text("([0-9]+[.]){3}[0-9]+", "an IPv4 address with no prefix length")),
        ("addressV6", text("[0-9a-fA-F]*:[0-9a-fA-F:.]+", "an IPv6 address with no prefix length")),
        ("expiresAt", text(time, "an RFC 3339 time, such as 2030-01-31T17:00:00Z")),
    ]
}

fn shared() -> Vec<Rule> {
    vec![
        ("persistentKeepalive", sixteen_bits()),
        ("egressNetworkPolicies/items/properties/to/properties/port", sixteen_bits()),
        ("egressNetworkPolicies/items/properties/to/properties/endPort", sixteen_bits()),
    ]
}

/// A rule for a string field. Like the controller, it treats an empty string as unset and ignores
/// surrounding space.
fn text(pattern: &str, expected: &str) -> Value {
    let rule = format!(r"self.matches(r'^\s*({pattern})?\s*$')");
    json!({"rule": rule, "message": format!("must be {expected}")})
}

fn sixteen_bits() -> Value {
    json!({"rule": "self >= 0 && self <= 65535", "message": "must be from 0 to 65535"})
}
