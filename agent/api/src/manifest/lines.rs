//! Finds the line number of a field. That takes a second parse, so it is done only for a file with
//! a mistake.

use std::cell::OnceCell;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use super::text;
use crate::problem::Problem;

pub(super) struct Lines<'a> {
    text: &'a str,
    documents: OnceCell<Vec<Tree>>,
}

impl<'a> Lines<'a> {
    pub fn of(text: &'a str) -> Self {
        Self { text, documents: OnceCell::new() }
    }

    /// Adds the line of the problem's field, or else of the nearest field around it.
    pub fn locate(&self, document: usize, object: &str, mut problem: Problem) -> Problem {
        let documents =
            self.documents.get_or_init(|| text::documents(self.text).unwrap_or_default());
        let steps = object.split('.').chain(problem.field.split(['.', '[', ']']));
        let (mut tree, mut line) = (documents.get(document), None);
        for step in steps.filter(|step| !step.is_empty()) {
            tree = match tree {
                Some(Tree::List(items)) => {
                    step.parse().ok().and_then(|place: usize| items.get(place))
                }
                Some(Tree::Map(fields)) => {
                    fields.iter().find(|(name, _)| name.value == step).map(|(name, value)| {
                        line = Some(name.defined.line());
                        value
                    })
                }
                _ => None,
            };
        }
        problem.cause.extend(line.map(|line| format!(" (line {line})")));
        problem
    }
}

/// A document's structure, with the position of each field name.
enum Tree {
    Map(Vec<(Spanned<String>, Tree)>),
    List(Vec<Tree>),
    Scalar,
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Shape)
    }
}

struct Shape;

macro_rules! scalars {
    ($($method:ident($($value:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $value)?) -> Result<Tree, E> {
            Ok(Tree::Scalar)
        }
    )*};
}

impl<'de> Visitor<'de> for Shape {
    type Value = Tree;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_i64(i64), visit_u64(u64));
    scalars!(visit_f64(f64), visit_str(&str), visit_bytes(&[u8]));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Tree, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Tree::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Tree, A::Error> {
        std::iter::from_fn(|| fields.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Tree::Map)
    }
}
