//! The transit device, its addresses, and the routes and the rule that lead into it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use ipnetwork::IpNetwork;
use netlink_packet_route::address::{AddressAttribute, AddressFlags};
use netlink_packet_route::link::{AfSpecInet, AfSpecUnspec, InetDevConf, LinkAttribute};
use netlink_packet_route::route::{RouteMessage, RouteScope};
use rtnetlink::{Handle, LinkMessageBuilder, LinkUnspec, LinkVxlan, RouteMessageBuilder};
use wgnode_core::assemble::ClusterNode;
use wgnode_core::pool::Family;

use crate::node::mtu::{OVERHEAD, uplink_mtu};
use crate::node::return_routes::lookup_rule;
use crate::node::topology::{TRANSIT_DEVICE, Topology, TransitDevice, errno};

/// "wgt" in ASCII.
const TABLE: u32 = 0x77_6774;
/// Before the rules of the CNIs that send a pod's packets to a table of their own.
const PRIORITY: u32 = 90;
/// A gateway routes to other nodes' pods by another device than this, so the strict check would fail.
const LOOSE_REVERSE_PATH: i32 = 2;

/// It is made down, so that it takes no packet before it has its programs.
pub async fn create(handle: &Handle, port: u16) -> Result<()> {
    let vxlan = LinkMessageBuilder::<LinkVxlan>::new(TRANSIT_DEVICE);
    let vxlan = vxlan.collect_metadata(true).gpe().learning(false).port(port);
    handle.link().add(vxlan.build()).execute().await.context("creating the VXLAN device")
}

/// The device's address for each family, which the node's own packets and its masquerade take for
/// their source. One in its pod range is preferred, so that a site need not route the nodes' addresses.
pub fn sources(topology: &Topology, node: &ClusterNode) -> Vec<IpAddr> {
    let source = |family: Family| {
        let own = topology.addresses.iter().map(|address| address.subnet.ip());
        let own = own.filter(|address| Family::of(*address) == family);
        let in_pod_range =
            own.clone().find(|own| node.pod_ranges.iter().any(|one| one.contains(*own)));
        let listed = node.addresses.iter().copied().find(|one| own.clone().any(|own| own == *one));
        in_pod_range.or(listed).or_else(|| topology.main_address(family))
    };
    Family::ALL.into_iter().filter_map(source).collect()
}

/// Brings the device up with these addresses, and routes just the `remote` prefixes into it.
pub async fn configure(
    handle: &Handle,
    (topology, device): (&Topology, &TransitDevice),
    sources: &[IpAddr],
    remote: &BTreeSet<IpNetwork>,
) -> Result<()> {
    // This is WireGuard's MTU, so that a sender learns from its own node what fits both tunnels.
    let (index, mtu) =
        (device.link.index, uplink_mtu(topology).min(1500).saturating_sub(OVERHEAD[1]));
    if device.link.mtu != mtu || !device.link.is_up {
        let mut settings = InetDevConf::default();
        settings.rp_filter = LOOSE_REVERSE_PATH;
        let inet = vec![AfSpecUnspec::Inet(vec![AfSpecInet::DevConfRequest(settings)])];
        let link = LinkUnspec::new_with_index(index).mtu(mtu).up();
        let link = link.append_extra_attribute(LinkAttribute::AfSpecUnspec(inet));
        match handle.link().set(link.build()).execute().await {
            Err(error) if errno(&error) == Some(libc::EADDRINUSE) => {
                bail!("its UDP port is in use: choose another --cluster-route-port")
            }
            result => result.context("bringing the device up")?,
        }
    }

    let request = |own: IpAddr| handle.address().add(index, own, Family::of(own).bits());
    let present: Vec<IpAddr> = device.addresses.iter().map(|one| one.subnet.ip()).collect();
    for own in sources.iter().filter(|own| !present.contains(own)) {
        let mut request = request(*own);
        request
            .message_mut()
            .attributes
            .push(AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute));
        request.execute().await.with_context(|| format!("adding the address {own}"))?;
    }
    let source_for = |prefix: &IpNetwork| {
        Some((*prefix, *sources.iter().find(|own| own.is_ipv4() == prefix.is_ipv4())?))
    };
    let wanted: BTreeMap<IpNetwork, IpAddr> = remote.iter().filter_map(source_for).collect();
    let in_table = device.routes.iter().filter(|route| route.table == TABLE);
    let routed: BTreeMap<_, _> = in_table.map(|route| (route.destination, route.source)).collect();
    for prefix in routed.keys().filter(|prefix| !wanted.contains_key(prefix)) {
        let removal = handle.route().del(route(index, *prefix, None)?);
        removal.execute().await.with_context(|| format!("removing the route to {prefix}"))?;
    }
    for (prefix, own) in wanted.iter().filter(|(to, own)| routed.get(to) != Some(&Some(**own))) {
        let addition = handle.route().add(route(index, *prefix, Some(*own))?).replace();
        addition.execute().await.with_context(|| format!("adding the route to {prefix}"))?;
    }
    for stale in present.into_iter().filter(|own| !sources.contains(own)) {
        handle.address().del(request(stale).message_mut().clone()).execute().await.ok();
    }
    let families = wanted.keys().map(|prefix| Family::of(prefix.ip())).collect();
    set_rules(handle, topology, &families).await
}

/// Leaves the rule for just these families.
pub async fn set_rules(
    handle: &Handle,
    topology: &Topology,
    families: &BTreeSet<Family>,
) -> Result<()> {
    for family in Family::ALL {
        let rule = lookup_rule(family, PRIORITY, TABLE);
        let exists = topology.rules.iter().any(|one| one.table == TABLE && one.family() == family);
        if families.contains(&family) && !exists {
            let mut request = handle.rule().add();
            *request.message_mut() = rule;
            request.execute().await.context("adding the routing rule")?;
        } else if exists && !families.contains(&family) {
            handle.rule().del(rule).execute().await.context("removing the routing rule")?;
        }
    }
    Ok(())
}

fn route(device: u32, prefix: IpNetwork, source: Option<IpAddr>) -> Result<RouteMessage> {
    let mut builder =
        RouteMessageBuilder::<IpAddr>::new().destination_prefix(prefix.ip(), prefix.prefix())?;
    if let Some(source) = source {
        builder = builder.pref_source(source)?;
    }
    Ok(builder.output_interface(device).scope(RouteScope::Link).table_id(TABLE).build())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::topology::Address;

    #[test]
    fn the_source_is_in_the_pod_range_or_else_a_listed_address_that_the_node_has() {
        let address =
            |text: &str| Address { link: 2, subnet: text.parse().unwrap(), is_primary: true };
        let addresses = ["192.0.2.7/32", "172.30.0.1/24", "10.244.1.1/24"].map(address).into();
        let topology = Topology { addresses, ..Topology::default() };
        let mut node = ClusterNode {
            addresses: vec![[203, 0, 113, 1].into(), [172, 30, 0, 1].into()],
            pod_ranges: vec!["10.244.1.0/24".parse().unwrap()],
        };
        assert_eq!(sources(&topology, &node), [IpAddr::from([10, 244, 1, 1])]);
        node.pod_ranges.clear();
        assert_eq!(sources(&topology, &node), [IpAddr::from([172, 30, 0, 1])]);
    }
}
