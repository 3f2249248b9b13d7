//! Wording that several commands share.

/// `1 peer`, `2 peers`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
