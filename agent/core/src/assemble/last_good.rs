//! What a gateway remembers of its inputs, so that one that is refused, missing or stale never opens
//! what was closed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wgnode_api::{NetworkRecord, ObjectId, PolicyRule, Wireguard};

use super::inputs::{Inputs, NetworkInput};
use super::known_policies::KnownPolicies;
use crate::policy::{self, Policy, Restrictions, Services};
use crate::settings::rejects_by_default;

/// The most lists of rules that a network collects while none of its edits is accepted. Dropping one
/// could open something, so past this number its default policy rejects everything.
const MOST_UNACCEPTED: usize = 32;
/// Past this number of Services, those that no rule names any more are forgotten.
const MOST_SERVICES: usize = 1024;

/// It holds no secret. It is stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastGood {
    networks: BTreeMap<ObjectId, KnownNetwork>,
    /// The last addresses of the Services that rules have named, for each family.
    services: Services,
    policies: KnownPolicies,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct KnownNetwork {
    record: NetworkRecord,
    /// Every other list of default rules that was seen since a spec was last accepted. A gateway
    /// cannot tell which edit will be refused, so it applies them all.
    unaccepted: Vec<Vec<PolicyRule>>,
    isolates_peers: bool,
    rejects_by_default: bool,
    /// Whether policies could not be listed when the network was first seen, nor since.
    has_never_seen_policies: bool,
}

impl LastGood {
    /// Gives a network that has lost its record the last one, as after a status was wiped.
    pub fn restore_record(&self, input: &mut NetworkInput) {
        if input.settings().is_none() {
            let known = self.networks.get(&input.wireguard.id());
            input.wireguard.status.accepted = known.map(|known| known.record.clone());
            input.is_accepted = false;
        }
    }

    /// Remembers `inputs`, and restricts them by what was remembered before.
    pub fn restrict(&mut self, inputs: &mut Inputs) {
        let (mut before, lacks_list) =
            (std::mem::take(&mut self.networks), inputs.policy_error.is_some());
        self.policies.restore(&mut inputs.policies, lacks_list);
        for input in &mut inputs.networks {
            let id = input.wireguard.id();
            let Some(known) = KnownNetwork::after(before.remove(&id), input, lacks_list) else {
                continue;
            };
            let lists = known.unaccepted.iter().filter_map(|rules| policy::parse(rules).ok()?);
            input.restrictions = Restrictions {
                rule_lists: lists.collect(),
                rejects_by_default: known.rejects_by_default,
                lacks_policies: known.has_never_seen_policies
                    && input.wireguard.status.policies > 0,
                ..Restrictions::default()
            };
            input.isolates_peers = known.isolates_peers;
            self.networks.insert(id, known);
        }
        let former = Arc::new(self.remember_services(inputs));
        for input in &mut inputs.networks {
            input.restrictions.former_services = Arc::clone(&former);
        }
    }

    /// The networks as they were last seen, with empty specs. They stand in for resources that
    /// cannot be read.
    pub fn networks(&self) -> impl Iterator<Item = Wireguard> {
        self.networks.iter().map(|(id, known)| {
            let mut wireguard = Wireguard::named(id);
            wireguard.status.accepted = Some(known.record.clone());
            wireguard
        })
    }

    /// The same for the Services that rules name.
    pub fn services(&self) -> &Services {
        &self.services
    }

    /// Returns the remembered addresses that their Services no longer have.
    fn remember_services(&mut self, inputs: &Inputs) -> Services {
        let named = named_services(inputs);
        if self.services.len() > MOST_SERVICES {
            self.services.retain(|id, _| named.contains(id));
        }
        named.into_iter().for_each(|id| _ = self.services.entry(id).or_default());

        let in_use: HashSet<&IpAddr> = inputs.services.values().flatten().collect();
        let mut former = Services::new();
        for (id, addresses) in &mut self.services {
            let now = inputs.services.get(id).map_or(&[][..], Vec::as_slice);
            // An address is forgotten once its Service has another of that family, or another
            // Service has it.
            let is_replaced = |old: &IpAddr| now.iter().any(|new| new.is_ipv4() == old.is_ipv4());
            addresses.retain(|old| !is_replaced(old) && !in_use.contains(old));
            former.extend((!addresses.is_empty()).then(|| (id.clone(), addresses.clone())));
            addresses.extend(now);
        }
        self.services.retain(|_, addresses| !addresses.is_empty());
        former
    }
}

impl KnownNetwork {
    /// `None` for a network without a usable record.
    fn after(before: Option<Self>, input: &NetworkInput, lacks_list: bool) -> Option<Self> {
        let (spec, status) = (&input.wireguard.spec, &input.wireguard.status);
        let record = input.settings().and(status.accepted.clone())?;
        let has_never_seen_policies =
            lacks_list && before.as_ref().is_none_or(|before| before.has_never_seen_policies);
        let before = before.filter(|_| !input.is_accepted).unwrap_or_default();
        let isolates_peers =
            before.isolates_peers || before.record.peer_isolation || spec.peer_isolation;
        let rejects_by_default = before.rejects_by_default
            || before.record.rejects_by_default
            || rejects_by_default(spec) != Ok(false);

        // The last record counts too, since the present one may be older, as after a rollback.
        let mut unaccepted = before.unaccepted;
        for rules in [&before.record.egress_network_policies, &spec.egress_network_policies] {
            let is_new = *rules != record.egress_network_policies && !unaccepted.contains(rules);
            if is_new && matches!(policy::parse(rules), Ok(Some(_))) {
                unaccepted.push(rules.clone());
            }
        }
        if unaccepted.len() > MOST_UNACCEPTED {
            unaccepted = vec![vec![PolicyRule::default()]];
        }
        Some(Self {
            record,
            unaccepted,
            isolates_peers,
            rejects_by_default,
            has_never_seen_policies,
        })
    }
}

