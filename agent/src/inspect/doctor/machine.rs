//! Checks of the machine that apply both before an install and on a running gateway.

use aya::util::KernelVersion;
use ipnetwork::IpNetwork;
use wgnode_abi::flow::PORTS;
use wgnode_core::guard::{ReservedKind, conflict};
use wgnode_core::pool::Family;

use super::checks::Checks;
use super::facts::MachineFacts;
use crate::node::firewall::Blocker;
use crate::node::topology::Topology;
use crate::node::{self, OVERHEAD, uplinks};

/// The MTU that wg-quick picks on an Ethernet link, if the config names none.
const DEFAULT_CLIENT_MTU: u16 = 1420;

pub fn check(topology: &Topology, facts: &MachineFacts, checks: &mut Checks) {
    let release = &facts.kernel_release;
    if facts.kernel_version.is_some_and(|found| found < KernelVersion::new(6, 1, 0)) {
        checks.broken("kernel", format!("Linux {release} is older than 6.1"), "use a newer kernel");
    } else {
        checks.ok("kernel", format!("Linux {release}"));
    }
    reverse_path(topology, facts, checks);
    nat_ports(facts, checks);

    if let Some((count, max)) = facts.conntrack
        && max > 0
        && 10 * count >= 9 * max
    {
        let cause = format!(
            "conntrack holds {count} of {max} entries, and drops new connections when it is full"
        );
        let fix = format!("sysctl -w net.netfilter.nf_conntrack_max={}", 4 * max);
        checks.broken("conntrack", cause, fix);
    }
}

/// Strict `rp_filter` is harmless where routing is symmetric, so it is reported only after a drop.
fn reverse_path(topology: &Topology, facts: &MachineFacts, checks: &mut Checks) {
    const STRICT: u8 = 1;
    // The kernel applies the greater of a device's value and that of `all`.
    let mode = |device: &str| facts.rp_filter.get("all").max(facts.rp_filter.get(device));
    let strict = uplinks::uplinks(topology).find(|link| mode(&link.name) == Some(&STRICT));
    match strict.filter(|_| facts.reverse_path_drops > 0) {
        Some(link) => {
            let cause = format!(
                "rp_filter is strict on {}, and the node has dropped {} packets that came by \
                 another way than their replies would take, which may be clients' or servers'",
                link.name, facts.reverse_path_drops
            );
            checks.warning("rp-filter", cause, "sysctl -w net.ipv4.conf.all.rp_filter=2");
        }
        None => checks.ok("rp-filter", "it has dropped nothing"),
    }
}

fn nat_ports(facts: &MachineFacts, checks: &mut Checks) {
    let (first, last) = (PORTS.start, PORTS.end - 1);
    match facts.ephemeral_ports {
        Some((low, high)) if low <= last && high >= first => {
            let cause = format!(
                "the node's own ports, {low} to {high}, overlap the NAT's, {first} to {last}, so \
                 its connections take room in the NAT's table"
            );
            let fix = "sysctl -w net.ipv4.ip_local_port_range='32768 60999'";
            checks.warning("nat-ports", cause, fix);
        }
        _ => checks.ok("nat-ports", format!("the node leaves ports {first} to {last} to the NAT")),
    }
}

pub fn forwarding_chains<'a>(blockers: impl IntoIterator<Item = &'a Blocker>, checks: &mut Checks) {
    for blocker in blockers {
        checks.broken("firewall", blocker.forwarding_cause(), blocker.forwarding_fix());
    }
}

/// Only a warning, since rules are not evaluated: one that names no port may still accept the packets.
pub fn input_chains(port: u16, blockers: &[Blocker], checks: &mut Checks) {
    for blocker in blockers.iter().filter(|blocker| blocker.covers(Family::V4)) {
        let cause = format!(
            "the firewall's chain {} in table {} drops by default, and no rule names UDP port {port}",
            blocker.chain, blocker.table
        );
        checks.warning("firewall", cause, blocker.port_fix(port));
    }
}

