//! Works out what a set of manifests would change and what would be refused. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use wgnode_api::manifest::Manifest;
use wgnode_api::{Object, ObjectId, Spec};
use wgnode_core::assemble::{ClusterFacts, Desired, GatewayNode, NodeFacts, assemble};
use wgnode_core::resolve::Environment;

use crate::admin::snapshot::Snapshot;
use crate::agent::{cluster_node, is_labelled};
use crate::inspect::{Access, AccessChange, Change, Outline};
use crate::kube::install::{InstallSettings, NO_TUNNELS, refuse_install_namespace};
use crate::kube::names;
use crate::kube::services::foreign;
use crate::standalone::{
    Finding, Manifests, Resolved, State, StoredNetwork, StoredPeer, admission_findings, resolve_all,
};

pub struct Preview {
    pub changes: Vec<Change>,
    pub access: Vec<AccessChange>,
    pub errors: Vec<String>,
}

/// What is served now.
#[derive(Default)]
pub struct Served {
    pub outline: Outline,
    /// `None` if the gateway is too old to say.
    pub access: Option<Access>,
}

impl Preview {
    fn new(before: &Served, after: &Resolved) -> Self {
        let (desired, errors) =
            (after.inputs.desired(), after.findings.iter().filter(|one| one.is_error));
        Self {
            changes: before.outline.changes_to(&Outline::of(&desired)),
            access: before
                .access
                .iter()
                .flat_map(|old| old.changes_to(&Access::of(&desired)))
                .collect(),
            errors: errors.map(Finding::to_string).collect(),
        }
    }
}

impl Served {
    pub fn of(desired: &Desired) -> Self {
        Self { outline: Outline::of(desired), access: Some(Access::of(desired)) }
    }
}

/// What `up` would do with `files` on the machine that `node` describes, which now serves `before`.
pub fn standalone(
    files: &Manifests,
    mut state: State,
    before: &Served,
    node: &NodeFacts,
    now: Timestamp,
) -> Result<Preview> {
    let environment = Environment { bounds: node.bounds.clone(), ..Environment::default() };
    let mut after = resolve_all(files, &mut state, &environment)?;
    after.findings.extend(admission_findings(files, &assemble(&after.inputs, node, now)));
    Ok(Preview::new(before, &after))
}

/// What `kubectl apply` would do: the objects of `files` replace the stored objects of the same
/// name, and the rest stay. Errors that the cluster already has in other objects are left out.
///
/// No Secret is read. The resolver therefore takes every key for lost and goes on with the records,
/// and its errors about Secrets are left out too.
pub fn in_cluster(mut files: Manifests, snapshot: Snapshot, now: Timestamp) -> Result<Preview> {
    let refusals = refusals(&files, &snapshot);
    let Snapshot { objects, nodes, service_ranges, api_servers, install, .. } = snapshot;
    let (mut state, mut environment) = (state_of(&objects), Environment::default());
    let mut current = Manifests::from([(PathBuf::from("the cluster"), objects)]);
    if let Some(InstallSettings { namespace, bounds, .. }) = install {
        environment.bounds = bounds;
        let all = files.values_mut().chain(current.values_mut());
        for network in all.flat_map(|manifest| &mut manifest.wireguards) {
            *network = refuse_install_namespace(network, &namespace).into_owned();
        }
    }
    let mut before = resolve_all(&current, &mut state, &environment)?;
    overlay(&mut files, &current);
    let mut after = resolve_all(&files, &mut state, &environment)?;
    let served = Served::of(&before.inputs.desired());

    let gateways = gateways(&nodes);
    let nodes = nodes.into_iter().map(cluster_node).collect();
    before.inputs.cluster = ClusterFacts { nodes, service_ranges, api_servers };
    after.inputs.cluster = before.inputs.cluster.clone();
    for gateway in gateways {
        before.inputs.gateway = Some(gateway.clone());
        after.inputs.gateway = Some(gateway);
        // The gateway's real devices are not read, so assume that it serves what the cluster has now.
        let devices = assemble(&before.inputs, &NodeFacts::default(), now).devices();
        let node = NodeFacts { devices, ..NodeFacts::default() };
        before.findings.extend(admission_findings(&current, &assemble(&before.inputs, &node, now)));
        after.findings.extend(admission_findings(&files, &assemble(&after.inputs, &node, now)));
    }
    // Several gateways may refuse the same thing, and it is reported once.
    let mut seen: HashSet<Finding> = before.findings.into_iter().collect();
    after.findings.retain(|finding| !finding.is_about_a_secret && seen.insert(finding.clone()));
    let mut preview = Preview::new(&served, &after);
    preview.errors.extend(refusals);
    Ok(preview)
}

