//! Creates and deletes devices, and writes their settings, addresses and routes, over rtnetlink.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use ipnetwork::IpNetwork;
use netlink_packet_route::address::{AddressAttribute, AddressFlags};
use netlink_packet_route::route::{RouteMessage, RouteScope};
use rtnetlink::{Handle, LinkUnspec, LinkWireguard, RouteMessageBuilder};
use wgnode_api::ObjectId;
use wgnode_core::assemble::Admitted;
use wgnode_core::pool::canonical;

use super::port::port_in_use;
use super::topology::{ALIAS_PREFIX, Link, MAIN_TABLE, Topology, errno};

/// Returns `false` if the kernel has no WireGuard.
pub async fn create_wireguard(handle: &Handle, name: &str) -> Result<bool> {
    match handle.link().add(LinkWireguard::new(name).build()).execute().await {
        Ok(()) => Ok(true),
        Err(error) if errno(&error) == Some(libc::EOPNOTSUPP) => Ok(false),
        Err(error) => Err(error).with_context(|| format!("creating the device {name}")),
    }
}

/// Marks the device as wgnode's with a link alias, and returns its index.
pub async fn claim(handle: &Handle, name: &str, network: &ObjectId) -> Result<u32> {
    let link = handle.link().get().match_name(name.to_owned()).execute().try_next().await?;
    let index = link
        .with_context(|| format!("the device {name} was deleted while it was being set up"))?
        .header
        .index;
    let mut alias = format!("{ALIAS_PREFIX}{network}");
    // The kernel limits the length of a link alias.
    alias.truncate(alias.floor_char_boundary(254));
    handle.link().set(LinkUnspec::new_with_index(index).alias(alias).build()).execute().await?;
    Ok(index)
}

pub async fn delete(handle: &Handle, index: u32) -> Result<()> {
    match handle.link().del(index).execute().await {
        Err(error) if errno(&error) != Some(libc::ENODEV) => {
            Err(error).context("deleting a device")
        }
        _ => Ok(()),
    }
}

pub async fn set_down(handle: &Handle, index: u32) -> Result<()> {
    match handle.link().set(LinkUnspec::new_with_index(index).down().build()).execute().await {
        Err(error) if errno(&error) != Some(libc::ENODEV) => Err(error.into()),
        _ => Ok(()),
    }
}

/// Brings the device up with the network's MTU, the gateway's addresses, and its peers' routes.
pub async fn configure(
    handle: &Handle,
    topology: &Topology,
    link: &Link,
    admitted: &Admitted,
    mtu: u32,
) -> Result<()> {
    if link.mtu != mtu || !link.is_up {
        let message = LinkUnspec::new_with_index(link.index).mtu(mtu).up().build();
        match handle.link().set(message).execute().await {
            // The kernel binds WireGuard's socket when the link comes up.
            Err(error) if errno(&error) == Some(libc::EADDRINUSE) => {
                bail!(port_in_use(admitted.network.listen_port()))
            }
            result => result.context("bringing the device up")?,
        }
    }

    let diff = LinkDiff::between(topology, link, admitted);
    let request =
        |address: &IpNetwork| handle.address().add(link.index, address.ip(), address.prefix());
    // Removing an IPv4 subnet's first address would remove a new one of the same subnet with it.
    let (replaced, removed): (Vec<&IpNetwork>, Vec<_>) = (diff.remove_addresses.iter())
        .partition(|old| diff.add_addresses.iter().any(|new| canonical(*new) == canonical(**old)));
    let remove = async |address: &IpNetwork| {
        let removal = handle.address().del(request(address).message_mut().clone());
        removal.execute().await.with_context(|| format!("removing the address {address}"))
    };
    for address in replaced {
        remove(address).await?;
    }
    for address in &diff.add_addresses {
        let mut request = request(address);
        request.message_mut().attributes.push(AddressAttribute::Flags(AddressFlags::Nodad));
        request.execute().await.with_context(|| format!("adding the address {address}"))?;
    }
    for address in removed {
        remove(address).await?;
    }
    for prefix in diff.add_routes {
        let addition = handle.route().add(route(link.index, prefix)?);
        addition.execute().await.with_context(|| format!("adding the route to {prefix}"))?;
    }
    for prefix in diff.remove_routes {
        match handle.route().del(route(link.index, prefix)?).execute().await {
            // A route that someone else added has another protocol, so it does not match and stays.
            Err(error) if errno(&error) == Some(libc::ESRCH) => {}
            result => result.with_context(|| format!("removing the route to {prefix}"))?,
        }
    }
    Ok(())
}

