//! Deserializes JSON values, with errors that name the field.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::problem::Problem;

/// `None` if `value` has a field that `T` does not: ignoring a misspelt one could widen a match.
pub(crate) fn exactly<T: DeserializeOwned>(value: &Value) -> Option<T> {
    let mut has_unknown_field = false;
    let read = serde_ignored::deserialize(value, |_| has_unknown_field = true);
    read.ok().filter(|_| !has_unknown_field)
}

/// Deserializes `value`, whose field path starts with `root`. An error says what was expected and
/// never what was found, which may be a private key in the wrong field.
pub(crate) fn typed<T: DeserializeOwned>(root: &str, value: &Value) -> Result<T, Problem> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let field = format!("{root}.{}", error.path().to_string().escape_debug());
        let message = error.inner().to_string();
        let cause = match message.rsplit_once("expected ").map(|(_, expected)| expected) {
            Some("i32" | "i64") => "expected a whole number".to_owned(),
            Some("a string") => "expected a string: put it in quotes".to_owned(),
            Some(expected) if expected.starts_with("struct") => "expected a map".to_owned(),
            Some(expected) => format!("expected {expected}"),
            None => message,
        };
        Problem::new(field.trim_end_matches('.'), cause)
    })
}