fn named_services(inputs: &Inputs) -> BTreeSet<ObjectId> {
    let mut named = BTreeSet::new();
    for input in &inputs.networks {
        let (id, accepted) = (input.wireguard.id(), input.settings().and_then(|all| all.rules));
        let own = input.peers.values().flatten().filter_map(|member| member.rules.as_ref());
        let lists = accepted.iter().chain(&input.restrictions.rule_lists).chain(own);
        named.extend(lists.flatten().filter_map(|rule| rule.service(&id)));
    }
    for Policy { network, rules, .. } in inputs.policies.iter().map(Policy::of) {
        named.extend(rules.iter().filter_map(|rule| rule.written.service(&network)));
    }
    named
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::assemble::tests::{id, inputs, network};
    use crate::policy::Protocol;

    const HOSTS: [[u8; 4]; 3] = [[192, 0, 2, 1], [192, 0, 2, 2], [192, 0, 2, 3]];

    fn all_but(host: u8) -> Value {
        json!([{"action": "Reject", "to": {"ip": format!("192.0.2.{host}")}}, {"action": "Accept"}])
    }

    /// A network that has the record of `accepted`, and has since been edited to `spec`.
    fn edited(accepted: Value, spec: Value) -> NetworkInput {
        let mut input = network("vpn", accepted);
        input.wireguard.spec = serde_json::from_value(spec).unwrap();
        NetworkInput { is_accepted: false, ..input }
    }

    /// Which of [`HOSTS`] a peer without rules of its own reaches.
    fn reached(
        memory: &mut LastGood,
        input: NetworkInput,
        services: &[(&str, usize)],
    ) -> [bool; 3] {
        let mut input = input.with_peer("laptop", json!({}));
        memory.restore_record(&mut input);
        let services = services.iter().map(|(name, host)| (id(name), vec![HOSTS[*host].into()]));
        let mut inputs = Inputs { services: Arc::new(services.collect()), ..inputs([input]) };
        memory.restrict(&mut inputs);
        let network = inputs.desired().networks.remove(0);
        let laptop = network.members().next().unwrap();
        HOSTS.map(|host| network.accepts(laptop, host.into(), Some(Protocol::Tcp), 80))
    }

    #[test]
    fn an_edit_closes_at_once_and_opens_only_once_it_is_accepted() {
        let (mut memory, first) =
            (LastGood::default(), json!({"egressNetworkPolicies": all_but(1)}));
        for (spec, open) in [
            (json!({"egressNetworkPolicies": all_but(2), "mtu": "1"}), [false, false, true]),
            (json!({}), [false, false, true]),
            (json!({"egressNetworkPolicies": [{"to": {"ip": "nowhere"}}]}), [false, false, true]),
        ] {
            assert_eq!(reached(&mut memory, edited(first.clone(), spec), &[]), open);
        }
        let accepted = network("vpn", json!({"egressNetworkPolicies": all_but(3)}));
        assert_eq!(reached(&mut memory, accepted, &[]), [true, true, false]);
    }

    #[test]
    fn a_record_that_is_wiped_or_rolled_back_opens_nothing() {
        let mut memory = LastGood::default();
        reached(&mut memory, network("vpn", json!({"egressNetworkPolicies": all_but(1)})), &[]);
        let rolled_back = edited(json!({}), json!({"mtu": "1"}));
        let mut wiped = rolled_back.clone();
        wiped.wireguard.status.accepted = None;
        for input in [wiped, rolled_back] {
            assert_eq!(reached(&mut memory, input, &[]), [false, true, true]);
        }
    }

    #[test]
    fn isolation_holds_from_the_spec_until_an_edit_without_it_is_accepted() {
        let mut memory = LastGood::default();
        let mut is_isolated = |input| {
            let mut inputs = inputs([input]);
            memory.restrict(&mut inputs);
            inputs.desired().networks[0].settings.peer_isolation
        };
        assert!(is_isolated(edited(json!({}), json!({"peerIsolation": true}))));
        assert!(is_isolated(edited(json!({}), json!({}))));
        assert!(!is_isolated(network("vpn", json!({}))));
    }

    #[test]
    fn too_many_unaccepted_edits_close_everything() {
        let mut memory = LastGood::default();
        for count in 1..=MOST_UNACCEPTED + 2 {
            let spec = json!({"egressNetworkPolicies": all_but(100 + count as u8)});
            let open = reached(&mut memory, edited(json!({}), spec), &[]);
            assert_eq!(open, [count <= MOST_UNACCEPTED; 3], "{count}");
        }
    }

    #[test]
    fn a_rejected_service_stays_closed_until_it_has_another_address_or_another_has_its_address() {
        let rules = json!([
            {"action": "Reject", "to": {"service": {"name": "db"}}},
            {"action": "Accept", "to": {"service": {"name": "web"}}},
            {"action": "Accept", "to": {"ip": "192.0.2.0/30"}, "protocol": "UDP"},
            {"action": "Reject", "to": {"ip": "192.0.2.3"}},
            {"action": "Accept"},
        ]);
        let mut memory = LastGood::default();
        for (services, open) in [
            (&[("db", 0), ("web", 2)][..], [false, true, true]),
            (&[], [false, true, false]),
            (&[("db", 1)], [true, false, false]),
            (&[("cache", 1)], [true, true, false]),
        ] {
            // The memory goes through JSON, as it does when a gateway restarts.
            memory = serde_json::from_value(json!(memory)).unwrap();
            let input = network("vpn", json!({"egressNetworkPolicies": rules}));
            assert_eq!(reached(&mut memory, input, services), open, "{services:?}");
        }
    }
}
