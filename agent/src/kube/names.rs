//! The names and labels of what wgnode keeps in a cluster. Most are wireguard-operator's.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use wgnode_api::{API_VERSION, Object, ObjectId, Spec, Wireguard};
use wgnode_core::desired::device_name;
pub use wgnode_core::resolve::{MANAGER, OLD_MANAGER};

pub const GATEWAY_LABEL: &str = "vpn.wireguard-operator.io/gateway";
/// On the Leases and Secrets in the install namespace, with one of the three values below.
pub const ROLE_LABEL: &str = "vpn.wireguard-operator.io/role";
pub const GATEWAY_ROLE: &str = "gateway";
pub const NETWORK_ROLE: &str = "network";
pub const KEYS_ROLE: &str = "gateway-keys";
/// The entry of a gateway Secret.
pub const KEYS_ENTRY: &str = "keys.json";
/// On a gateway Secret and a network's Lease: the network that it belongs to.
pub const NETWORK_ANNOTATION: &str = "vpn.wireguard-operator.io/network";
/// Selects the objects that belong to some network, ours and wireguard-operator's alike.
pub const APP_SELECTOR: &str = "app=wireguard";
/// The name of the Service's UDP port.
pub const PORT_NAME: &str = "wireguard";
/// The name of its TCP port, if the network has a tunnel.
pub const TUNNEL_PORT_NAME: &str = "tunnel";
/// The port of a tunnel's pod. Whatever port the Service has, this one needs no privilege.
pub const TUNNEL_POD_PORT: i32 = 8443;
/// Selects the agents' pods.
pub const AGENT_SELECTOR: &str = "app.kubernetes.io/name=wgnode,app.kubernetes.io/component=agent";
pub const DEFAULT_NAMESPACE: &str = "wgnode-system";

pub fn labels(instance: &str) -> BTreeMap<String, String> {
    // A name may be longer than a label's value.
    let instance = instance[..instance.floor_char_boundary(63)].trim_end_matches(['-', '.']);
    [("app", "wireguard"), ("instance", instance)]
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .into()
}

pub fn role_selector(role: &str) -> String {
    format!("{ROLE_LABEL}={role}")
}

pub fn service(network: &ObjectId) -> ObjectId {
    network.sibling(format!("{}-svc", network.name))
}

/// The Deployment that runs wstunnel for the network, and the Service that belongs to it.
pub fn tunnel(network: &ObjectId) -> ObjectId {
    network.sibling(format!("{}-tunnel", network.name))
}

/// The entry of a config Secret that holds a peer's second config, in dual mode.
pub fn tunnel_config(peer: &str) -> String {
    format!("{peer}.tunnel")
}

/// wireguard-operator's pod for the network.
pub fn old_deployment(network: &ObjectId) -> ObjectId {
    network.sibling(format!("{}-dep", network.name))
}

/// The network that a Service or a Deployment would belong to, by its name.
pub fn network_of(object: &ObjectId) -> Option<ObjectId> {
    let name = ["-svc", "-tunnel", "-dep"].iter().find_map(|end| object.name.strip_suffix(end))?;
    Some(object.sibling(name))
}

/// The Secrets of client configs, counted from 1.
pub fn configs(network: &str, number: usize) -> String {
    match number {
        1 => format!("{network}-peer-configs"),
        _ => format!("{network}-peer-configs-{number}"),
    }
}

/// The Secret in the install namespace from which gateways get the network's keys.
pub fn gateway_secret(network: &ObjectId) -> String {
    format!("{}-keys", device_name(network))
}

pub fn lease(node: &str) -> String {
    format!("gateway-{node}")
}

/// The Lease in the install namespace that names the network's active gateway.
pub fn network_lease(network: &ObjectId) -> String {
    format!("network-{}", device_name(network))
}

/// On a `Wireguard`: the stage that `wgnode migrate` has reached. A finished migration removes it.
pub const MIGRATION: &str = "vpn.wireguard-operator.io/migration";
/// Gateways are programmed, and the Service still leads to the old pod.
pub const PREPARING: &str = "preparing";
/// The Service leads to a gateway, and the old pod is about to go.
pub const CUTTING_OVER: &str = "cutting-over";
/// The network is wireguard-operator's again.
pub const ROLLED_BACK: &str = "rolled-back";

pub fn migration(wireguard: &Wireguard) -> Option<&str> {
    wireguard.metadata.annotations.as_ref()?.get(MIGRATION).map(String::as_str)
}

pub fn is_rolled_back(wireguard: &Wireguard) -> bool {
    migration(wireguard) == Some(ROLLED_BACK)
}

/// The namespace that wgnode is installed in, for a command that runs outside the cluster.
pub fn install_namespace() -> String {
    std::env::var("WGNODE_NAMESPACE").unwrap_or_else(|_| DEFAULT_NAMESPACE.to_owned())
}

pub fn owner<S: Spec>(object: &Object<S>) -> OwnerReference {
    OwnerReference {
        api_version: API_VERSION.to_owned(),
        kind: S::KIND.to_owned(),
        name: object.name().to_owned(),
        uid: object.metadata.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    }
}