/// The networks of `files` whose Service or tunnel the controller would refuse to make.
fn refusals(files: &Manifests, Snapshot { services, install, .. }: &Snapshot) -> Vec<String> {
    let mut errors = Vec::new();
    for (file, manifest) in files {
        for network in &manifest.wireguards {
            let name = names::service(&network.id());
            let service = services.iter().find(|found| ObjectId::of(&found.metadata) == name);
            let is_tunnel_refused = network.spec.tunnel.enabled
                && install.as_ref().is_some_and(|install| !install.allows_tunnels);
            let causes = (service.and_then(|service| foreign(service, network.name())).into_iter())
                .chain(is_tunnel_refused.then(|| NO_TUNNELS.to_owned()));
            let (file, id) = (file.display(), network.id());
            errors.extend(causes.map(|cause| format!("{file}: Wireguard {id}: {cause}")));
        }
    }
    errors
}

/// The records in the objects' status, as a state folder would hold them.
fn state_of(stored: &Manifest) -> State {
    let mut state = State::default();
    state.networks.extend(stored.wireguards.iter().filter_map(|network| {
        let accepted = network.status.accepted.clone()?;
        Some((network.id(), StoredNetwork { accepted, gateway_keys: None }))
    }));
    state.peers.extend(stored.peers.iter().map(|peer| {
        (peer.id(), StoredPeer { accepted: peer.status.accepted.clone(), ..StoredPeer::default() })
    }));
    state.policies.extend(
        stored.policies.iter().filter_map(|one| Some((one.id(), one.status.accepted.clone()?))),
    );
    state
}

/// Adds to `files` the objects of `current` that they do not replace, and drops their Secrets.
fn overlay(files: &mut Manifests, current: &Manifests) {
    // A replaced network keeps its age, which decides who gets a pool, and its annotations.
    let stored = current.values().flat_map(|manifest| &manifest.wireguards);
    let metadata: HashMap<_, _> = stored.map(|network| (network.id(), &network.metadata)).collect();
    for Manifest { wireguards, secrets, services, .. } in files.values_mut() {
        secrets.clear();
        // The cluster has given such a Service its addresses, or will.
        services.retain(|(_, addresses)| !addresses.is_empty());
        for network in wireguards {
            if let Some(metadata) = metadata.get(&network.id()) {
                network.metadata.clone_from(metadata);
            }
        }
    }
    for (source, mut rest) in current.clone() {
        remove(&mut rest.wireguards, files.values().flat_map(|manifest| &manifest.wireguards));
        remove(&mut rest.peers, files.values().flat_map(|manifest| &manifest.peers));
        remove(&mut rest.policies, files.values().flat_map(|manifest| &manifest.policies));
        files.insert(source, rest);
    }
}

fn remove<'a, S: Spec + 'a>(
    objects: &mut Vec<Object<S>>,
    replaced: impl Iterator<Item = &'a Object<S>>,
) {
    let replaced: HashSet<_> = replaced.map(Object::id).collect();
    objects.retain(|object| !replaced.contains(&object.id()));
}

