//! A `WireguardPolicy`, validated, and the form of it that is in force.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use wgnode_api::{
    AccessRule, Destination, ObjectId, PolicyRecord, PolicyRule, PolicySpec, Problem,
    WireguardPolicy,
};

use super::hosts::HostPattern;
use super::rules::{MAX_RULES, WrittenRule, parse_rule};
use super::selector::{Labels, Selector};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub name: String,
    pub network: ObjectId,
    pub selector: Selector,
    pub rules: Vec<GroupRule>,
    pub form: Form,
}

/// Where the rules that are in force come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    Spec,
    /// The spec is invalid.
    LastGood(Problem),
    /// The spec is invalid and never was valid. Its one rule rejects everything.
    Closed(Problem),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupRule {
    /// It has no destination if the rule names `peers`.
    pub written: WrittenRule,
    pub peers: Option<Selector>,
    /// With this, the rule is only for the name's addresses.
    pub host: Option<HostPattern>,
}

impl Policy {
    /// The form that is in force. The last good one is taken from `status.accepted`.
    pub fn of(object: &WireguardPolicy) -> Self {
        let id = object.id();
        let read = object.fault.clone().map_or_else(|| Self::parse(&id, &object.spec), Err);
        let mut policy = read.unwrap_or_else(|problem| {
            let record = object.status.accepted.as_ref();
            match record.and_then(|record| Self::parse(&id, &record.spec).ok()) {
                Some(last_good) => Self { form: Form::LastGood(problem), ..last_good },
                None => Self::closing(object, problem),
            }
        });
        // A finalizer must keep no access open, and lift no `Reject` early.
        if object.metadata.deletion_timestamp.is_some() {
            policy.rules.retain(|rule| !rule.accepts());
        }
        policy
    }

    /// What to store as the last good form of `object`, from which this was made.
    pub fn record(&self, object: &WireguardPolicy) -> Option<PolicyRecord> {
        let generation = object.metadata.generation;
        match self.form {
            Form::Spec => Some(PolicyRecord { generation, spec: object.spec.clone() }),
            Form::LastGood(_) => object.status.accepted.clone(),
            Form::Closed(_) => None,
        }
    }

    /// What is wrong with the spec, and what holds meanwhile.
    pub fn refusal(&self) -> Option<String> {
        match &self.form {
            Form::Spec => None,
            Form::LastGood(problem) => {
                Some(format!("{problem}; its last valid form stays in force"))
            }
            Form::Closed(problem) if self.network.name.is_empty() => Some(problem.to_string()),
            Form::Closed(problem) => {
                Some(format!("{problem}; the peers that it selects reach nothing"))
            }
        }
    }

    fn parse(id: &ObjectId, spec: &PolicySpec) -> Result<Self, Problem> {
        if spec.wireguard_ref.is_empty() {
            return Err(Problem::new("spec.wireguardRef", "missing: name the Wireguard"));
        }
        if spec.rules.len() > MAX_RULES {
            let cause =
                format!("{} rules are more than the limit of {MAX_RULES}", spec.rules.len());
            return Err(Problem::new("spec.rules", cause));
        }
        let rules = spec.rules.iter().zip(0..).map(|(rule, place)| {
            GroupRule::parse(rule, place).map_err(|Problem { field, cause }| {
                Problem::new(format!("spec.rules[{place}].{field}"), cause)
            })
        });
        Ok(Self {
            name: id.name.clone(),
            network: id.sibling(&spec.wireguard_ref),
            selector: Selector::parse("spec.peerSelector", &spec.peer_selector)?,
            rules: rules.collect::<Result<_, _>>()?,
            form: Form::Spec,
        })
    }

    fn closing(object: &WireguardPolicy, problem: Problem) -> Self {
        let reject_all = AccessRule { action: "Reject".to_owned(), ..AccessRule::default() };
        Self {
            name: object.name().to_owned(),
            network: object.network(),
            selector: Selector::parse("", &object.spec.peer_selector).unwrap_or_default(),
            rules: GroupRule::parse(&reject_all, 0).into_iter().collect(),
            form: Form::Closed(problem),
        }
    }
}

impl GroupRule {
    pub fn accepts(&self) -> bool {
        self.written.rule.accept
    }

