//! Patterns and bounds, with which the API server rejects a mistake when it is applied. The rest is
//! left to the controller.
//!
//! A stored object that breaks a rule must stay writable. From 1.30 on, the API server skips a rule
//! whose value is unchanged, so each rule is on the innermost field possible. None is in CEL: before
//! 1.33 a write to the status runs those too, so such an object would get no status.

use serde_json::{Value, json};

use crate::block::BlockSpec;
use crate::object::Spec;
use crate::peer::PeerSpec;
use crate::policy::PolicySpec;

/// Where a rule goes, as a JSON pointer below the spec's `properties`, and the rule.
type Rule = (&'static str, Value);

const NAME: &str = "[A-Za-z0-9_][A-Za-z0-9._-]*";

pub(crate) fn add(kind: &str, spec: &mut Value) {
    let rules = match kind {
        PolicySpec::KIND => policy(),
        BlockSpec::KIND => Vec::new(),
        PeerSpec::KIND => [peer(), shared()].concat(),
        _ => [network(), shared()].concat(),
    };
    for (field, rule) in rules {
        let schema =
            spec.pointer_mut(&format!("/properties/{field}")).and_then(Value::as_object_mut);
        if let (Some(schema), Value::Object(rule)) = (schema, rule) {
            schema.extend(rule);
        }
    }
}

fn network() -> Vec<Rule> {
    let addresses = || {
        text(
            r"[0-9a-fA-F:.]+(\s*,\s*[0-9a-fA-F:.]+)?",
            "one or two addresses with no prefix length",
        )
    };
    vec![
        ("floatingAddress", addresses()),
        ("masquerade/properties/address", addresses()),
        ("gatewayAddress", addresses()),
        ("peerDomain", text(NAME, "a DNS name")),
        ("servicePort", sixteen_bits()),
        ("mtu", text("[0-9]+", "a number in quotes")),
        ("peerCIDR", text("([0-9]+[.]){3}[0-9]+/[0-9]+", "an IPv4 prefix")),
        ("peerCIDRv6", text("[0-9a-fA-F]*:[0-9a-fA-F:.]+/[0-9]+", "an IPv6 prefix")),
        ("serviceType", text("LoadBalancer|NodePort|ClusterIP", "one of")),
        ("gatewayMode", text("ActiveStandby|ActiveActive", "one of")),
        ("port", sixteen_bits()),
        ("externalPort", sixteen_bits()),
        ("agentListenPort", sixteen_bits()),
    ]
}

fn peer() -> Vec<Rule> {
    let time = "[0-9-]{10}[Tt ][0-9:.]+([Zz]|[+-][0-9:]+)";
    vec![
        ("publicKey", text("[A-Za-z0-9+/]{43}=", "a WireGuard key")),
        ("address", text("([0-9]+[.]){3}[0-9]+", "an IPv4 address with no prefix length")),
        ("addressV6", text("[0-9a-fA-F]*:[0-9a-fA-F:.]+", "an IPv6 address with no prefix length")),
        ("endpoint", text(r"([A-Za-z0-9._-]+|\[[0-9a-fA-F:.]+\]):[0-9]+", "a host and a port")),
        ("expiresAt", text(time, "an RFC 3339 time")),
    ]
}

fn policy() -> Vec<Rule> {
    const IP: &str = "rules/items/properties/to/properties/ip";
    const HOST: &str = "rules/items/properties/to/properties/host";
    let needs_port = json!({"anyOf": [{"required": ["port"]}, {"not": {"required": ["endPort"]}}]});
    vec![
        (IP, prefix()),
        (IP, json!({"minLength": 1})),
        (HOST, text(&format!("([*][.])?{NAME}"), "a DNS name or a wildcard")),
        (HOST, json!({"minLength": 1})),
        ("rules/items/properties/to", needs_port),
    ]
}

fn prefix() -> Value {
    let pattern = "([0-9.]+|[0-9a-fA-F]*:[0-9a-fA-F:.]*)(/[0-9.]+)?";
    text(pattern, "an address or a prefix and no host name")
}

fn shared() -> Vec<Rule> {
    vec![
        ("persistentKeepalive", sixteen_bits()),
        ("egressNetworkPolicies/items/properties/to/properties/ip", prefix()),
        ("egressNetworkPolicies/items/properties/to/properties/port", sixteen_bits()),
        ("egressNetworkPolicies/items/properties/to/properties/endPort", sixteen_bits()),
    ]
}

/// A rule for a string field. Like the controller, it treats an empty string as unset and ignores
/// surrounding space. The API server's refusal quotes the pattern, so the group's name says what is
/// `expected`.
fn text(pattern: &str, expected: &str) -> Value {
    json!({"pattern": format!(r"^\s*(?<{}>{pattern})?\s*$", expected.replace(' ', "_"))})
}

fn sixteen_bits() -> Value {
    json!({"minimum": 0, "maximum": 65535})
}
