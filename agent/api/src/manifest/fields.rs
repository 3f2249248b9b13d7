//! Reads a spec and rejects unknown fields: a misspelt field that was ignored could widen a peer's
//! access.

use serde_json::Value;

use crate::decode::typed;
use crate::object::Spec;
use crate::problem::Problem;
use crate::schema::schema;

const TOP_LEVEL: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];

pub(super) fn spec<S: Spec>(document: &Value) -> Result<S, Problem> {
    let mut fields = document.as_object().into_iter().flat_map(|fields| fields.keys());
    if let Some(name) = fields.find(|name| !TOP_LEVEL.contains(&name.as_str())) {
        return Err(unknown(name, name, TOP_LEVEL));
    }
    let Some(spec) = document.get("spec") else { return Ok(S::default()) };

    let mut ignored = None;
    let read: Result<S, _> = serde_ignored::deserialize(spec, |path| {
        ignored.get_or_insert_with(|| path.to_string());
    });
    match (read, ignored) {
        (Ok(spec), None) => Ok(spec),
        // serde_ignored writes "?" for the inside of an `Option`.
        (_, Some(path)) => Err(unknown_in_spec::<S>(&path.replace(".?.", "."))),
        // A second, slower pass finds the path of the bad field.
        (Err(_), None) => typed("spec", spec),
    }
}

fn unknown_in_spec<S: Spec>(path: &str) -> Problem {
    let schema = schema::<S>();
    let (parents, name) = path.rsplit_once('.').unwrap_or(("", path));
    let parent = parents
        .split('.')
        .filter(|step| !step.is_empty())
        .fold(&schema, |node, step| node.get("items").unwrap_or_else(|| &node["properties"][step]));
    let known = parent["properties"].as_object().into_iter().flat_map(|fields| fields.keys());
    unknown(&format!("spec.{path}"), name, known.map(String::as_str))
}

fn unknown<'a>(path: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Problem {
    let shorten = |text: &str| text.chars().take(100).collect::<String>();
    let name = shorten(name).to_lowercase();
    let nearest = known
        .into_iter()
        .map(|field| (strsim::damerau_levenshtein(&name, &field.to_lowercase()), field))
        .min()
        .filter(|(distance, _)| *distance <= name.len().div_ceil(3));
    let cause = match nearest {
        Some((_, field)) => format!("unknown field: did you mean {field}?"),
        None => "unknown field".to_owned(),
    };
    Problem::new(shorten(path).escape_debug().to_string(), cause)
}
