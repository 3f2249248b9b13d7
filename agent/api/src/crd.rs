//! The CustomResourceDefinitions, made from the types.

use serde_json::{Value, json};

use crate::block::BlockSpec;
use crate::group::{GROUP, VERSION};
use crate::object::Spec;
use crate::peer::PeerSpec;
use crate::policy::PolicySpec;
use crate::rules;
use crate::schema::schema;
use crate::wireguard::WireguardSpec;

/// Every definition, ready to apply.
pub fn all_crds() -> Vec<Value> {
    crds().into_iter().chain([crd::<PolicySpec>(), without_status(crd::<BlockSpec>())]).collect()
}

/// The definitions that wireguard-operator has too: `Wireguard` and `WireguardPeer`.
pub fn crds() -> [Value; 2] {
    [crd::<WireguardSpec>(), crd::<PeerSpec>()]
}

/// No controller reports on such a kind, so Flux must not wait for its status.
fn without_status(mut crd: Value) -> Value {
    for (path, field) in [("", "subresources"), ("/schema/openAPIV3Schema/properties", "status")] {
        let parent = crd.pointer_mut(&format!("/spec/versions/0{path}"));
        parent.and_then(Value::as_object_mut).map(|parent| parent.remove(field));
    }
    crd
}

fn crd<S: Spec>() -> Value {
    let columns: Vec<Value> = S::COLUMNS
        .iter()
        .map(|(name, path, kind)| json!({"name": name, "jsonPath": path, "type": kind}))
        .collect();
    let (mut spec, mut status) = (schema::<S>(), schema::<S::Status>());
    rules::add(S::KIND, &mut spec);
    // Flux treats an object with no status as healthy, so a new object gets a stale one.
    status["default"] = json!({"observedGeneration": -1});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{}.{GROUP}", S::PLURAL),
            // Deleting a CRD deletes its objects, and deleting a peer deletes its key. So Helm and
            // Argo CD must keep the CRDs.
            "annotations": {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Delete=false,Prune=false"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": S::KIND,
                "listKind": format!("{}List", S::KIND),
                "plural": S::PLURAL,
                "singular": S::KIND.to_lowercase(),
            },
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": columns,
                "schema": {"openAPIV3Schema": {
                    "type": "object",
                    "description": spec["description"],
                    "properties": {
                        "apiVersion": {"type": "string"},
                        "kind": {"type": "string"},
                        "metadata": {"type": "object"},
                        "spec": spec,
                        "status": status,
                    },
                }},
            }],
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn undescribed(path: &str, schema: &Value, found: &mut Vec<String>) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}");
            if field["description"].as_str().is_none_or(str::is_empty) {
                found.push(path.clone());
            }
            for inner in [field, &field["items"], &field["additionalProperties"]] {
                undescribed(&path, inner, found);
            }
        }
    }

    #[test]
    fn every_field_has_a_description() {
        for crd in all_crds() {
            let mut found = Vec::new();
            undescribed("", &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], &mut found);
            // The API server describes these itself, and forbids it for metadata.
            found.retain(|path| ![".apiVersion", ".kind", ".metadata"].contains(&path.as_str()));
            assert_eq!(found, [""; 0], "in {}", crd["metadata"]["name"]);
        }
    }

    #[test]
    fn the_shipped_definitions_are_those_that_the_binary_prints() {
        let printed = serde_saphyr::to_string_multiple(&all_crds()).unwrap();
        let shipped = include_str!("../../../deploy/chart/files/crds.yaml");
        assert!(shipped == printed, "run: wgnode crds > deploy/chart/files/crds.yaml");
    }
}
