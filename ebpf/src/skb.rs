//! The kernel's packet buffer and helpers, behind safe names.
//!
//! Helpers reach headers outside the linear data, and cost a few calls. A program that writes without
//! them makes the kernel unshare every cloned packet, so only the one that sees none of the node's does.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::TcContext;
use wgnode_abi::Counter;

use crate::Action;

/// Left in the control block of a redirected packet. IP forwarding clears that word, and its first
/// byte is there the length of the IP options, so no packet from outside can carry this value.
const REDIRECTED: u32 = u32::from_ne_bytes(*b"wgn!");

/// The verifier wants a bound on an offset into the packet.
const LONGEST_HEADERS: u32 = 255;

/// Integers and `repr(C)` collections of them.
///
/// # Safety
/// Every bit pattern must be a value, and there must be no padding.
pub unsafe trait Plain: Copy {}

// SAFETY: an integer.
unsafe impl Plain for u8 {}
// SAFETY: an integer.
unsafe impl Plain for u16 {}
// SAFETY: an integer.
unsafe impl Plain for u32 {}
// SAFETY: an array has no padding of its own.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}
// SAFETY: an array of integers.
unsafe impl Plain for wgnode_abi::V4 {}
// SAFETY: an array of integers.
unsafe impl Plain for wgnode_abi::V6 {}

#[derive(Clone, Copy)]
pub struct Skb(pub *mut __sk_buff);

macro_rules! fields {
    ($($name:ident: $field:ident),* $(,)?) => {$(
        #[inline(always)]
        pub fn $name(self) -> u32 {
            // SAFETY: the context is valid while the program runs. The read is volatile because
            // the verifier accepts only whole fields at constant offsets.
            unsafe { (&raw const (*self.0).$field).read_volatile() }
        }
    )*};
}

#[inline(always)]
fn changed(result: i64) -> Result<(), Counter> {
    if result == 0 { Ok(()) } else { Err(Counter::RewriteFailed) }
}

impl Skb {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(context.skb.skb)
    }

    fields! {
        len: len,
        ether_type: protocol,
        device: ifindex,
        arrived_on: ingress_ifindex,
        segment_size: gso_size,
        has_vlan_tag: vlan_present,
        vlan_tag: vlan_tci,
    }

    #[inline(always)]
    pub fn load<T: Plain>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        let (to, size) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
        // SAFETY: the helper checks the packet's bounds and fills `value`, which is `Plain`.
        unsafe {
            (helpers::bpf_skb_load_bytes(self.0.cast(), offset, to, size) == 0)
                .then(|| value.assume_init())
        }
    }

    /// Where `T` lies at `offset`, if it is all in the linear data.
    #[inline(always)]
    fn place<T: Plain>(self, offset: u32) -> Option<*mut T> {
        // SAFETY: the context is valid. The verifier turns these two fields into pointers.
        let (data, end) = unsafe {
            (
                (&raw const (*self.0).data).read_volatile(),
                (&raw const (*self.0).data_end).read_volatile(),
            )
        };
        let at = data as usize + offset as usize;
        (offset <= LONGEST_HEADERS && at + size_of::<T>() <= end as usize).then_some(at as *mut T)
    }

    /// Like [`Self::load`] without a call, if it is all in the linear data.
    #[inline(always)]
    pub fn in_place<T: Plain>(self, offset: u32) -> Option<T> {
        // SAFETY: it is within the packet, and `Plain`. The kernel aligns the IP header, or runs on
        // a processor that does not mind.
        self.place::<T>(offset).map(|at| unsafe { at.read() })
    }

    /// Like [`Self::store`], for a packet that has just been decrypted.
    #[inline(always)]
    pub fn overwrite<T: Plain>(self, offset: u32, value: &T) -> Result<(), Counter> {
        let Some(at) = self.place::<T>(offset) else { return self.store(offset, value, 0) };
        // SAFETY: as in `in_place`.
        unsafe { at.write(*value) };
        Ok(())
    }

    #[inline(always)]
    pub fn store<T: Plain>(self, offset: u32, value: &T, flags: u32) -> Result<(), Counter> {
        let (from, size) = (core::ptr::from_ref(value).cast(), size_of::<T>() as u32);
        // SAFETY: the helper checks the packet's bounds and reads `size` bytes of `value`.
        changed(unsafe { helpers::bpf_skb_store_bytes(self.0, offset, from, size, flags.into()) })
    }

    /// Tells the transport checksum at `offset` that the bytes it covers changed by `difference`.
    #[inline(always)]
    pub fn adjust_checksum(self, offset: u32, difference: u32, flags: u32) -> Result<(), Counter> {
        let (to, flags) = (difference.into(), flags.into());
        // SAFETY: the helper checks the packet's bounds.
        changed(unsafe { helpers::bpf_l4_csum_replace(self.0, offset, 0, to, flags) })
    }

    /// Makes room for a link header.
    #[inline(always)]
    pub fn prepend(self, bytes: u32) -> Result<(), Counter> {
        // SAFETY: no pointer into the packet is held.
        changed(unsafe { helpers::bpf_skb_change_head(self.0, bytes, 0) })
    }

    /// Cuts the packet, or fills it up with zeros.
    #[inline(always)]
    pub fn resize(self, bytes: u32) -> Result<(), Counter> {
        // SAFETY: no pointer into the packet is held.
        changed(unsafe { helpers::bpf_skb_change_tail(self.0, bytes, 0) })
    }

    /// Sends the packet out of `device`, whose egress hook will leave it alone.
    #[inline(always)]
    pub fn redirect(self, device: u32) -> Action {
        // SAFETY: the context is valid, and its control block is the program's to write.
        unsafe {
            (&raw mut (*self.0).cb[1]).write_volatile(REDIRECTED);
            helpers::bpf_redirect(device, 0);
        }
        Action::Redirect
    }

    #[inline(always)]
    pub fn was_redirected(self) -> bool {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*self.0).cb[1]).read_volatile() == REDIRECTED }
    }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { helpers::bpf_ktime_get_coarse_ns() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { helpers::bpf_get_prandom_u32() }
}

#[repr(u64)]
pub enum Repeat {
    Again = 0,
    Stop = 1,
}

/// Calls `step` up to `times` times. The verifier walks a plain loop once for each round, and that
/// of Linux 6.1 refuses some of the ways in which LLVM lays one out.
#[inline(always)]
pub fn repeat<T>(times: u32, state: &mut T, step: extern "C" fn(u64, &mut T) -> Repeat) {
    // SAFETY: the helper passes `state` on to `step`, and keeps neither.
    unsafe { helpers::bpf_loop(times, step as *mut _, core::ptr::from_mut(state).cast(), 0) };
}
