//! Derives OpenAPI schemas from the types, in the structural form that Kubernetes requires.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::Value;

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

/// Kubernetes allows only one type for a field, and writes every `default` into stored objects. So
/// this removes the defaults that schemars infers, and keeps only those set with `x-default`.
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

// The schema of `metav1.Condition`. A doc comment here would become part of the CRDs.
#[derive(JsonSchema)]
#[schemars(rename_all = "camelCase")]
#[expect(dead_code, reason = "only the schema of this type is used")]
pub(crate) struct ConditionSchema {
    /// The type of the condition, such as Ready.
    r#type: String,
    /// Whether the condition holds.
    #[schemars(extend("enum" = ["True", "False", "Unknown"]))]
    status: String,
    /// The cause of the status, as one CamelCase word for programs.
    reason: String,
    /// The cause of the status, for people.
    message: String,
    /// When the status last changed.
    #[schemars(extend("format" = "date-time"))]
    last_transition_time: String,
    /// The generation of the spec that the condition describes.
    observed_generation: Option<i64>,
}

/// For `skip_serializing_if`, which also makes a field optional in the schema.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
