//! Decides, from what the agent sees of the node, when offloads end and how long one may last.

use wgnode_abi::SECOND;

use crate::node::firewall::Ruleset;

/// kube-proxy deletes the conntrack entries of a Service's former endpoints after it has changed the
/// rules, and nothing announces that. So offloads go on being ended for this long.
const AFTER_RULE_CHANGE: u64 = 3 * SECOND;
/// Times in the table wrap after 52 days. A new generation keeps an old cell from looking recent.
const LONGEST_GENERATION: u64 = 3600 * SECOND;
/// The lifetime where the firewall can change unseen.
const SHORT_LIFETIME: u64 = SECOND;

#[derive(Default)]
pub struct Validity {
    rules: Option<Ruleset>,
    rules_changed_at: Option<u64>,
    ended_at: u64,
}

impl Validity {
    /// Whether all offloads must end now.
    pub fn has_ended(&mut self, rules: Ruleset, has_routing_changed: bool, now: u64) -> bool {
        if self.rules.replace(rules).is_some_and(|before| before != rules) {
            self.rules_changed_at = Some(now);
        }
        let has_ended = has_routing_changed
            || self.rules_changed_at.is_some_and(|time| now < time + AFTER_RULE_CHANGE)
            || now > self.ended_at + LONGEST_GENERATION;
        if has_ended {
            self.ended_at = now;
        }
        has_ended
    }
}

/// `longest` is what conntrack's timeouts allow.
pub fn lifetime(rules: Ruleset, longest: u64) -> u64 {
    if rules.can_change_unseen() { longest.min(SHORT_LIFETIME) } else { longest }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RULES: Ruleset = Ruleset { nftables: Some(1), legacy: Some(0), has_ipsets: false };

    #[test]
    fn a_route_ends_offloads_once_a_rule_for_three_seconds_and_a_quiet_node_each_hour() {
        let (mut validity, changed) = (Validity::default(), Ruleset { legacy: Some(1), ..RULES });
        for (second, rules, has_routing_changed, has_ended) in [
            (1, RULES, false, false),
            (2, RULES, true, true),
            (3, RULES, false, false),
            (4, changed, false, true),
            (6, changed, false, true),
            (7, changed, false, false),
            (3606, changed, false, false),
            (3607, changed, false, true),
            (3608, changed, false, false),
        ] {
            let found = validity.has_ended(rules, has_routing_changed, second * SECOND);
            assert_eq!(found, has_ended, "at {second} s");
        }
    }

    #[test]
    fn an_offload_lasts_only_a_second_where_rules_can_change_unseen() {
        assert_eq!(lifetime(RULES, 30 * SECOND), 30 * SECOND);
        for rules in [
            Ruleset { has_ipsets: true, ..RULES },
            Ruleset { legacy: None, ..RULES },
            Ruleset { nftables: None, ..RULES },
        ] {
            assert_eq!(lifetime(rules, 30 * SECOND), SECOND);
        }
    }
}
