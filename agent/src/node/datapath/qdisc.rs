//! Reads a device's clsact qdisc and its filters.

use anyhow::Result;
use aya::programs::TcAttachType;
use futures::TryStreamExt;
use netlink_packet_route::tc::{self as netlink_tc, TcAttribute};
use rtnetlink::Handle;

/// The kind of the qdisc that holds the device's filters.
pub async fn qdisc(handle: &Handle, device: u32) -> Result<Option<String>> {
    let all: Vec<_> = handle.qdisc().get().execute().try_collect().await?;
    let found = all.into_iter().find(|qdisc| {
        qdisc.header.index as u32 == device && qdisc.header.parent == netlink_tc::TcHandle::CLSACT
    });
    Ok(found.into_iter().flat_map(|qdisc| qdisc.attributes).find_map(|attribute| match attribute {
        TcAttribute::Kind(kind) => Some(kind),
        _ => None,
    }))
}

pub async fn filters(
    handle: &Handle,
    device: u32,
    direction: TcAttachType,
) -> Result<Vec<netlink_tc::TcMessage>> {
    let request = handle.traffic_filter(device as i32).get();
    let request =
        if direction == TcAttachType::Ingress { request.ingress() } else { request.egress() };
    Ok(request.execute().try_collect().await?)
}

pub async fn remove_qdisc_if_empty(handle: &Handle, device: u32) -> Result<()> {
    for direction in [TcAttachType::Ingress, TcAttachType::Egress] {
        if !filters(handle, device, direction).await?.is_empty() {
            return Ok(());
        }
    }
    let mut request = handle.qdisc().del(device as i32);
    request.message_mut().header.parent = netlink_tc::TcHandle::CLSACT;
    Ok(request.execute().await?)
}
