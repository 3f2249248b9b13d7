//! The settings of an emulated machine.

use super::kernel::Kernel;
use crate::netns::Netns;

/// What to emulate.
#[derive(Clone, Copy, Debug)]
pub struct Machine<'a> {
    pub kernel: Kernel,
    pub cpus: u32,
    pub memory_mib: u32,
    /// Runs each processor on its own host thread, instead of all on one. That is faster, but QEMU
    /// 7.2 can then run stale code while the kernel patches itself, as it does for the first tc
    /// hook or netfilter rule, and the guest dies with an `int3` oops.
    pub parallel: bool,
    /// Makes the guest's clock count instructions, one for each nanosecond.
    pub counts_instructions: bool,
    /// A tap device to be the guest's `eth0`. Without one, the guest has only a loopback.
    pub tap: Option<(&'a Netns, &'a str)>,
}

impl Machine<'_> {
    /// Two processors, 4 GiB and no network.
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            cpus: 2,
            memory_mib: 4096,
            parallel: false,
            counts_instructions: false,
            tap: None,
        }
    }
}
