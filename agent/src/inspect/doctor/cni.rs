//! Checks of what the node's CNI does to peers' packets. Its settings in the cluster are for
//! `admin::platform` to check.

use ipnetwork::IpNetwork;

use super::checks::Checks;
use super::facts::MachineFacts;
use crate::node::topology::Topology;
use crate::node::uplinks::is_left_to_the_cni;

/// CNIs that forward with eBPF: the name, a device that shows that it runs here, and what it needs.
const EBPF_CNIS: [(&str, &str, &str); 2] = [
    (
        "Cilium",
        "cilium_host",
        "set its MTU by hand, and without kube-proxy bpf.lbExternalClusterIP",
    ),
    ("Calico's eBPF mode", "bpfin.cali", "add wgn.* to its bpfL3IfacePattern"),
];

/// `pools` are as the node routes them.
pub fn check(topology: &Topology, facts: &MachineFacts, pools: &[IpNetwork], checks: &mut Checks) {
    for (cni, _, fix) in
        EBPF_CNIS.iter().filter(|(_, device, _)| topology.link_named(device).is_some())
    {
        let cause = format!("{cni} runs here, and needs settings that a node does not show");
        checks.warning("cni", cause, format!("{fix}; `wgnode doctor --cluster` checks that"));
    }
    if let Some(exempt) = &facts.aws_snat_exemptions {
        for pool in pools
            .iter()
            .filter(|pool| pool.is_ipv4() && !exempt.iter().any(|base| is_within(**pool, base)))
        {
            let cause = format!(
                "the AWS VPC CNI gives packets between the peers of {pool} the node's address"
            );
            checks.warning(
                "cni",
                cause,
                format!("add {pool} to its AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS"),
            );
        }
    }
    let has_routes = |index| topology.routes_on(index).next().is_some();
    match topology
        .links
        .iter()
        .any(|link| has_routes(link.index) && is_left_to_the_cni(topology, link))
    {
        true => {
            checks.otherwise_ok("cni", "this node's own pods see peers' addresses, not the node's")
        }
        false => checks.otherwise_ok("cni", "nothing needs a setting"),
    }
}

/// `base` is what a rule compares addresses with: the whole bytes of a prefix, or all four, masked.
fn is_within(pool: IpNetwork, base: &[u8]) -> bool {
    let IpNetwork::V4(pool) = pool else { return false };
    let masked = |length: u8| (pool.ip().to_bits() & !(u32::MAX >> length)).to_be_bytes();
    let is_whole_bytes = (1..4).contains(&base.len()) && pool.ip().octets().starts_with(base);
    is_whole_bytes && 8 * base.len() <= pool.prefix().into()
        || (1..=pool.prefix()).any(|length| masked(length) == base)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect::fixtures::{link, topology};

    fn fixes(topology: &Topology, facts: &MachineFacts) -> String {
        let mut checks = Checks::default();
        check(topology, facts, &["10.8.0.0/24".parse().unwrap()], &mut checks);
        checks.findings.into_iter().filter_map(|finding| finding.fix).collect()
    }

    #[test]
    fn an_ebpf_cni_is_told_what_to_set() {
        for (device, setting) in [("cilium_host", "lbExternalClusterIP"), ("bpfin.cali", "wgn.*")] {
            let mut topology = topology();
            topology.links.push(link(7, device));
            assert!(fixes(&topology, &MachineFacts::healthy()).contains(setting));
        }
    }

    #[test]
    fn the_aws_cnis_snat_is_reported_unless_a_rule_exempts_the_pool() {
        for (base, is_exempt) in [
            (&[10, 0][..], false),
            (&[10, 8, 0], true),
            (&[10], true),
            (&[10, 8, 0, 0], true),
            (&[172, 16, 0, 0], false),
        ] {
            let facts = MachineFacts {
                aws_snat_exemptions: Some(vec![base.to_vec()]),
                ..MachineFacts::healthy()
            };
            assert_eq!(fixes(&topology(), &facts).is_empty(), is_exempt, "{base:?}");
        }
    }
}
