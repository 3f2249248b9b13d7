//! The CustomResourceDefinitions, made from the types.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

use crate::{GROUP, PeerSpec, Spec, VERSION, WireguardSpec, rules};

/// Both definitions, ready to apply.
pub fn crds() -> [Value; 2] {
    [crd::<WireguardSpec>(), crd::<PeerSpec>()]
}

fn crd<S: Spec>() -> Value {
    let columns: Vec<Value> = S::COLUMNS
        .iter()
        .map(|(name, path, kind)| json!({"name": name, "jsonPath": path, "type": kind}))
        .collect();
    let (mut spec, mut status) = (schema::<S>(), schema::<S::Status>());
    rules::add(S::KIND, &mut spec);
    // Flux takes an object with no status for a healthy one.
    status["default"] = json!({"observedGeneration": -1});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{}.{GROUP}", S::PLURAL),
            // With the definition go its objects, and with a peer goes its key.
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

pub(crate) fn schema<T: JsonSchema>() -> Value {
    SchemaSettings::draft07()
        .with(|settings| {
            settings.inline_subschemas = true;
            settings.meta_schema = None;
        })
        .with_transform(RecursiveTransform(make_structural))
        .into_generator()
        .into_root_schema_for::<T>()
        .to_value()
}

/// Kubernetes wants one type for a field, and writes every `default` into stored objects. So the
/// defaults that schemars infers go, and only those asked for with `x-default` stay.
fn make_structural(schema: &mut Schema) {
    schema.remove("title");
    schema.remove("default");
    if let Some(default) = schema.remove("x-default") {
        schema.insert("default".to_owned(), default);
    }
    if let Some(Value::Array(types)) = schema.get("type") {
        let kind = types.iter().find(|kind| *kind != "null").cloned().unwrap_or_default();
        schema.insert("type".to_owned(), kind);
    }
}

#[derive(JsonSchema)]
#[schemars(rename_all = "camelCase")]
#[expect(dead_code, reason = "only the schema of this type is used")]
pub(crate) struct ConditionSchema {
    /// The aspect that the condition describes.
    r#type: String,
    /// Whether it holds.
    #[schemars(extend("enum" = ["True", "False", "Unknown"]))]
    status: String,
    /// The cause, as one word for programs.
    reason: String,
    /// The cause, for people.
    message: String,
    /// When the status last changed.
    #[schemars(extend("format" = "date-time"))]
    last_transition_time: String,
    /// The generation of the spec that was judged.
    observed_generation: Option<i64>,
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
        for crd in crds() {
            let mut found = Vec::new();
            undescribed("", &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], &mut found);
            // The API server describes these itself, and forbids it for metadata.
            found.retain(|path| ![".apiVersion", ".kind", ".metadata"].contains(&path.as_str()));
            assert_eq!(found, [""; 0], "in {}", crd["metadata"]["name"]);
        }
    }

    #[test]
    fn the_shipped_definitions_are_those_that_the_binary_prints() {
        let printed = serde_saphyr::to_string_multiple(&crds()).unwrap();
        let shipped = include_str!("../../../deploy/chart/files/crds.yaml");
        assert!(shipped == printed, "run: wgnode crds > deploy/chart/files/crds.yaml");
    }
}
