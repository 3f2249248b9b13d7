//! Puts all that decides about a peer's packet into one order. The first of these that applies wins:
//!
//! 0. a rule that every peer has;
//! 1. a `Reject` of a policy that selects the peer;
//! 2. the first match in the peer's own list, or else in the network's;
//! 3. an `Accept` of a policy that selects the peer;
//! 4. rejected if there is a list or the network rejects by default, and else accepted.
//!
//! A reply skips step 1 and the network's default, so only a list can stop it.

use std::cell::OnceCell;
use std::net::IpAddr;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use wgnode_api::ObjectId;

use super::compile::{Compiled, TooLarge, compile_stateful};
use super::group::{Form, GroupRule, Policies};
use super::hosts::HostRules;
use super::prefixes::aggregate;
use super::rules::{Protocol, Restrictions, Rule, Services, WrittenRule};
use super::selector::{Labels, Selector};

/// What a peer brings to the decision.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub labels: &'a Labels,
    /// With `None`, the network's list applies.
    pub rules: Option<&'a [WrittenRule]>,
    /// With `None`, the network's servers.
    pub dns: Option<&'a [IpAddr]>,
}

/// Peers of one network that have equal profiles have equal rules.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Profile<'a> {
    policies: Vec<usize>,
    rules: Option<&'a [WrittenRule]>,
    dns: Option<&'a [IpAddr]>,
}

/// A peer's rules, with every Service and selector resolved.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PeerRules {
    /// Each list must accept a packet that opens a connection. With none, all is accepted.
    pub openings: Vec<Vec<Rule>>,
    /// The same for a reply. `None` where that makes no difference.
    pub replies: Option<Vec<Vec<Rule>>>,
    /// What names may open besides.
    #[serde(skip)]
    pub hosts: Option<Arc<HostRules>>,
}

impl PeerRules {
    pub fn is_unrestricted(&self) -> bool {
        self.openings.is_empty()
    }

    /// What to blame for an error.
    pub fn origin(&self) -> &'static str {
        if self.replies.is_some() { "its policies" } else { "spec.egressNetworkPolicies" }
    }

    pub fn compile(&self) -> Result<Compiled, TooLarge> {
        fn slices(lists: &[Vec<Rule>]) -> Vec<&[Rule]> {
            lists.iter().map(Vec::as_slice).collect()
        }
        let (replies, salt) = (self.replies.as_deref().map(slices), self.hosts.as_ref());
        compile_stateful(&slices(&self.openings), replies.as_deref(), salt.map(|all| all.digest()))
    }

    /// The openings as they would be if every name led to every address.
    pub(crate) fn at_widest(self) -> Vec<Vec<Rule>> {
        let by_name = || self.hosts.iter().flat_map(|hosts| hosts.rules()).map(|(_, rule)| rule);
        let widen = |list: Vec<Rule>| list.into_iter().chain(by_name().cloned()).collect();
        self.openings.into_iter().map(widen).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub accepts: bool,
    /// Completes "accepted by ..." or "rejected by ...".
    pub rule: String,
    /// The `WireguardPolicy` that has the rule.
    pub policy: Option<String>,
    /// The name by which the rule accepts.
    pub host: Option<String>,
}

/// What a network brings to the decision.
pub struct Evaluator<'a> {
    pub(crate) network: &'a ObjectId,
    pub(crate) policies: &'a Policies,
    pub(crate) default_rules: Option<&'a [WrittenRule]>,
    pub(crate) rejects_by_default: bool,
    pub(crate) restrictions: &'a Restrictions,
    pub(crate) services: &'a Services,
    /// The addresses that every peer may ping.
    pub(crate) pinged: Vec<IpAddr>,
    pub(crate) dns: Vec<IpAddr>,
    /// The gateway's own DNS addresses, which a peer with other servers may ask too.
    pub(crate) resolvers: Vec<IpAddr>,
    pub(crate) addresses_of: AddressesOf<'a>,
    /// For each policy, its resolved rules, each with the index of the written one.
    pub(crate) resolved: Vec<OnceCell<Vec<(usize, Rule)>>>,
}

/// The addresses of the peers that a selector matches.
type AddressesOf<'a> = Box<dyn Fn(&Selector) -> Vec<IpNetwork> + 'a>;

/// A list of rules, with whose it is.
type List<'a> = (&'static str, &'a [WrittenRule]);

