//! Attaches a program with a tcx link, on Linux 6.6 and later.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::Result;
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, SchedClassifier};

use super::records::program_path;
use super::state::Found;
use crate::node::datapath::syscall::{open_pin, tcx_programs};
use crate::node::topology::Link;
use crate::node::uplinks::Program;

/// Makes `classifier` the first program on the hook, and pins its link in `folder`. `held` is this
/// process's handle on the link, which keeps the program attached if someone removes the pin.
pub fn attach(
    classifier: &mut SchedClassifier,
    folder: &Path,
    device: &Link,
    program: Program,
    held: &mut Option<OwnedFd>,
) -> Result<Found> {
    let path = program_path(folder, device.index, program);
    let is_first = |classifier: &SchedClassifier| {
        let order = tcx_programs(device.index, program.is_ingress())?;
        anyhow::Ok(order.first() == Some(&classifier.info()?.id()))
    };
    if held.is_some() && is_first(classifier)? {
        return Ok(Found::InPlace);
    }
    let mut found = Found::Missing;
    // Updating a pinned link replaces its program atomically. It fails if the link's device is gone,
    // and changes nothing if the link has this program already.
    if let Ok(pinned) = PinnedLink::from_pin(&path)
        && let Ok(id) = classifier.attach_to_link(FdLink::from(pinned).try_into()?)
    {
        let _link = classifier.take_link(id)?;
        *held = Some(open_pin(&path)?);
        if is_first(classifier)? {
            return Ok(Found::InPlace);
        }
        // Another program is in front. A hook accepts each program only once, so load a second copy
        // and attach that first. The old link is removed after it, which leaves no gap.
        classifier.unload()?;
        classifier.load()?;
        found = Found::Behind;
    }
    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    let id = classifier.attach_with_options(&device.name, program.direction(), first)?;
    let link = FdLink::try_from(classifier.take_link(id)?)?;
    fs::remove_file(&path).ok();
    let _pinned = link.pin(&path)?;
    *held = Some(open_pin(&path)?);
    Ok(found)
}
