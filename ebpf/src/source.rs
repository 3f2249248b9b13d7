//! Which of the node's addresses a flow is masqueraded to. The agent works that out from the routes.

use aya_ebpf::maps::lpm_trie::Key;
use wgnode_abi::SourceKey;

use crate::packet::Family;

/// The source for a new flow, where it is not the uplink's usual one.
#[inline(never)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would take scarce stack")]
pub fn towards<A: Family>(tunnel: u32, uplink: u32, destination: &A) -> Option<&'static A> {
    let key = SourceKey { tunnel, uplink, destination: *destination };
    A::sources().get(&Key::new(SourceKey::<A>::BITS, key))
}

#[inline(always)]
pub fn is_the_nodes<A: Family>(address: &A) -> bool {
    towards(0, 0, address).is_some()
}

#[inline(always)]
pub fn is_unspecified<A: Family>(address: &A) -> bool {
    address.words().iter().fold(0, |all, word| all | word) == 0
}
