//! Internet checksum arithmetic (RFC 1071 and RFC 1624), which works in either byte order.

use wgnode_abi::Address;
use wgnode_abi::flow::Tuple;

/// A ones' complement sum whose carries have not been folded in yet.
#[derive(Clone, Copy)]
pub struct Sum(u64);

impl Sum {
    pub const ZERO: Self = Self(0);

    #[inline(always)]
    pub fn of(words: &[u32]) -> Self {
        Self(words.iter().fold(0, |sum, word| sum + u64::from(*word)))
    }

    /// By how much a sum changes when `old` becomes `new`.
    #[inline(always)]
    pub fn of_change(old: &[u32], new: &[u32]) -> Self {
        Self(old.iter().zip(new).fold(0, |sum, (old, new)| sum + u64::from(!old) + u64::from(*new)))
    }

    /// By how much a sum changes when both addresses of `old` become those of `new`.
    #[inline(always)]
    pub fn of_addresses<A: Address>(old: &Tuple<A>, new: &Tuple<A>) -> Self {
        Self::of_change(old.source.words(), new.source.words())
            .and(Self::of_change(old.destination.words(), new.destination.words()))
    }

    #[inline(always)]
    pub fn and_change(self, old: u16, new: u16) -> Self {
        Self(self.0 + u64::from(!old) + u64::from(new))
    }

    #[inline(always)]
    pub fn and(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    /// The sum folded to 32 bits, as the kernel's checksum helpers take it.
    #[inline(always)]
    pub fn folded(self) -> u32 {
        let sum = (self.0 & 0xffff_ffff) + (self.0 >> 32);
        (sum + (sum >> 32)) as u32
    }

    #[inline(always)]
    pub fn checksum(self) -> u16 {
        let sum = self.folded();
        let sum = (sum & 0xffff) + (sum >> 16);
        !(sum + (sum >> 16)) as u16
    }

    /// What `checksum` becomes after this change.
    #[inline(always)]
    pub fn applied_to(self, checksum: u16) -> u16 {
        Self(self.0 + u64::from(!checksum)).checksum()
    }
}
