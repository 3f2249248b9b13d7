//! Reads the topology from the kernel.

use std::io::{self, ErrorKind};
use std::net::IpAddr;

use anyhow::{Context, Result};
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::RouteNetlinkMessage::{self, GetAddress, GetLink, GetRoute, GetRule};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::sys::utsname::uname;
use wgnode_core::pool::Family;

use super::model::{Link, Topology};
use super::parse::{self, decode};
use crate::node::netlink::{HEADER, Netlink};

/// How often a dump is tried while the kernel's table keeps changing under it.
const ATTEMPTS: usize = 10;
/// The sizes of the messages' fixed headers, from linux/rtnetlink.h and linux/fib_rules.h.
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
const ROUTE_HEADER: usize = 12;

impl Topology {
    pub fn read() -> Result<Self> {
        let links = dump("links", GetLink(Default::default()), |all: &mut Vec<_>, payload| {
            all.extend(decode(payload, LINK_HEADER).map(parse::link));
        })?;
        let [addresses, floating] =
            dump("addresses", GetAddress(Default::default()), |all: &mut [Vec<_>; 2], payload| {
                let Some(message) = decode(payload, ADDRESS_HEADER) else { return };
                all[usize::from(parse::is_floating(&message))].extend(parse::address(&message));
            })?;
        let (routes, local_routes) =
            dump("routes", GetRoute(Default::default()), |all: &mut (Vec<_>, Vec<_>), payload| {
                let Some(message) = decode(payload, ROUTE_HEADER) else { return };
                all.0.extend(parse::next_hops(&message));
                all.1.extend(parse::local_route(&message));
            })?;
        let rules =
            dump("routing rules", GetRule(Default::default()), |all: &mut Vec<_>, payload| {
                all.extend(decode(payload, ROUTE_HEADER).as_ref().and_then(parse::rule));
            });
        // A kernel without policy routing cannot list rules.
        let is_unsupported = |error: &anyhow::Error| {
            error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == ErrorKind::Unsupported)
        };
        let rules = rules
            .or_else(|error| if is_unsupported(&error) { Ok(Vec::new()) } else { Err(error) })?;
        let (lacks_tcx, transit) = (!has_tcx(), None);
        let all =
            Self { links, addresses, floating, routes, local_routes, rules, lacks_tcx, transit };
        Ok(all.with_transit_set_apart())
    }
}

/// A dump that a change has interrupted may lack entries, and would take programs off a device. The
/// rtnetlink crate ignores that flag, so this does without it.
fn dump<T: Default>(
    what: &str,
    request: RouteNetlinkMessage,
    add: impl Fn(&mut T, &[u8]),
) -> Result<T> {
    let mut netlink = Netlink::new(NETLINK_ROUTE);
    let attempt = || {
        let mut all = T::default();
        let each = |message: &[u8]| add(&mut all, &message[HEADER..]);
        netlink.request(request.clone().into(), NLM_F_DUMP, each).map(|()| all)
    };
    until_uninterrupted(attempt).with_context(|| format!("listing {what}"))
}

fn until_uninterrupted<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut result = attempt();
    for _ in 1..ATTEMPTS {
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            result = attempt();
        }
    }
    result
}

pub fn has_tcx() -> bool {
    uname().is_ok_and(|kernel| is_at_least(&kernel.release().to_string_lossy(), [6, 6]))
}

/// aya reads Debian's version from another field, which `setarch --uname-2.6` leaves alone. The tests
/// use that command to get clsact on any kernel.
fn is_at_least(release: &str, version: [u32; 2]) -> bool {
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge(version)
}

/// This node's [`Topology::main_address`]: the IPv4 one, or else the IPv6 one.
pub fn main_address() -> Result<Option<IpAddr>> {
    let topology = Topology::read()?;
    Ok(Family::ALL.into_iter().find_map(|family| topology.main_address(family)))
}

/// The names of wgnode's devices on this node, served or not.
pub fn device_names() -> Result<Vec<String>> {
    Ok(Topology::read()?.links.into_iter().filter(Link::is_ours).map(|link| link.name).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupted_dump_is_repeated_and_never_taken_for_the_whole_table() {
        let after = |interruptions: usize| {
            let mut results = (0..interruptions).map(|_| Err(ErrorKind::Interrupted.into()));
            until_uninterrupted(|| results.next().unwrap_or(Ok(()))).is_ok()
        };
        assert!(after(ATTEMPTS - 1) && !after(ATTEMPTS));
    }

    #[test]
    fn a_release_is_compared_by_its_numbers() {
        let releases = ["2.6.72", "6.1.0-59-cloud-amd64", "6.6.0+", "6.12.122+deb12", "7.0-rc1"];
        assert_eq!(
            releases.map(|release| is_at_least(release, [6, 6])),
            [false, false, true, true, true]
        );
    }
}