/// The changes that give a device its network's addresses and routes.
#[derive(Debug, Default, PartialEq, Eq)]
struct LinkDiff {
    add_addresses: BTreeSet<IpNetwork>,
    remove_addresses: BTreeSet<IpNetwork>,
    add_routes: BTreeSet<IpNetwork>,
    remove_routes: BTreeSet<IpNetwork>,
}

impl LinkDiff {
    fn between(topology: &Topology, link: &Link, admitted: &Admitted) -> Self {
        let addresses: BTreeSet<IpNetwork> = admitted.device_addresses().collect();
        let present_addresses = topology.addresses_on(link.index).map(|a| a.subnet).collect();
        let [implied_routes, present_routes] = [true, false].map(|is_implied| {
            let routes = topology.routes_on(link.index);
            let routes =
                routes.filter(|route| route.table == MAIN_TABLE && route.is_implied == is_implied);
            routes.map(|route| route.destination).collect::<BTreeSet<_>>()
        });
        // The kernel adds a pool's route when its address is added or the link comes up. So a pool
        // needs a route from us only if neither is about to happen, and someone has removed it.
        let unchanged = addresses.intersection(&present_addresses).filter(|_| link.is_up);
        let unrouted =
            unchanged.map(|a| canonical(*a)).filter(|pool| !implied_routes.contains(pool));
        let routes: BTreeSet<IpNetwork> = unrouted.chain(admitted.routes.iter().copied()).collect();
        Self {
            add_addresses: &addresses - &present_addresses,
            remove_addresses: &present_addresses - &addresses,
            add_routes: &routes - &present_routes,
            remove_routes: &present_routes - &routes,
        }
    }
}

fn route(link: u32, prefix: IpNetwork) -> Result<RouteMessage> {
    let builder =
        RouteMessageBuilder::<IpAddr>::new().destination_prefix(prefix.ip(), prefix.prefix())?;
    Ok(builder.output_interface(link).scope(RouteScope::Link).build())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::{address, bound, link, member, prefix, route};
    use crate::node::topology::Route;

    const DEVICE: u32 = 5;

    /// For the pool 10.8.0.0/24, with a peer that has the site 172.16.5.0/24.
    fn diff(is_up: bool, addresses: &[&str], routes: Vec<Route>) -> LinkDiff {
        let addresses = addresses.iter().map(|text| address(DEVICE, text)).collect();
        let network = bound(DEVICE, "", &[member("office", &["10.8.0.2", "172.16.5.0/24"])]);
        let link = Link { is_up, ..link(DEVICE, None) };
        LinkDiff::between(
            &Topology { links: vec![], addresses, routes, ..Topology::default() },
            &link,
            &network.admitted,
        )
    }

    fn implied(pool: &str) -> Route {
        Route { is_implied: true, ..route(DEVICE, pool) }
    }

    fn site() -> Route {
        route(DEVICE, "172.16.5.0/24")
    }

    fn one(text: &str) -> BTreeSet<IpNetwork> {
        BTreeSet::from([prefix(text)])
    }

    #[test]
    fn a_new_device_gets_the_gateways_address_and_routes_only_for_sites() {
        let (add_addresses, add_routes) = (one("10.8.0.1/24"), one("172.16.5.0/24"));
        assert_eq!(
            diff(false, &[], vec![]),
            LinkDiff { add_addresses, add_routes, ..LinkDiff::default() }
        );
    }

    #[test]
    fn a_configured_device_needs_nothing_whatever_other_tables_and_devices_hold() {
        let other_table = Route { table: 9, ..route(DEVICE, "172.17.0.0/24") };
        let routes = vec![implied("10.8.0.0/24"), site(), other_table, route(2, "0.0.0.0/0")];
        assert_eq!(diff(true, &["10.8.0.1/24"], routes), LinkDiff::default());
    }

    #[test]
    fn a_pools_removed_route_is_restored_once_unless_the_link_is_about_to_come_up() {
        assert_eq!(diff(true, &["10.8.0.1/24"], vec![site()]).add_routes, one("10.8.0.0/24"));
        let restored = vec![site(), route(DEVICE, "10.8.0.0/24")];
        assert_eq!(diff(true, &["10.8.0.1/24"], restored), LinkDiff::default());
        assert_eq!(diff(false, &["10.8.0.1/24"], vec![site()]), LinkDiff::default());
    }

    #[test]
    fn an_old_pools_address_and_an_old_sites_route_are_removed() {
        let routes = vec![implied("10.9.0.0/24"), site(), route(DEVICE, "172.17.0.0/24")];
        let diff = diff(true, &["10.9.0.1/24"], routes);
        assert_eq!(
            [diff.remove_addresses, diff.remove_routes],
            ["10.9.0.1/24", "172.17.0.0/24"].map(one)
        );
    }
}
