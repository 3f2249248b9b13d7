//! Peers' labels, and Kubernetes label selectors.

use std::collections::BTreeMap;
use std::fmt;

use wgnode_api::{LabelRequirement, LabelSelector, Problem};

use crate::fields::is_not;

/// Sorted by key. A gateway keeps these for every peer, and a map would take five times the memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Box<[(Box<str>, Box<str>)]>);

impl Labels {
    pub fn new(labels: Option<&BTreeMap<String, String>>) -> Self {
        let pairs = labels.into_iter().flatten();
        Self(pairs.map(|(key, value)| (key.as_str().into(), value.as_str().into())).collect())
    }

    /// Checks that a Kubernetes object can have this label.
    pub fn check(key: &str, value: &str) -> Result<(), String> {
        Requirement::new(key, &[value.to_owned()], false).map(drop)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|(own, _)| *own == key).map(|(_, value)| value)
    }
}

/// The default selects every peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Requirement {
    key: String,
    /// With none, any value will do.
    values: Vec<String>,
    is_negated: bool,
}

impl Selector {
    /// `field` is the selector's path, for the error.
    pub fn parse(field: &str, written: &LabelSelector) -> Result<Self, Problem> {
        let labels = written.match_labels.iter().map(|(key, value)| {
            Requirement::new(key, std::slice::from_ref(value), false)
                .map_err(|cause| Problem::new(format!("{field}.matchLabels"), cause))
        });
        let expressions = written.match_expressions.iter().enumerate().map(|(index, written)| {
            Requirement::parse(written)
                .map_err(|cause| Problem::new(format!("{field}.matchExpressions[{index}]"), cause))
        });
        labels.chain(expressions).collect::<Result<_, _>>().map(Self)
    }

    pub fn selects_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, values, is_negated }| {
            let is_wanted = |value: &str| values.is_empty() || values.iter().any(|v| v == value);
            labels.get(key).is_some_and(is_wanted) != *is_negated
        })
    }

    /// A key and its values, one of which every selected peer has.
    pub(super) fn needs(&self) -> Option<(&str, &[String])> {
        let needed = self.0.iter().find(|one| !one.is_negated && !one.values.is_empty())?;
        Some((&needed.key, &needed.values))
    }
}

impl Requirement {
    fn parse(
        LabelRequirement { key, operator, values }: &LabelRequirement,
    ) -> Result<Self, String> {
        match (operator.as_str(), values.is_empty()) {
            ("In", false) | ("Exists", true) => Self::new(key, values, false),
            ("NotIn", false) | ("DoesNotExist", true) => Self::new(key, values, true),
            ("In" | "NotIn", true) => Err(format!("{operator} needs values")),
            ("Exists" | "DoesNotExist", false) => Err(format!("{operator} takes no values")),
            _ => Err(is_not(operator, "In, NotIn, Exists or DoesNotExist")),
        }
    }

    /// Text that no label can have is refused: a `Reject` with it would silently select nobody.
    fn new(key: &str, values: &[String], is_negated: bool) -> Result<Self, String> {
        let is_name = |text: &str| {
            let is_plain = |c: char| c.is_ascii_alphanumeric();
            text.len() <= 63
                && text.starts_with(is_plain)
                && text.ends_with(is_plain)
                && text.chars().all(|c| is_plain(c) || "-_.".contains(c))
        };
        let (prefix, name) = key.split_once('/').unwrap_or(("none", key));
        if Problem::unless_name("", prefix).is_err() || !is_name(name) {
            return Err(is_not(key, "a label's key"));
        }
        match values.iter().find(|value| !value.is_empty() && !is_name(value)) {
            Some(value) => Err(is_not(value, "a label's value")),
            None => Ok(Self { key: key.to_owned(), values: values.to_vec(), is_negated }),
        }
    }
}

/// As for `kubectl get --selector`.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |Requirement { key, values, is_negated }: &Requirement| {
            let pick = |plain, negated| if *is_negated { negated } else { plain };
            match &values[..] {
                [] => format!("{}{key}", pick("", "!")),
                [value] => format!("{key}{}{value}", pick("=", "!=")),
                _ => format!("{key} {} ({})", pick("in", "notin"), values.join(",")),
            }
        };
        f.write_str(&self.0.iter().map(text).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(written: Value) -> Result<Selector, Problem> {
        Selector::parse("spec.peerSelector", &serde_json::from_value(written).unwrap())
    }

    fn expression(operator: &str, values: &[&str]) -> Value {
        json!({"matchExpressions": [{"key": "team", "operator": operator, "values": values}]})
    }

    #[test]
    fn selectors_mean_what_they_do_in_kubernetes() {
        let peers = [json!({}), json!({"team": "db"}), json!({"team": "web", "os": "ios"})]
            .map(|labels| Labels::new(Some(&serde_json::from_value(labels).unwrap())));
        for (written, text, selected) in [
            (json!({}), "", [true, true, true]),
            (json!({"matchLabels": {"team": "db"}}), "team=db", [false, true, false]),
            (json!({"matchLabels": {"team": "db", "os": "ios"}}), "os=ios,team=db", [false; 3]),
            (expression("In", &["db", "web"]), "team in (db,web)", [false, true, true]),
            (expression("NotIn", &["db"]), "team!=db", [true, false, true]),
            (expression("Exists", &[]), "team", [false, true, true]),
            (expression("DoesNotExist", &[]), "!team", [true, false, false]),
        ] {
            let selector = parse(written).unwrap();
            assert_eq!(selector.to_string(), text);
            assert_eq!(peers.each_ref().map(|labels| selector.matches(labels)), selected, "{text}");
        }
    }

    #[test]
    fn a_selector_that_no_label_could_match_is_refused() {
        for (written, cause) in [
            (expression("In", &[]), "matchExpressions[0]: In needs values"),
            (expression("Exists", &["db"]), "takes no values"),
            (expression("in", &["db"]), "is not In, NotIn"),
            (json!({"matchLabels": {"team": "db, web"}}), "is not a label's value"),
            (json!({"matchLabels": {"a/b/c": "db"}}), "is not a label's key"),
        ] {
            let error = parse(written).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
