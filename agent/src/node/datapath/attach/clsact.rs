//! Attaches a program as a filter of the clsact qdisc, on kernels without tcx.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle};
use aya::programs::{Link as _, SchedClassifier};
use netlink_packet_route::tc::{self as netlink_tc, TcAttribute, TcFilterBpfOption, TcOption};
use rtnetlink::Handle;

use super::records::{program_path, qdisc_path};
use super::state::Found;
use crate::node::datapath::qdisc::{filters, qdisc};
use crate::node::topology::Link;
use crate::node::uplinks::Program;

/// Our filters have the highest priority, and pass on every packet that is not theirs.
const PRIORITY: u16 = 1;
/// "wgn" in ASCII, and its successor. Of one priority the newest filter runs first, so ours returns to
/// the front as a new filter with the other handle.
const HANDLES: [TcHandle; 2] = [TcHandle::new(0x77, 0x676e), TcHandle::new(0x77, 0x676f)];

/// Adds our filter as the first, or replaces its program atomically. A filter shows only its program's name, so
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
    // The kernel also lists each priority, as an entry with no handle.
    let filters: Vec<_> = filters
        .iter()
        .filter(|filter| u32::from(filter.header.handle) != 0 && is_in_first_chain(filter))
        .collect();
    let (first, mut stale) = find_ours(filters.iter().map(|filter| filter.header.handle.into()));
    let attached =
        |own| SchedClassifierLink::attached(&device.name, direction, PRIORITY, own, None);
    if stale.len() == HANDLES.len()
        && let Some(own) = stale.pop()
    {
        attached(own)?.detach()?;
    }
    let found = match first {
        Some(_) if was_attached && runs(filters[0], program) => Found::InPlace,
        None if !stale.is_empty() => Found::Behind,
        _ => Found::Missing,
    };
    if found != Found::InPlace {
        fs::create_dir_all(program_path(folder, device.index, program))?;
        let id = match first {
            Some(own) => classifier.attach_to_link(attached(own)?)?,
            None => {
                let handle = HANDLES[usize::from(stale.contains(&HANDLES[0]))];
                let options = TcAttachOptions::Netlink(NlOptions {
                    priority: PRIORITY,
                    handle,
                    classid: None,
                });
                classifier.attach_with_options(&device.name, direction, options)?
            }
        };
        // aya removes a filter when its link is dropped. The link holds no resources.
        std::mem::forget(classifier.take_link(id)?);
    }
    stale.into_iter().try_for_each(|own| anyhow::Ok(attached(own)?.detach()?))?;
    Ok(found)
}

/// Among the handles of a hook's filters, in order: ours if it is the first, and those of ours that
/// run later.
fn find_ours(handles: impl IntoIterator<Item = u32>) -> (Option<TcHandle>, Vec<TcHandle>) {
    let mut ours = (handles.into_iter())
        .map(|handle| HANDLES.into_iter().find(|own| u32::from(*own) == handle));
    (ours.next().flatten(), ours.flatten().collect())
}

pub fn detach(device: &Link, program: Program) -> Result<()> {
    Ok(tc::qdisc_detach_program(&device.name, program.direction(), program.name())?)
}

/// A filter of another chain runs only if one of chain 0 sends the packet there.
fn is_in_first_chain(filter: &netlink_tc::TcMessage) -> bool {
    !filter.attributes.iter().any(|attribute| matches!(attribute, TcAttribute::Chain(1..)))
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
    fn our_filter_is_first_only_if_no_other_is_listed_before_it() {
        let [old, new] = HANDLES;
        assert_eq!(find_ours([old.into(), 5]), (Some(old), vec![]));
        assert_eq!(find_ours([5, old.into()]), (None, vec![old]));
        assert_eq!(find_ours([new.into(), 5, old.into()]), (Some(new), vec![old]));
        assert_eq!(find_ours([5]), (None, vec![]));
    }

    #[test]
    fn a_filter_whose_program_was_replaced_is_not_taken_for_ours() {
        assert!(runs(&filter(1, "wgn_to_ether"), Program::ToEthernet));
        assert!(!runs(&filter(1, "cil_to_netdev"), Program::ToEthernet));
    }
}
