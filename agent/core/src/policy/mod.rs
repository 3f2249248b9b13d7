//! Egress policy: ordered rules, of which the first match wins and the rest is rejected.

mod compile;
mod rules;

pub use self::compile::{Compiled, MAX_ENTRIES, TooLarge, compile, compile_all};
pub use self::rules::{MAX_RULES, Protocol, Restrictions, Rule, Services, WrittenRule};
pub(crate) use self::rules::{is_empty, parse};
