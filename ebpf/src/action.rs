//! What a hook decides about a packet.

use wgnode_abi::Counter;

/// What a hook does with a packet. It is as wide as a [`Counter`], so that an [`Outcome`] has no
/// undefined bits: LLVM may leave part of a pointer in those, which the verifier refuses to shift.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Action {
    /// Hand the packet on to other tc programs and the kernel.
    Pass,
    Redirect,
    /// Drop the packet. The hook has counted it already.
    Discard,
}

/// A hook's result. `Err` drops the packet and counts it under that reason.
pub type Outcome = Result<Action, Counter>;
