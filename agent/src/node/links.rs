//! Writes a device's link settings, addresses and routes over rtnetlink, where they differ.

use std::collections::BTreeSet;
use std::net::IpAddr;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use ipnetwork::IpNetwork;
use netlink_packet_route::address::{AddressAttribute, AddressFlags};
use netlink_packet_route::route::{RouteMessage, RouteScope};
use rtnetlink::{Handle, LinkUnspec, LinkWireguard, RouteMessageBuilder};
use wgnode_api::ObjectId;
use wgnode_core::desired::Network;
use wgnode_core::pool::Family;

use super::topology::{ALIAS_PREFIX, Link, Topology, errno};
use super::{Admitted, BoundNetwork};

/// WireGuard's overhead inside IPv4, and inside IPv6.
pub const OVERHEAD: [u32; 2] = [60, 80];
const ETHERNET_MTU: u32 = 1500;

/// Returns `false` if the kernel has no WireGuard.
pub async fn create_wireguard(handle: &Handle, name: &str) -> Result<bool> {
    match handle.link().add(LinkWireguard::new(name).build()).execute().await {
        Ok(()) => Ok(true),
        Err(error) if errno(&error) == Some(libc::EOPNOTSUPP) => Ok(false),
        Err(error) => Err(error).with_context(|| format!("creating the device {name}")),
    }
}

/// Marks the device as ours, and returns its index.
pub async fn claim(handle: &Handle, name: &str, network: &ObjectId) -> Result<u32> {
    let link = handle.link().get().match_name(name.to_owned()).execute().try_next().await?;
    let index = link.with_context(|| format!("the device {name} has vanished"))?.header.index;
    let mut alias = format!("{ALIAS_PREFIX}{network}");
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

/// Brings the device up with the network's MTU, the gateway's addresses, and its peers' routes.
pub async fn configure(
    handle: &Handle,
    topology: &Topology,
    link: &Link,
    bound: &BoundNetwork,
) -> Result<()> {
    let Admitted { network, ranges, routes, .. } = &bound.admitted;
    let mtu = bound.mtu;
    if link.mtu != mtu || !link.is_up {
        let message = LinkUnspec::new_with_index(link.index).mtu(mtu).up().build();
        match handle.link().set(message).execute().await {
            // The kernel binds WireGuard's socket when the link comes up.
            Err(error) if errno(&error) == Some(libc::EADDRINUSE) => {
                bail!(port_in_use(network.listen_port()))
            }
            result => result.context("bringing the device up")?,
        }
    }

    let pools = ranges.iter();
    let wanted =
        pools.filter_map(|pool| IpNetwork::new(pool.gateway(), pool.prefix().prefix()).ok());
    let wanted: BTreeSet<IpNetwork> = wanted.collect();
    let present: BTreeSet<IpNetwork> =
        topology.addresses_on(link.index).map(|a| a.subnet).collect();
    let request =
        |address: &IpNetwork| handle.address().add(link.index, address.ip(), address.prefix());
    for address in wanted.difference(&present) {
        let mut request = request(address);
        request.message_mut().attributes.push(AddressAttribute::Flags(AddressFlags::Nodad));
        request.execute().await.with_context(|| format!("adding the address {address}"))?;
    }
    for address in present.difference(&wanted) {
        let removal = handle.address().del(request(address).message_mut().clone());
        removal.execute().await.with_context(|| format!("removing the address {address}"))?;
    }

    // A pool's route comes with its address. Only if someone has removed it is one added here.
    let on_link = || topology.routes_on(link.index).filter(|route| route.in_main_table);
    let implied: BTreeSet<IpNetwork> =
        on_link().filter(|route| route.is_implied).map(|route| route.destination).collect();
    let settled = wanted.intersection(&present).filter(|_| link.is_up);
    let bare = settled.map(|address| wgnode_core::pool::canonical(*address));
    let routes: BTreeSet<IpNetwork> =
        bare.filter(|pool| !implied.contains(pool)).chain(routes.iter().copied()).collect();
    let present: BTreeSet<IpNetwork> =
        on_link().filter(|route| !route.is_implied).map(|route| route.destination).collect();
    for prefix in routes.difference(&present) {
        let addition = handle.route().add(route(link.index, *prefix)?);
        addition.execute().await.with_context(|| format!("adding the route to {prefix}"))?;
    }
    for prefix in present.difference(&routes) {
        match handle.route().del(route(link.index, *prefix)?).execute().await {
            // Someone else's route into our device has another protocol, and is theirs to keep.
            Err(error) if errno(&error) == Some(libc::ESRCH) => {}
            result => result.with_context(|| format!("removing the route to {prefix}"))?,
        }
    }
    Ok(())
}

/// Fails if this process could not listen on the port.
pub fn try_port(port: u16) -> Result<()> {
    match UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).map_err(|error| error.kind()) {
        Err(ErrorKind::PermissionDenied) => bail!(
            "UDP port {port} needs CAP_NET_BIND_SERVICE: set a spec.agentListenPort above 1023"
        ),
        Err(_) => bail!(port_in_use(port)),
        Ok(_) => Ok(()),
    }
}

pub fn port_in_use(port: u16) -> String {
    format!("UDP port {port} is in use on this node: free it, or set spec.agentListenPort")
}

fn route(link: u32, prefix: IpNetwork) -> Result<RouteMessage> {
    let builder =
        RouteMessageBuilder::<IpAddr>::new().destination_prefix(prefix.ip(), prefix.prefix())?;
    Ok(builder.output_interface(link).scope(RouteScope::Link).build())
}

/// The MTU of the device with the default route.
pub fn uplink_mtu(topology: &Topology) -> u32 {
    let uplink = Family::ALL
        .into_iter()
        .find_map(|family| topology.link(topology.default_route(family)?.link?));
    uplink.map_or(ETHERNET_MTU, |link| link.mtu)
}

/// What was asked for, or else what suits both families, as far as it fits the main uplink.
pub fn mtu(network: &Network, topology: &Topology) -> u32 {
    let room = uplink_mtu(topology);
    let mtu = match network.settings.mtu {
        Some(asked) => u32::from(asked).min(room.saturating_sub(OVERHEAD[0])),
        None => room.min(ETHERNET_MTU).saturating_sub(OVERHEAD[1]),
    };
    // Below 1280 the kernel turns IPv6 off on the device.
    mtu.max(if network.settings.pool(Family::V6).is_some() { 1280 } else { 576 })
}
