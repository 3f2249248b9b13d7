//! A validation error in one field.

use std::fmt;

/// What is wrong with one field of an object. The caller that reports it adds the object's name.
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

    /// Checks that `text` could be the name of a Kubernetes object.
    pub fn unless_name(field: &str, text: &str) -> Result<(), Self> {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_label = |label: &str| {
            label.starts_with(is_plain)
                && label.ends_with(is_plain)
                && label.chars().all(|c| is_plain(c) || c == '-')
        };
        if text.len() <= 253 && text.split('.').all(is_label) {
            return Ok(());
        }
        let rule = "use at most 253 lower-case letters and digits, with '-' or '.' between them";
        Err(Self::new(field, format!("{} is not a Kubernetes name: {rule}", Self::quote(text))))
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
