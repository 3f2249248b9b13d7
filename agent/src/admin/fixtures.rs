//! Kubernetes objects for unit tests.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Builds an object from its JSON. `id` is `namespace/name`.
#[track_caller]
pub fn object<K: DeserializeOwned>(id: &str, mut fields: Value) -> K {
    let (namespace, name) = id.split_once('/').unwrap();
    fields["metadata"]["namespace"] = json!(namespace);
    fields["metadata"]["name"] = json!(name);
    serde_json::from_value(fields).unwrap()
}

pub fn condition(kind: &str, holds: bool) -> Value {
    json!({
        "type": kind, "status": if holds { "True" } else { "False" }, "reason": "Test",
        "message": format!("about {kind}"), "lastTransitionTime": "2030-01-01T00:00:00Z",
    })
}