    /// The old lists take an empty text and the port 0 for unset. Here they are mistakes, as from a
    /// template whose variable was missing, and would match everything.
    fn parse(
        AccessRule { action, protocol, to }: &AccessRule,
        place: u16,
    ) -> Result<Self, Problem> {
        let named =
            [to.ip.is_some() || to.host.is_some(), to.service.is_some(), to.peers.is_some()];
        let mistakes = [
            (action.trim().is_empty(), "action", "missing: write Accept or Reject"),
            (
                named.iter().filter(|is| **is).count() > 1,
                "to",
                "name one of ip or host, service and peers",
            ),
            (to.ip.as_ref().is_some_and(|ip| ip.trim().is_empty()), "to.ip", "empty"),
            (
                to.service.as_ref().is_some_and(|one| one.name.is_empty()),
                "to.service.name",
                "missing",
            ),
            (to.port == Some(0), "to.port", "0 is not from 1 to 65535"),
        ];
        if let Some((_, field, cause)) = mistakes.into_iter().find(|(is_made, ..)| *is_made) {
            return Err(Problem::new(field, cause));
        }
        let destination = Destination {
            ip: to.ip.clone().unwrap_or_default(),
            port: to.port.unwrap_or_default(),
            end_port: to.end_port.unwrap_or_default(),
            service: to.service.clone().unwrap_or_default(),
        };
        let plain =
            PolicyRule { action: action.clone(), protocol: protocol.clone(), to: destination };
        let peers =
            to.peers.as_ref().map(|peers| Selector::parse("to.peers", peers)).transpose()?;
        let written = parse_rule(&plain, place)?;
        let host = to.host.as_ref().map(|text| match written.rule.accept {
            true => HostPattern::parse(text.trim()),
            false => {
                Err("a Reject cannot name a host: a connection by address would evade it".into())
            }
        });
        let host = host.transpose().map_err(|cause| Problem::new("to.host", cause))?;
        Ok(Self { written, peers, host })
    }
}

impl fmt::Display for GroupRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.peers {
            None if let Some(host) = &self.host => {
                let bound = self.written.rule.to.map(|prefix| format!(" within {prefix}"));
                self.written.rule.describe(f, Some(format!("{host}{}", bound.unwrap_or_default())))
            }
            None => self.written.fmt(f),
            Some(all) if all.selects_all() => {
                self.written.rule.describe(f, Some("every peer".into()))
            }
            Some(selector) => self.written.rule.describe(f, Some(format!("peers with {selector}"))),
        }
    }
}

/// The policies of one network, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policies {
    all: Vec<Policy>,
    /// By a label's key and value, the policies that need it. With this, finding a peer's policies does
    /// not cost a test of each.
    by_label: HashMap<String, HashMap<String, Vec<usize>>>,
    unindexed: Vec<usize>,
}

impl Policies {
    /// Those of `objects` whose form in force is for `network`.
    pub fn of<'a>(
        network: &ObjectId,
        objects: impl IntoIterator<Item = &'a WireguardPolicy>,
    ) -> Self {
        let may_be_for = |object: &&WireguardPolicy| {
            let recorded = object.status.accepted.iter().map(|record| &record.spec);
            recorded.chain([&object.spec]).any(|spec| spec.wireguard_ref == network.name)
        };
        let parsed = objects.into_iter().filter(may_be_for).map(Policy::of);
        let mut all: Vec<Policy> = parsed.filter(|policy| policy.network == *network).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        let mut policies = Self::default();
        for (index, policy) in all.iter().enumerate() {
            let Some((key, values)) = policy.selector.needs() else {
                policies.unindexed.push(index);
                continue;
            };
            let by_value = policies.by_label.entry(key.to_owned()).or_default();
            for value in values.iter().collect::<BTreeSet<_>>() {
                by_value.entry(value.clone()).or_default().push(index);
            }
        }
        Self { all, ..policies }
    }

    pub fn all(&self) -> &[Policy] {
        &self.all
    }

    pub fn rules(&self) -> impl Iterator<Item = &GroupRule> {
        self.all.iter().flat_map(|policy| &policy.rules)
    }

    /// The indexes in [`Self::all`] of those that select a peer, in order.
    pub fn selecting(&self, labels: &Labels) -> Vec<usize> {
        let indexed = labels.iter().filter_map(|(key, value)| self.by_label.get(key)?.get(value));
        let mut found: Vec<usize> = indexed.flatten().chain(&self.unindexed).copied().collect();
        found.retain(|index| self.all[*index].selector.matches(labels));
        found.sort_unstable();
        found
    }
}