/// The nodes with the gateway label. If there is none yet, one node without labels stands in.
fn gateways(nodes: &[Node]) -> Vec<GatewayNode> {
    let gateway = |Node { metadata, .. }: &Node| {
        let labels = metadata.labels.clone().filter(is_labelled)?;
        Some(GatewayNode { name: metadata.name.clone()?, labels })
    };
    let found: Vec<_> = nodes.iter().filter_map(gateway).collect();
    if found.is_empty() { vec![GatewayNode::default()] } else { found }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use wgnode_core::guard::{ReservedKind, ReservedPrefix};

    use super::*;
    use crate::kube::names::GATEWAY_LABEL;
    use crate::standalone::fixtures::{manifests, network, peer, resolve};

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    /// Previews `text` on a machine that serves nothing yet.
    fn on_machine(text: &str, node: &NodeFacts) -> Preview {
        standalone(&manifests(&[text]), State::default(), &Served::default(), node, NOW).unwrap()
    }

    /// Previews `text` in a cluster that has accepted `stored`. Its gateways `a` and `b` have the
    /// addresses 10.50.0.1 and 10.50.0.2.
    fn over(stored: &str, text: &str) -> Preview {
        over_with(Snapshot::default(), stored, text)
    }

    fn over_with(rest: Snapshot, stored: &str, text: &str) -> Preview {
        let mut state = State::default();
        resolve(stored, &mut state);
        let mut stored = Manifest::parse(stored.as_bytes()).unwrap();
        for network in &mut stored.wireguards {
            network.status.accepted = Some(state.networks[&network.id()].accepted.clone());
        }
        for peer in &mut stored.peers {
            peer.status.accepted.clone_from(&state.peers[&peer.id()].accepted);
        }
        let nodes = [("a", "10.50.0.1"), ("b", "10.50.0.2")].map(|(name, address)| {
            let metadata = json!({"name": name, "labels": {GATEWAY_LABEL: "true", "name": name}});
            let status = json!({"addresses": [{"type": "InternalIP", "address": address}]});
            serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap()
        });
        in_cluster(
            manifests(&[text]),
            Snapshot { objects: stored, nodes: nodes.into(), ..rest },
            NOW,
        )
        .unwrap()
    }

    fn changed(preview: &Preview) -> Vec<String> {
        preview
            .changes
            .iter()
            .map(|change| format!("{} {}", change.action, change.object))
            .collect()
    }

    #[test]
    fn what_the_machine_would_refuse_is_an_error_with_its_file() {
        let lan = ReservedPrefix {
            prefix: "192.0.2.0/24".parse().unwrap(),
            kind: ReservedKind::OnLink,
            description: "a route of eth0".to_owned(),
        };
        let node = NodeFacts { reserved: vec![lan], ..NodeFacts::default() };
        let text = network("vpn", "") + &peer("thief", "address: 192.0.2.2");
        assert!(on_machine(&text, &NodeFacts::default()).errors.is_empty());
        assert_eq!(
            on_machine(&text, &node).errors,
            [
                "0.yaml: WireguardPeer default/thief: 192.0.2.2/32 overlaps 192.0.2.0/24, a route of eth0"
            ]
        );
        let text = network("vpn", "peerCIDR: 192.0.2.0/24") + &peer("alice", "");
        let [error] = on_machine(&text, &node).errors.try_into().unwrap();
        assert!(error.starts_with("0.yaml: Wireguard default/vpn: spec.peerCIDR: "), "{error}");
    }

    #[test]
    fn the_bounds_of_the_running_instance_apply() {
        let mut node = NodeFacts::default();
        node.bounds.pools = vec!["10.9.0.0/16".parse().unwrap()];
        let preview = on_machine(&network("vpn", ""), &node);
        assert!(preview.changes.is_empty() && preview.errors[0].contains("install settings"));
    }

    #[test]
    fn in_a_cluster_the_files_replace_their_own_objects_and_the_rest_stay() {
        let stored = network("vpn", "") + &peer("laptop", "") + &peer("phone", "");
        let same = over(&stored, &(network("vpn", "") + &peer("laptop", "")));
        assert!(same.changes.is_empty() && same.errors.is_empty(), "{:?}", same.errors);
        assert_eq!(
            changed(&over(&stored, &(peer("laptop", "disabled: true") + &peer("tablet", "")))),
            ["change WireguardPeer default/laptop", "add WireguardPeer default/tablet"]
        );
        assert!(over(&stored, &peer("tablet", "address: 10.8.0.3")).errors[0].ends_with("phone"));
    }

    #[test]
    fn a_route_over_a_nodes_address_is_one_error_unless_the_cluster_already_has_it() {
        let (vpn, site) = (network("vpn", ""), peer("site", "routes: [10.50.0.0/24]"));
        assert_eq!(
            over(&vpn, &site).errors,
            [
                "0.yaml: WireguardPeer default/site: 10.50.0.0/24 overlaps 10.50.0.1/32, a node's address"
            ]
        );
        assert!(over(&(vpn + &site), &peer("laptop", "")).errors.is_empty());
    }

    #[test]
    fn a_new_route_cannot_take_the_pool_of_a_network_that_is_served() {
        let stored = network("vpn", "") + &network("lab", "peerCIDR: 10.9.0.0/24");
        let [error] =
            over(&stored, &peer("site", "routes: [10.9.0.0/16]")).errors.try_into().unwrap();
        assert!(
            error.contains("default/site") && error.contains("Wireguard default/lab"),
            "{error}"
        );
    }

    #[test]
    fn two_networks_conflict_only_if_they_share_a_gateway() {
        let on = |name, node| {
            network(name, &format!("peerCIDRv6: 'fd00::/64', nodeSelector: {{name: {node}}}"))
        };
        assert!(over(&on("vpn", "b"), &on("lab", "a")).errors.is_empty());
        assert!(over(&on("vpn", "b"), &on("lab", "b")).errors[0].contains("lab: spec.peerCIDRv6"));
    }

    #[test]
    fn what_the_install_settings_and_the_clusters_own_objects_rule_out_is_an_error() {
        let snapshot = || {
            let bounds = json!({"pools": ["10.0.0.0/8"], "namespaces": ["default", "system"]});
            let install = json!({"namespace": "system", "bounds": bounds, "allowsTunnels": false});
            let metadata = json!({"namespace": "default", "name": "shop-svc"});
            let shop = json!({"metadata": metadata, "spec": {"selector": {"app": "shop"}}});
            Snapshot {
                install: serde_json::from_value(install).unwrap(),
                services: vec![serde_json::from_value(shop).unwrap()],
                service_ranges: vec!["10.96.0.0/12".parse().unwrap()],
                api_servers: vec![[10, 40, 0, 1].into()],
                ..Snapshot::default()
            }
        };
        let within = |namespace| {
            network("new", "").replace("name: new", &format!("name: new, namespace: {namespace}"))
        };
        assert_eq!(over_with(snapshot(), "", &network("new", "")).errors, [""; 0]);
        for (text, cause) in [
            (network("new", "peerCIDR: 172.16.0.0/24"), "outside what the install settings allow"),
            (network("new", "peerCIDR: 10.97.0.0/24"), "the Service range"),
            (network("new", "peerCIDR: 10.40.0.0/24"), "the API server's address"),
            (network("new", "tunnel: {enabled: true}"), "allow no tunnels"),
            (network("shop", ""), "leads to pods of something else"),
            (within("team"), "the install settings do not serve it"),
            (within("system"), "wgnode's own namespace"),
        ] {
            let errors = over_with(snapshot(), "", &text).errors;
            assert!(errors.iter().any(|error| error.contains(cause)), "{cause}: {errors:?}");
        }
    }
}
