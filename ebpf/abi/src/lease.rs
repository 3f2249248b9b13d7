//! The offloads of release 0.1.0. No map holds these types any more: see [`crate::offload`].

#![expect(deprecated)]

use crate::address::Address;
use crate::flow::{Tuple, Way};
use crate::time::SECOND;

#[deprecated(note = "see `offload::Control::lifetime`")]
pub const LEASE: u64 = SECOND;
#[deprecated(note = "an approval lasts as long as its flow")]
pub const APPROVAL: u64 = 2 * SECOND;

#[deprecated(note = "see `offload::Event`")]
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Nomination<A> {
    pub flow: Tuple<A>,
    pub device: u32,
    pub packets: u32,
}

#[deprecated(note = "see `offload::Offload`")]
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
        self.leaves_as.reversed().in_tunnel(way.pick(0, self.to))
    }
}

#[deprecated(note = "see `offload::Offload::state`")]
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Approval<A> {
    pub until: u64,
    pub lease: Tuple<A>,
}
