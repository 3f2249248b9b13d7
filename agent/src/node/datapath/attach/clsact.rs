//! Attaches a program as a filter of the clsact qdisc, on kernels without tcx.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle};
use aya::programs::{SchedClassifier, TcAttachType};
use futures::TryStreamExt;
use netlink_packet_route::tc::{self as netlink_tc, TcAttribute, TcFilterBpfOption, TcOption};
use rtnetlink::Handle;

use super::records::{program_path, qdisc_path};
use super::state::Found;
use crate::node::topology::Link;
use crate::node::uplinks::Program;

/// Our filters have the highest priority, and pass on every packet that is not theirs.
const PRIORITY: u16 = 1;
/// "wgn" in ASCII.
const HANDLE: TcHandle = TcHandle::new(0x77, 0x676e);

/// Adds our filter, or replaces its program atomically. A filter shows only its program's name, so
/// `was_attached` must say whether that program is this process's and not an earlier one's.
pub async fn attach(
    classifier: &mut SchedClassifier,
    handle: &Handle,
    folder: &Path,
    device: &Link,
    program: Program,
    was_attached: bool,
) -> Result<Found> {
    match qdisc(handle, device.index).await?.as_deref() {
        None => {
            fs::create_dir_all(qdisc_path(folder, device.index))?;
            tc::qdisc_add_clsact(&device.name)?;
        }
        // The kernel would silently put an egress filter on that qdisc's ingress hook.
        Some("ingress") if !program.is_ingress() => {
            bail!("the device has an ingress qdisc, which has no egress hook: replace it by clsact")
        }
        Some(_) => {}
    }
    let direction = program.direction();
    let filters = filters(handle, device.index, direction).await?;
    let ours = find_ours(&filters);
    if let Some((position, filter)) = ours
        && was_attached
        && runs(filter, program)
    {
        return Ok(if position == 0 { Found::InPlace } else { Found::Behind });
    }
    fs::create_dir_all(program_path(folder, device.index, program))?;
    let id = if ours.is_some() {
        let link = SchedClassifierLink::attached(&device.name, direction, PRIORITY, HANDLE, None)?;
        classifier.attach_to_link(link)?
    } else {
        let options = NlOptions { priority: PRIORITY, handle: HANDLE, classid: None };
        classifier.attach_with_options(
            &device.name,
            direction,
            TcAttachOptions::Netlink(options),
        )?
    };
    // aya removes a filter when its link is dropped. The link holds no resources.
    std::mem::forget(classifier.take_link(id)?);
    Ok(Found::Missing)
}

pub fn detach(device: &Link, program: Program) -> Result<()> {
    Ok(tc::qdisc_detach_program(&device.name, program.direction(), program.name())?)
}

/// Our filter, and how many run before it.
fn find_ours(listed: &[netlink_tc::TcMessage]) -> Option<(usize, &netlink_tc::TcMessage)> {
    let handle = |filter: &netlink_tc::TcMessage| u32::from(filter.header.handle);
    // The kernel also lists each priority, as an entry with no handle.
    let filters = listed.iter().filter(|filter| handle(filter) != 0);
    filters.enumerate().find(|(_, filter)| handle(filter) == u32::from(HANDLE))
}

fn runs(filter: &netlink_tc::TcMessage, program: Program) -> bool {
    let names_it = |option: &TcOption| match option {
        TcOption::Bpf(TcFilterBpfOption::ProgName(name)) => name.starts_with(program.name()),
        _ => false,
    };
    filter.attributes.iter().any(|attribute| match attribute {
        TcAttribute::Options(options) => options.iter().any(names_it),
        _ => false,
    })
}

/// The kind of the qdisc that holds the device's filters.
async fn qdisc(handle: &Handle, device: u32) -> Result<Option<String>> {
    let all: Vec<_> = handle.qdisc().get().execute().try_collect().await?;
    let found = all.into_iter().find(|qdisc| {
        qdisc.header.index as u32 == device && qdisc.header.parent == netlink_tc::TcHandle::CLSACT
    });
    Ok(found.into_iter().flat_map(|qdisc| qdisc.attributes).find_map(|attribute| match attribute {
        TcAttribute::Kind(kind) => Some(kind),
        _ => None,
    }))
}

async fn filters(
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

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(handle: u32, name: &str) -> netlink_tc::TcMessage {
        let mut filter = netlink_tc::TcMessage::default();
        filter.header.handle = handle.into();
        let name = TcOption::Bpf(TcFilterBpfOption::ProgName(name.to_owned()));
        filter.attributes.push(TcAttribute::Options(vec![name]));
        filter
    }

    #[test]
    fn our_filters_position_counts_other_filters_but_not_the_entries_for_priorities() {
        let position = |handles: &[u32]| {
            let listed: Vec<_> = handles.iter().map(|handle| filter(*handle, "")).collect();
            find_ours(&listed).map(|(position, _)| position)
        };
        assert_eq!(position(&[0, HANDLE.into(), 0, 5]), Some(0));
        assert_eq!(position(&[0, 5, HANDLE.into()]), Some(1));
        assert_eq!(position(&[0, 5]), None);
    }

    #[test]
    fn a_filter_whose_program_was_replaced_is_not_taken_for_ours() {
        assert!(runs(&filter(1, "wgn_to_ether"), Program::ToEthernet));
        assert!(!runs(&filter(1, "cil_to_netdev"), Program::ToEthernet));
    }
}
