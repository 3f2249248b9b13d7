//! The former names of [`crate::offload`]'s items. Where a field was renamed too, the old name is a
//! struct of its own with the same layout.

#![expect(deprecated)]

use crate::address::Address;
use crate::flow::{Tuple, Way};
use crate::offload::{APPROVAL_LIFETIME, OFFLOAD_LIFETIME, Offload, OffloadRequest};

#[deprecated(note = "renamed to `offload::OFFLOAD_LIFETIME`")]
pub const LEASE: u64 = OFFLOAD_LIFETIME;
#[deprecated(note = "renamed to `offload::APPROVAL_LIFETIME`")]
pub const APPROVAL: u64 = APPROVAL_LIFETIME;

#[deprecated(note = "renamed to `offload::OffloadRequest`")]
pub type Nomination<A> = OffloadRequest<A>;

#[deprecated(note = "use `offload::Offload`, in which `stamp` is `config_hash`")]
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Lease<A> {
    pub until: u64,
    pub stamp: u64,
    pub slot: u32,
    pub packets: u32,
    pub arriving_on: u32,
    pub from: u32,
    pub to: u32,
    pub macs: [u32; 3],
    pub longest: u32,
    pub ethernet: u32,
    pub leaves_as: Tuple<A>,
}

impl<A: Address> Lease<A> {
    pub fn opposite(&self, way: Way) -> Tuple<A> {
        Offload { leaves_as: self.leaves_as, to: self.to, ..Offload::default() }.opposite(way)
    }
}

#[deprecated(note = "use `offload::Approval`, in which `lease` is `offload`")]
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Approval<A> {
    pub until: u64,
    pub lease: Tuple<A>,
}
