//! Single rtnetlink requests.

use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use netlink_packet_route::route::RouteType;
use rtnetlink::{Handle, RouteMessageBuilder};
use wgnode_core::pool::Family;

use super::model::Route;
use super::parse::next_hops;

/// The errno of a failed rtnetlink request, if the kernel refused it.
pub fn errno(error: &rtnetlink::Error) -> Option<i32> {
    match error {
        rtnetlink::Error::NetlinkError(message) => Some(-message.raw_code()),
        _ => None,
    }
}

/// Opens an rtnetlink connection for requests. It subscribes to no events.
pub fn connect() -> Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection().context("opening rtnetlink")?;
    tokio::spawn(connection);
    Ok(handle)
}

pub enum NextHop {
    Local,
    Device { index: u32, router: Option<IpAddr> },
}

/// Asks the kernel how it would route a packet that arrives on `device`, like `ip route get`.
pub async fn next_hop(handle: &Handle, from: IpAddr, to: IpAddr, device: u32) -> Result<NextHop> {
    let bits = Family::of(to).bits();
    let question = RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(to, bits)?
        .source_prefix(from, bits)?;
    let answer =
        handle.route().get(question.input_interface(device).build()).execute().try_next().await;
    let answer = answer
        .map_err(|error| std::io::Error::from_raw_os_error(errno(&error).unwrap_or(libc::EIO)))?;
    match answer.context("no answer")? {
        route if route.header.kind == RouteType::Local => Ok(NextHop::Local),
        route => (next_hops(&route).into_iter())
            .find_map(|Route { link, router, .. }| Some(NextHop::Device { index: link?, router }))
            .context("it has no route"),
    }
}
