//! Finds what a valid policy does not do that its author may expect. `check` and the status both say it.

use wgnode_api::{ObjectId, UnmatchedRule};

use super::group::{Form, GroupRule, Policies};
use super::hosts::HostPattern;
use super::rules::Services;
use super::selector::Labels;

pub struct PeerFacts {
    pub labels: Labels,
    /// Whether it or its network has `egressNetworkPolicies`.
    pub has_list: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Review {
    pub selected: usize,
    pub unmatched: Vec<UnmatchedRule>,
    /// Whether it has an `Accept`, and its peers would be accepted without.
    pub has_needless_accept: bool,
    /// Why one of its rules cannot work in this network. The others are in force.
    pub refusal: Option<String>,
}

impl Review {
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let nobody = "spec.peerSelector: no peer has these labels";
        let needless = "spec.rules: nothing needs its Accept rules, since its peers may reach \
                        everything; set defaultAction: Reject on the Wireguard";
        let general = [(self.selected == 0, nobody), (self.has_needless_accept, needless)];
        let unmatched = (self.unmatched.iter())
            .map(|rule| format!("spec.rules[{}]: matches nothing: {}", rule.index, rule.message));
        general
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, text)| text.to_owned())
            .chain(unmatched)
    }
}

/// One review for each of [`Policies::all`].
pub fn review(
    policies: &Policies,
    peers: &[PeerFacts],
    services: &Services,
    rejects_by_default: bool,
    isolates_peers: bool,
    has_peer_domain: bool,
) -> Vec<Review> {
    let mut reviews = vec![(0, false); policies.all().len()];
    for peer in peers {
        for index in policies.selecting(&peer.labels) {
            let (selected, is_closed) = &mut reviews[index];
            (*selected, *is_closed) = (*selected + 1, *is_closed || peer.has_list);
        }
    }
    let why_unmatched = |network: &ObjectId, rule: &GroupRule| match &rule.peers {
        Some(_) if isolates_peers && rule.accepts() => {
            Some("the Wireguard has peerIsolation".to_owned())
        }
        Some(selector) => (!peers.iter().any(|peer| selector.matches(&peer.labels)))
            .then(|| "no peer has these labels".to_owned()),
        None => (rule.written.service(network))
            .filter(|service| services.get(service).is_none_or(Vec::is_empty))
            .map(|service| format!("Service {service} does not exist, or is headless")),
    };
    let reviews = policies.all().iter().zip(reviews).map(|(policy, (selected, is_closed))| {
        // The indexes of a last good form need not be those of the spec.
        let rules = policy.rules.iter().filter(|_| policy.form == Form::Spec);
        let unmatched = rules.clone().filter_map(|rule| {
            let message = why_unmatched(&policy.network, rule)?;
            Some(UnmatchedRule { index: rule.written.place.into(), message })
        });
        let is_open = selected > 0 && !is_closed && !rejects_by_default;
        let is_wildcard =
            |rule: &&GroupRule| rule.host.as_ref().is_some_and(HostPattern::is_wildcard);
        let refusal = rules.clone().find(is_wildcard).filter(|_| !has_peer_domain).map(|rule| {
            format!(
                "spec.rules[{}].to.host: a wildcard needs peerDomain on the Wireguard, so that the \
                 gateway sees what peers look up; the rule opens nothing",
                rule.written.place
            )
        });
        Review {
            refusal,
            selected,
            unmatched: unmatched.collect(),
            has_needless_accept: is_open && rules.clone().any(GroupRule::accepts),
        }
    });
    reviews.collect()
}