#[derive(Clone, Copy)]
enum Origin {
    Common,
    UnknownPolicies,
    Policy { policy: usize, rule: usize },
    List { owner: &'static str, place: u16 },
    Default,
}

impl<'a> Evaluator<'a> {
    pub fn profile<'s>(&self, Subject { labels, rules, dns }: Subject<'s>) -> Profile<'s> {
        Profile { policies: self.policies.selecting(labels), rules, dns }
    }

    pub fn rules(&self, profile: &Profile<'_>) -> PeerRules {
        let plain =
            |list, is_reply| self.steps(profile, list, is_reply).map(|(_, rule)| rule).collect();
        let lists = self.lists(profile);
        let has_reject =
            self.restrictions.lacks_policies || self.of_policies(profile, false).next().is_some();
        if lists.is_empty() {
            let is_restricted = has_reject || self.rejects_by_default;
            let openings: Vec<_> = is_restricted.then(|| plain(None, false)).into_iter().collect();
            let hosts = self.host_rules(profile, &openings).filter(|_| self.rejects_by_default);
            return PeerRules { openings, replies: is_restricted.then(Vec::new), hosts };
        }
        let all =
            |is_reply| lists.iter().map(|list| plain(Some(*list), is_reply)).collect::<Vec<_>>();
        let (openings, replies) = (all(false), has_reject.then(|| all(true)));
        PeerRules { hosts: self.host_rules(profile, &openings), openings, replies }
    }

    fn host_rules(&self, profile: &Profile<'_>, openings: &[Vec<Rule>]) -> Option<Arc<HostRules>> {
        let named =
            |(_, rule): (_, &GroupRule)| Some((rule.host.clone()?, rule.written.rule.clone()));
        let rules: Vec<_> = self.by_name(profile).filter_map(named).collect();
        (!rules.is_empty()).then(|| Arc::new(HostRules::new(self.network, rules, openings)))
    }

    /// The rules that name a host. A wildcard needs the gateway to see the peer's queries.
    fn by_name(&self, profile: &Profile<'_>) -> impl Iterator<Item = (Origin, &GroupRule)> {
        let all = profile.policies.iter().flat_map(|&policy| {
            let rules = self.policies.all()[policy].rules.iter().enumerate();
            rules.map(move |(rule, written)| (Origin::Policy { policy, rule }, written))
        });
        all.filter(|(_, rule)| {
            rule.host.as_ref().is_some_and(|host| !host.is_wildcard() || !self.resolvers.is_empty())
        })
    }

    /// The verdict on a packet that opens a connection.
    pub fn decide(
        &self,
        profile: &Profile<'_>,
        to: IpAddr,
        protocol: Option<Protocol>,
        port: u16,
    ) -> Decision {
        self.decide_by_name(profile, (to, &[]), protocol, port)
    }

    /// The same, where `to` is an address of each of the `hosts`.
    pub fn decide_by_name(
        &self,
        profile: &Profile<'_>,
        (to, hosts): (IpAddr, &[String]),
        protocol: Option<Protocol>,
        port: u16,
    ) -> Decision {
        let by_name =
            self.by_name(profile).find_map(|(origin, GroupRule { written, host, .. })| {
                let name =
                    hosts.iter().find(|name| host.as_ref().is_some_and(|one| one.matches(name)))?;
                written
                    .rule
                    .matches(to, protocol, port)
                    .then(|| (name, (origin, written.rule.clone())))
            });
        let decide = |list: Option<List<'_>>| {
            let found =
                self.steps(profile, list, false).find(|(_, r)| r.matches(to, protocol, port));
            match (found, by_name.clone()) {
                (None, Some((name, rule))) => Decision {
                    host: Some(name.clone()),
                    ..self.describe(profile, list, Some(rule))
                },
                (found, _) => self.describe(profile, list, found),
            }
        };
        // The first list that rejects the packet decides, and if none does, the first of all.
        let decisions = self.lists(profile).into_iter().map(|list| decide(Some(list)));
        decisions.min_by_key(|decision| decision.accepts).unwrap_or_else(|| decide(None))
    }

    /// The Services that the peer's rules name, each with whether its rule accepts.
    pub fn named_services(&self, profile: &Profile<'_>) -> Vec<(ObjectId, bool)> {
        let of_policies =
            profile.policies.iter().flat_map(|index| &self.policies.all()[*index].rules);
        let listed = self.lists(profile).into_iter().flat_map(|(_, rules)| rules);
        let all = listed.chain(of_policies.map(|rule| &rule.written));
        all.filter_map(|rule| Some((rule.service(self.network)?, rule.rule.accept))).collect()
    }

    fn lists<'s>(&self, profile: &Profile<'s>) -> Vec<List<'s>>
    where
        'a: 's,
    {
        self.restrictions.lists(profile.rules, self.default_rules).collect()
    }

    fn steps<'s>(
        &'s self,
        profile: &'s Profile<'s>,
        list: Option<List<'s>>,
        is_reply: bool,
    ) -> impl Iterator<Item = (Origin, Rule)> {
        let dns =
            profile.dns.unwrap_or(&self.dns).iter().chain(&self.resolvers).copied().map(Rule::dns);
        let common = self.pinged.iter().copied().map(Rule::ping).chain(dns);
        let unknown = (self.restrictions.lacks_policies)
            .then_some((Origin::UnknownPolicies, Rule { accept: false, ..Rule::ACCEPT_ALL }));
        let rejects = unknown.into_iter().chain(self.of_policies(profile, false));
        let listed = list.into_iter().flat_map(move |(owner, rules)| {
            rules.iter().flat_map(move |written| {
                let origin = Origin::List { owner, place: written.place };
                self.resolve(written).map(move |rule| (origin, rule))
            })
        });
        let is_open = list.is_none() && !self.rejects_by_default;
        (common.map(|rule| (Origin::Common, rule)))
            .chain(rejects.filter(move |_| !is_reply))
            .chain(listed)
            .chain(self.of_policies(profile, true))
            .chain(is_open.then_some((Origin::Default, Rule::ACCEPT_ALL)))
    }

    fn of_policies(
        &self,
        profile: &Profile<'_>,
        accept: bool,
    ) -> impl Iterator<Item = (Origin, Rule)> {
        profile.policies.iter().flat_map(move |&policy| {
            let resolved = self.resolved[policy].get_or_init(|| {
                let written = self.policies.all()[policy].rules.iter().enumerate();
                let resolve =
                    |(index, rule)| self.expand(rule).into_iter().map(move |one| (index, one));
                written.flat_map(resolve).collect()
            });
            (resolved.iter().filter(move |(_, rule)| rule.accept == accept))
                .map(move |(index, rule)| (Origin::Policy { policy, rule: *index }, rule.clone()))
        })
    }

    fn expand(&self, GroupRule { written, peers, host }: &GroupRule) -> Vec<Rule> {
        if host.is_some() {
            return Vec::new();
        }
        let Some(selector) = peers else { return self.resolve(written).collect() };
        let prefixes = aggregate((self.addresses_of)(selector)).into_iter();
        prefixes.map(|to| Rule { to: Some(to), ..written.rule.clone() }).collect()
    }

    fn resolve<'s>(&'s self, written: &'s WrittenRule) -> impl Iterator<Item = Rule> + 's {
        let former = written.rejects_a_service().then_some(&*self.restrictions.former_services);
        let sources = [self.services].into_iter().chain(former);
        sources.flat_map(|services| written.resolve(self.network, services))
    }

    fn describe(
        &self,
        profile: &Profile<'_>,
        list: Option<List<'_>>,
        found: Option<(Origin, Rule)>,
    ) -> Decision {
        let (accepts, mut name) = (found.as_ref().is_some_and(|(_, rule)| rule.accept), None);
        let rule = match (found, list) {
            (Some((Origin::Common, rule)), _) => format!("a rule that every peer has ({rule})"),
            (Some((Origin::UnknownPolicies, _)), _) => {
                "default: this gateway has never been able to read the network's policies"
                    .to_owned()
            }
            (Some((Origin::Policy { policy, rule }, _)), _) => {
                let policy = &self.policies.all()[policy];
                let (id, rule) = (self.network.sibling(&policy.name), &policy.rules[rule]);
                name = Some(policy.name.clone());
                let place = format!("rules[{}] ({rule})", rule.written.place);
                match &policy.form {
                    Form::Spec => format!("WireguardPolicy {id} spec.{place}"),
                    Form::LastGood(_) => {
                        format!("the last valid form of WireguardPolicy {id}, {place}")
                    }
                    Form::Closed(problem) => {
                        format!("WireguardPolicy {id}, which is invalid ({problem})")
                    }
                }
            }
            (Some((Origin::List { owner, place }, rule)), _) => {
                format!("{owner} spec.egressNetworkPolicies[{place}] ({rule})")
            }
            (Some((Origin::Default, _)), _) if profile.policies.is_empty() => {
                "default: the peer has no rules".to_owned()
            }
            (Some((Origin::Default, _)), _) => {
                "default: no rule of its policies matches".to_owned()
            }
            (None, Some((owner, _))) => {
                format!("default: none of {owner} spec.egressNetworkPolicies matches")
            }
            (None, None) => {
                "default: no policy accepts it, and spec.defaultAction is Reject".to_owned()
            }
        };
        Decision { accepts, rule, policy: name, host: None }
    }
}
