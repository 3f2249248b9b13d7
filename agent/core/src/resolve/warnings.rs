//! Settings that are valid, and give a client config that cannot work.

use ipnetwork::IpNetwork;
use wgnode_api::Problem;

use crate::fields::{Host, List};
use crate::settings::NetworkSettings;

/// `dns` and `allowed_ips` are the object's own, so that a network's mistake is reported only once.
pub(super) fn of_config(
    network: &NetworkSettings,
    dns: Option<&List<Host>>,
    allowed_ips: Option<&List<IpNetwork>>,
) -> Vec<Problem> {
    let mut warnings = Vec::new();
    if dns.is_some_and(|dns| dns.items.iter().all(|host| host.address().is_none())) {
        let cause =
            "has no address; clients take a name for a search domain, and get no DNS server";
        warnings.push(Problem::new("spec.dns", cause));
    }
    let is_routed = |server: &_| {
        allowed_ips.is_none_or(|list| {
            list.is_auto() || list.items.iter().any(|prefix| prefix.contains(*server))
        })
    };
    if let Some(server) = network.resolvers().next().filter(|server| !is_routed(server)) {
        let cause = format!("leaves out {server}, the DNS server of the peerDomain");
        warnings.push(Problem::new("spec.allowedIPs", cause));
    }
    if let Some(endpoint) = network.endpoint_host.as_ref().and_then(Host::address) {
        // With a default route, wg-quick keeps the tunnel's own packets out of it.
        let covering = allowed_ips
            .iter()
            .flat_map(|list| &list.items)
            .filter(|prefix| prefix.contains(endpoint));
        if let Some(widest) =
            covering.min_by_key(|prefix| prefix.prefix()).filter(|prefix| prefix.prefix() > 0)
        {
            let cause = format!(
                "{widest} covers the endpoint {endpoint}, so wg-quick on Linux routes the tunnel into itself"
            );
            warnings.push(Problem::new("spec.allowedIPs", cause));
        }
    }
    warnings
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_name_as_the_only_dns_server_and_a_route_over_the_endpoint_are_warned_of() {
        for (spec, fields) in [
            (json!({"dns": "192.0.2.53, corp.example", "allowedIPs": "10.0.0.0/8"}), &[][..]),
            (json!({"allowedIPs": "192.0.2.0/24, 0.0.0.0/0"}), &[]),
            (json!({"dns": "ns.example.com"}), &["spec.dns"]),
            (json!({"allowedIPs": "192.0.2.0/24, ::/0"}), &["spec.allowedIPs"]),
        ] {
            let mut network = NetworkSettings::parse(&from_value(spec.clone()).unwrap()).unwrap();
            network.endpoint_host = Some(Host::Address([192, 0, 2, 1].into()));
            let found = of_config(&network, network.dns.as_ref(), network.allowed_ips.as_ref());
            assert!(found.iter().map(|warning| &warning.field).eq(fields), "{spec}: {found:?}");
        }
    }
}
