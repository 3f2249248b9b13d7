//! Checks of a machine on which wgnode does not run. They assume a network with the default settings.

use wgnode_core::settings::{DEFAULT_POOL, DEFAULT_PORT};

use super::checks::Checks;
use super::facts::{PreinstallFacts, PrivilegedFacts};
use super::machine;
use crate::node::topology::{Link, Topology};

pub fn check(topology: &Topology, facts: &PreinstallFacts, checks: &mut Checks) {
    if facts.has_kernel_wireguard {
        checks.ok("wireguard", "the kernel has it");
    } else if facts.has_tun {
        checks.ok("wireguard", "the kernel has none, so the slower userspace device will serve");
    } else {
        let cause = "there is neither the kernel's WireGuard nor /dev/net/tun";
        checks.broken("wireguard", cause, "modprobe wireguard");
    }

    match &facts.privileged {
        Some(privileged) => bpf_and_firewall(privileged, checks),
        None => {
            checks.warning("bpf", "only root can check eBPF and the firewall", "run this with sudo")
        }
    }

    match &facts.forwarding {
        Ok(true) => checks.ok("forwarding", "on"),
        Ok(false) => checks.ok("forwarding", "off; wgnode will turn it on"),
        Err(error) => checks.broken("forwarding", error, "mount /proc"),
    }

    // A WireGuard device outlives the process that made it, and keeps its port.
    if facts.is_default_port_in_use && !topology.links.iter().any(Link::is_ours) {
        let cause = format!("UDP port {DEFAULT_PORT} is in use");
        checks.warning("listen-port", cause, "free it, or set spec.agentListenPort");
    }
    checks.otherwise_ok("listen-port", format!("nothing else has UDP port {DEFAULT_PORT}"));

    for overlap in machine::overlaps(DEFAULT_POOL.parse().ok(), topology) {
        checks.warning("routes", format!("the default pool {overlap}"), "set spec.peerCIDR");
    }
    checks.otherwise_ok("routes", format!("the default pool {DEFAULT_POOL} is free"));
    machine::mtu(None, topology, checks);
}

fn bpf_and_firewall(facts: &PrivilegedFacts, checks: &mut Checks) {
    match &facts.bpf {
        Ok(()) => checks.ok("bpf", "the kernel loads tc programs"),
        Err(error) => checks.broken(
            "bpf",
            format!("the kernel refuses a tc program: {error}"),
            "allow bpf(), and use a kernel with CONFIG_NET_CLS_BPF",
        ),
    }
    machine::forwarding_chains(&facts.forwarding_blockers, checks);
    machine::input_chains(DEFAULT_PORT, &facts.port_blockers, checks);
    checks.otherwise_ok("firewall", "nothing drops peers' packets by default");
}

#[cfg(test)]
mod tests {
    use wgnode_core::pool::Family;

    use super::*;
    use crate::inspect::fixtures::{self, DEVICE, UPLINK, assert_finds, assert_healthy, blocker};
    use crate::inspect::model::Finding;
    use crate::inspect::model::Level::{Broken, Warning};

    fn findings(change: impl FnOnce(&mut Topology, &mut PreinstallFacts)) -> Vec<Finding> {
        let privileged =
            PrivilegedFacts { bpf: Ok(()), forwarding_blockers: vec![], port_blockers: vec![] };
        let mut facts = PreinstallFacts {
            has_kernel_wireguard: true,
            has_tun: true,
            privileged: Some(privileged),
            forwarding: Ok(true),
            is_default_port_in_use: false,
        };
        let (mut topology, mut checks) = (fixtures::topology(), Checks::default());
        change(&mut topology, &mut facts);
        check(&topology, &facts, &mut checks);
        checks.findings
    }

    fn as_root(change: impl FnOnce(&mut PrivilegedFacts)) -> Vec<Finding> {
        findings(|_, facts| change(facts.privileged.as_mut().unwrap()))
    }

    #[test]
    fn either_the_kernels_wireguard_or_a_tun_device_is_enough() {
        let with = |has| findings(|_, facts| (facts.has_kernel_wireguard, facts.has_tun) = has);
        assert_healthy(&with((true, false)));
        assert_healthy(&with((false, true)));
        assert_finds(&with((false, false)), Broken, "wireguard", "neither", "modprobe");
    }

    #[test]
    fn without_root_the_firewall_is_not_declared_fine() {
        let found = findings(|_, facts| facts.privileged = None);
        assert_finds(&found, Warning, "bpf", "only root", "sudo");
        assert!(found.iter().all(|finding| finding.check != "firewall"));
    }

    #[test]
    fn a_kernel_that_refuses_tc_programs_is_broken() {
        let found = as_root(|facts| facts.bpf = Err("EPERM".to_owned()));
        assert_finds(&found, Broken, "bpf", "EPERM", "CONFIG_NET_CLS_BPF");
    }

    #[test]
    fn a_forwarding_chain_that_drops_is_broken_and_an_ipv4_input_chain_is_a_warning() {
        let found = as_root(|facts| facts.forwarding_blockers.push(blocker(Family::V4, "FORWARD")));
        assert_finds(&found, Broken, "firewall", "FORWARD", "iptables -I FORWARD");
        let input = |family| as_root(|facts| facts.port_blockers.push(blocker(family, "INPUT")));
        assert_finds(&input(Family::V4), Warning, "firewall", "UDP port 51820", "--dport 51820");
        assert_healthy(&input(Family::V6));
    }

    #[test]
    fn forwarding_may_be_off_since_wgnode_turns_it_on() {
        assert_healthy(&findings(|_, facts| facts.forwarding = Ok(false)));
        let found = findings(|_, facts| facts.forwarding = Err("no such file".to_owned()));
        assert_finds(&found, Broken, "forwarding", "no such file", "mount /proc");
    }

    #[test]
    fn the_default_port_and_pool_must_be_free_unless_wgnode_itself_has_them() {
        let found = findings(|_, facts| facts.is_default_port_in_use = true);
        assert_finds(&found, Warning, "listen-port", "51820 is in use", "agentListenPort");
        let found = findings(|node, _| node.routes.push(fixtures::route("10.8.0.0/24", UPLINK)));
        assert_finds(&found, Warning, "routes", "default pool 10.8.0.0/24 overlaps", "peerCIDR");

        assert_healthy(&findings(|node, facts| {
            facts.is_default_port_in_use = true;
            node.links.push(fixtures::wireguard_link(DEVICE, "vpn"));
            node.routes.push(fixtures::route("10.8.0.0/24", DEVICE));
        }));
    }
}
