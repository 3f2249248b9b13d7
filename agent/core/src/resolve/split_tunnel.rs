//! `allowedIPs: auto`: the prefixes that a peer may reach, for its client config.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use wgnode_api::{ObjectId, Problem, WireguardPeer};

use super::model::{Environment, Input};
use crate::fields::{Host, List, MAX_LIST};
use crate::policy::{Evaluator, Labels, Rule, Selector, Subject, WrittenRule};
use crate::policy::{accepted_prefixes, aggregate, subtract};
use crate::pool::Family;
use crate::settings::{NetworkSettings, PeerSettings};

pub(super) struct SplitTunnels<'a> {
    peers: &'a [&'a WireguardPeer],
    environment: &'a Environment,
    id: &'a ObjectId,
    network: &'a NetworkSettings,
    evaluator: Evaluator<'a>,
    /// Thousands of peers may have the same rules, and this runs for each change of any peer.
    known: HashMap<Key, Vec<IpNetwork>>,
}

type Key = (Vec<usize>, Option<Vec<WrittenRule>>, Option<Vec<IpAddr>>);

impl<'a> SplitTunnels<'a> {
    pub fn new(input: &'a Input<'_>, id: &'a ObjectId, network: &'a NetworkSettings) -> Self {
        let (peers, environment) = (input.peers, &input.surroundings);
        let named = move |selector: &Selector| peer_prefixes(peers, network, selector);
        let evaluator = network.evaluator(id, &environment.services, named);
        Self { peers, environment, id, network, evaluator, known: HashMap::new() }
    }

    /// The text of `AllowedIPs`, and a warning if it is wider than it should be. `None` unless the
    /// peer or its network says `auto`.
    pub fn of(
        &mut self,
        peer: &WireguardPeer,
        settings: &PeerSettings,
        addresses: &[IpAddr],
    ) -> Option<(String, Option<Problem>)> {
        let network = self.network;
        settings
            .allowed_ips
            .as_ref()
            .or(network.allowed_ips.as_ref())
            .filter(|list| list.is_auto())?;
        let recorded = peer.status.accepted.as_ref().map(|record| &record.allowed_ips);
        if self.environment.are_policies_unknown
            && let Some(text) = recorded.filter(|text| crate::fields::prefixes(text).is_ok())
        {
            return Some((text.clone(), None));
        }

        let labels = Labels::new(peer.metadata.labels.as_ref());
        let dns = settings.dns.as_ref().map(|dns| List::addresses(dns).collect::<Vec<_>>());
        let key = (network.policies.selecting(&labels), settings.rules.clone(), dns);
        let reached = self.known.entry(key).or_insert_with_key(|(_, rules, dns)| {
            let subject = Subject { labels: &labels, rules: rules.as_deref(), dns: dns.as_deref() };
            let rules = self.evaluator.rules(&self.evaluator.profile(subject));
            accepted_prefixes(&rules.at_widest())
        });
        let mut prefixes = reached.clone();
        // A client takes packets only from its AllowedIPs, so they must hold those who may connect to it.
        if self.is_a_target(&labels, settings, addresses) {
            prefixes.extend(peer_prefixes(self.peers, network, &Selector::default()));
        }

        // The tunnel's own packets must stay out of it. With a default route, clients see to that.
        let endpoint = network.endpoint_host.as_ref().and_then(Host::address).map(IpNetwork::from);
        let families: Vec<Family> = addresses.iter().copied().map(Family::of).collect();
        let own =
            aggregate(prefixes).into_iter().filter(|one| families.contains(&Family::of(one.ip())));
        let routed = own.flat_map(|prefix| match prefix.prefix() {
            0 => vec![prefix],
            _ => subtract(prefix, endpoint.as_slice()),
        });
        let text = routed.map(|prefix| prefix.to_string()).collect::<Vec<_>>().join(", ");
        if text.len() <= MAX_LIST {
            return Some((text, None));
        }
        let everything = families.iter().map(|family| family.everything()).collect::<Vec<_>>();
        let cause =
            format!("auto needs more than {MAX_LIST} bytes, so the config has a full tunnel");
        Some((everything.join(", "), Some(Problem::new("spec.allowedIPs", cause))))
    }

    /// Whether a policy or the network's list lets other peers connect to this one, or to its site.
    fn is_a_target(&self, labels: &Labels, settings: &PeerSettings, addresses: &[IpAddr]) -> bool {
        let own = || {
            addresses.iter().copied().map(IpNetwork::from).chain(settings.routes.iter().copied())
        };
        let reaches = |rule: Rule| {
            rule.accept && rule.to.is_none_or(|to| own().any(|own| crate::pool::overlaps(to, own)))
        };
        let names_it = |written: &WrittenRule| {
            written.resolve(self.id, &self.environment.services).any(reaches)
        };
        let by_policy = self.network.policies.rules().any(|rule| match &rule.peers {
            Some(selector) => rule.accepts() && selector.matches(labels),
            None => rule.host.is_none() && names_it(&rule.written),
        });
        !self.network.peer_isolation
            && (by_policy || self.network.rules.iter().flatten().any(names_it))
    }
}

/// A stock client cannot be sent a new config, so other peers are given as the whole pools. Then a new
/// peer is reached at once.
fn peer_prefixes(
    peers: &[&WireguardPeer],
    network: &NetworkSettings,
    selector: &Selector,
) -> Vec<IpNetwork> {
    let is_outside = |address: &IpAddr| !network.pools.iter().any(|pool| pool.contains(*address));
    let outside = peers.iter().flat_map(|peer| {
        let written = [&peer.spec.address, &peer.spec.address_v6];
        let addresses = written.into_iter().filter_map(|text| text.trim().parse().ok());
        (addresses.filter(is_outside))
            .filter(|_| selector.matches(&Labels::new(peer.metadata.labels.as_ref())))
    });
    network.pools.iter().map(|pool| pool.prefix()).chain(outside.map(IpNetwork::from)).collect()
}
