//! Safe wrappers for the kernel's packet buffer and BPF helpers.
//!
//! The load and store helpers reach headers outside the linear data, but each costs a call. If a
//! program writes to packets directly, the kernel copies every cloned packet before running it. So
//! only the WireGuard ingress program, which sees none of the node's own traffic, does that.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::{__sk_buff, BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::TcContext;
use wgnode_abi::Counter;

use crate::action::Action;

/// Marks a redirected packet, in its control block. No packet from outside can carry this value: IP
/// forwarding clears that word, and uses its first byte for the length of the IP options.
const REDIRECTED: u32 = u32::from_ne_bytes(*b"wgn!");

/// The verifier requires an upper bound on an offset into the packet.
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

/// How bytes get into the packet.
#[derive(Clone, Copy)]
pub enum Write {
    /// By [`Skb::overwrite`].
    Directly,
    /// By [`Skb::store`], which also updates a sum that the network card took of the whole packet.
    ByHelper,
}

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

/// A length from 1 to `N`, a power of two. The mask is what shows the verifier those bounds.
#[inline(always)]
fn bounded<const N: usize>(length: u32) -> Option<u32> {
    let last = length.wrapping_sub(1);
    // SAFETY: a local variable. The volatile read keeps the compiler from dropping the mask.
    (last < N as u32).then(|| (unsafe { (&raw const last).read_volatile() } & (N as u32 - 1)) + 1)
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

    /// Like [`Self::load`], for more bytes than fit on the stack.
    #[inline(always)]
    pub fn load_into<const N: usize>(self, offset: u32, to: &mut [u8; N]) -> bool {
        // SAFETY: the helper checks the packet's bounds, and `to` has room.
        unsafe {
            helpers::bpf_skb_load_bytes(self.0.cast(), offset, to.as_mut_ptr().cast(), N as u32)
                == 0
        }
    }

    /// A pointer to the `T` at `offset`, if all of it is in the linear data.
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

    /// Like [`Self::load`] but without a helper call. `None` unless all of `T` is in the linear
    /// data.
    #[inline(always)]
    pub fn in_place<T: Plain>(self, offset: u32) -> Option<T> {
        // SAFETY: `T` is within the packet, and `Plain`. The kernel aligns the IP header on
        // processors that require it.
        self.place::<T>(offset).map(|at| unsafe { at.read() })
    }

    /// Like [`Self::store`], but writes directly where it can. Only for the WireGuard ingress
    /// program: the module's comment says why.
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

    #[inline(always)]
    pub fn write<T: Plain>(self, offset: u32, value: &T, write: Write) -> Result<(), Counter> {
        match write {
            Write::Directly => self.overwrite(offset, value),
            Write::ByHelper => self.store(offset, value, BPF_F_RECOMPUTE_CSUM),
        }
    }

    /// Updates the transport checksum at `offset` for a change of `difference` in the bytes it
    /// covers.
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

    /// Truncates the packet to `bytes`, or pads it with zeros.
    #[inline(always)]
    pub fn resize(self, bytes: u32) -> Result<(), Counter> {
        // SAFETY: no pointer into the packet is held.
        changed(unsafe { helpers::bpf_skb_change_tail(self.0, bytes, 0) })
    }

    /// Copies the whole packet, and returns its length. `None` if it does not fit.
    #[inline(always)]
    pub fn copy_to<const N: usize>(self, to: &mut [u8; N]) -> Option<u32> {
        let length = bounded::<N>(self.len())?;
        // SAFETY: the helper checks the packet's bounds, and `to` has room.
        let result = unsafe {
            helpers::bpf_skb_load_bytes(self.0.cast(), 0, to.as_mut_ptr().cast(), length)
        };
        (result == 0).then_some(length)
    }

    /// Replaces the whole packet by the first `length` of `bytes`.
    #[inline(always)]
    pub fn replace_by<const N: usize>(self, bytes: &[u8; N], length: u32) -> Result<(), Counter> {
        self.resize(length)?;
        let length = bounded::<N>(length).ok_or(Counter::RewriteFailed)?;
        let (from, flags) = (bytes.as_ptr().cast(), BPF_F_RECOMPUTE_CSUM.into());
        // SAFETY: the helper checks the packet's bounds, and `bytes` has that many.
        changed(unsafe { helpers::bpf_skb_store_bytes(self.0, 0, from, length, flags) })
    }

    /// Makes a copy of the packet arrive on the same device again.
    #[inline(always)]
    pub fn receive_again(self) {
        // SAFETY: no pointer into the packet is held.
        unsafe { helpers::bpf_clone_redirect(self.0, self.device(), BPF_F_INGRESS.into()) };
    }

    /// Sends the packet out of `device`, marked so that our egress hook there skips it.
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
pub fn timer_ticks() -> u64 {
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { helpers::bpf_jiffies64() }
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

/// Calls `step` up to `times` times, through `bpf_loop`. The verifier walks a plain loop once for
/// each iteration, and Linux 6.1's rejects some of the ways in which LLVM lays one out.
#[inline(always)]
pub fn repeat<T>(times: u32, state: &mut T, step: extern "C" fn(u64, &mut T) -> Repeat) {
    // SAFETY: the helper passes `state` on to `step`, and keeps neither.
    unsafe { helpers::bpf_loop(times, step as *mut _, core::ptr::from_mut(state).cast(), 0) };
}
