use std::fmt;

/// What is wrong with one field of an object. Whoever reports it adds the object's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {cause}")]
pub struct Problem {
    pub field: String,
    pub cause: String,
}

impl Problem {
    pub fn new(field: impl Into<String>, cause: impl fmt::Display) -> Self {
        Self { field: field.into(), cause: cause.to_string() }
    }

    /// Quotes a user's text so that it stays one short line in a log or a status message.
    pub fn quote(text: &str) -> String {
        const SHOWN: usize = 64;
        match text.char_indices().nth(SHOWN) {
            Some((end, _)) => format!("{:?}...", &text[..end]),
            None => format!("{text:?}"),
        }
    }
}
