//! What a peer may reach: its own ordered rules, and the `WireguardPolicy` objects that select it.
//!
//! Both become lists of [`Rule`]s, of which the first match wins and the rest is rejected.

mod compile;
mod destinations;
mod difference;
mod group;
mod hosts;
mod prefixes;
mod review;
mod rules;
mod selector;
mod steps;

pub use self::compile::{Compiled, MAX_ENTRIES, TooLarge, compile, compile_all};
pub use self::difference::{Reach, gained};
pub use self::group::{Form, GroupRule, Policies, Policy};
pub use self::hosts::{HostPattern, HostRules, OpenPorts};
pub use self::review::{PeerFacts, Review, review};
pub use self::rules::{MAX_RULES, Protocol, Restrictions, Rule, Services, WrittenRule};
pub(crate) use self::rules::{is_empty, parse};
pub use self::selector::{Labels, Selector};
pub use self::steps::{Decision, Evaluator, PeerRules, Profile, Subject};
pub(crate) use self::{destinations::accepted_prefixes, prefixes::aggregate, prefixes::subtract};