/// Checks that a client's largest packet fits the uplink. `configured` is the network's `spec.mtu`.
pub fn mtu(configured: Option<u16>, topology: &Topology, checks: &mut Checks) {
    let ([ipv4_overhead, ipv6_overhead], uplink) = (OVERHEAD, node::uplink_mtu(topology));
    let client = u32::from(configured.unwrap_or(DEFAULT_CLIENT_MTU));
    if client + ipv4_overhead <= uplink {
        return checks.ok("mtu", format!("{client} fits the uplink's {uplink}"));
    }
    let cause = format!(
        "clients use an MTU of {client}, which with WireGuard's {ipv4_overhead} bytes does not fit \
         the uplink's {uplink}"
    );
    let safe = uplink.saturating_sub(ipv6_overhead);
    checks.warning(
        "mtu",
        cause,
        format!("set spec.mtu to \"{safe}\", and hand out the configs again"),
    );
}

/// Describes each of `prefixes` that overlaps an address or a route which wgnode did not create.
pub fn overlaps(
    prefixes: impl IntoIterator<Item = IpNetwork>,
    topology: &Topology,
) -> impl Iterator<Item = String> {
    let mut foreign = topology.reserved(None);
    foreign.retain(|reserved| reserved.kind != ReservedKind::Network);
    prefixes.into_iter().filter_map(move |prefix| conflict(prefix, &foreign))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect::fixtures::{self, assert_finds, assert_healthy};
    use crate::inspect::model::Finding;
    use crate::inspect::model::Level::{Broken, Warning};

    fn findings(change: impl FnOnce(&mut Topology, &mut MachineFacts)) -> Vec<Finding> {
        let (mut topology, mut facts) = (fixtures::topology(), MachineFacts::healthy());
        change(&mut topology, &mut facts);
        let mut checks = Checks::default();
        check(&topology, &facts, &mut checks);
        checks.findings
    }

    #[test]
    fn a_kernel_before_6_1_is_broken_and_an_unknown_version_is_not() {
        let with = |version| findings(|_, facts| facts.kernel_version = version);
        let old = with(Some(KernelVersion::new(5, 15, 200)));
        assert_finds(&old, Broken, "kernel", "older than 6.1", "newer kernel");
        assert_healthy(&with(Some(KernelVersion::new(6, 1, 0))));
        assert_healthy(&with(None));
    }

    #[test]
    fn rp_filter_is_reported_only_when_it_is_strict_in_effect_and_has_dropped_packets() {
        let with = |all, uplink, drops| {
            findings(|_, facts| {
                facts.rp_filter = [("all".to_owned(), all), ("eth0".to_owned(), uplink)].into();
                facts.reverse_path_drops = drops;
            })
        };
        for strict in [with(1, 0, 7), with(0, 1, 7)] {
            let cause = "strict on eth0, and the node has dropped 7";
            assert_finds(&strict, Warning, "rp-filter", cause, "all.rp_filter=2");
        }
        for harmless in [with(1, 1, 0), with(2, 1, 7), with(1, 2, 7), with(0, 0, 7)] {
            assert_healthy(&harmless);
        }
    }

    #[test]
    fn ephemeral_ports_may_touch_the_nats_range_but_not_overlap_it() {
        let with = |low, high| findings(|_, facts| facts.ephemeral_ports = Some((low, high)));
        assert_healthy(&with(1024, 11_999));
        assert_healthy(&with(20_000, 65_535));
        assert_finds(&with(1024, 12_000), Warning, "nat-ports", "1024 to 12000", "32768 60999");
        assert_finds(&with(19_999, 65_535), Warning, "nat-ports", "19999 to 65535", "32768 60999");
    }

    #[test]
    fn conntrack_is_broken_from_nine_tenths_full_unless_it_has_no_limit() {
        let with = |conntrack| findings(|_, facts| facts.conntrack = conntrack);
        assert_finds(&with(Some((900, 1000))), Broken, "conntrack", "900 of 1000", "max=4000");
        for fine in [Some((899, 1000)), Some((900, 0)), None] {
            assert_healthy(&with(fine));
        }
    }

    #[test]
    fn the_mtu_must_fit_over_ipv4_and_the_suggested_one_fits_over_ipv6_too() {
        let with = |configured, uplink| {
            let (mut topology, mut checks) = (fixtures::topology(), Checks::default());
            topology.links[0].mtu = uplink;
            mtu(configured, &topology, &mut checks);
            checks.findings
        };
        assert_healthy(&with(None, 1480));
        assert_healthy(&with(Some(1340), 1400));
        assert_finds(&with(None, 1479), Warning, "mtu", "MTU of 1420", "\"1399\"");
        assert_finds(&with(Some(1341), 1400), Warning, "mtu", "the uplink's 1400", "\"1320\"");
    }
}
