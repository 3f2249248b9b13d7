//! Detects a firewall that drops by default, as Docker's, ufw's and firewalld's do. wgnode never
//! changes firewall rules, so it reports the commands that would let its packets through. `ruleset`
//! notices changes, which end offloads.

mod blocker;
mod legacy;
mod nftables;
mod ruleset;
mod scan;
mod watch;

pub use self::blocker::Blocker;
pub use self::nftables::compared_in_nat_chains;
pub use self::ruleset::{Ruleset, RulesetReader};
pub use self::scan::{forwarding_blockers, port_blockers};
pub use self::watch::FirewallWatch;
