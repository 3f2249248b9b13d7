//! Lowers the segment size that a SYN announces, so that TCP does not depend on path MTU discovery.

use super::checksum::Sum;
use super::family::Family;
use super::fields::{Fragment, Packet};
use super::headers::{SYN, TcpHeader};
use crate::skb::{self, Repeat, Skb};

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const SEGMENT_SIZE: u8 = 2;
const MOST_OPTIONS: u32 = 40;

struct Search {
    skb: Skb,
    at: u32,
    end: u32,
    /// The offset of the MSS option's value, or 0 if there is none.
    found: u32,
}

impl<A: Family> Packet<A> {
    /// Lowers a SYN's MSS to fit `mtu`. A SYN without the option implies 536 bytes, which always
    /// fit.
    #[inline(always)]
    pub fn clamp_mss(&self, skb: Skb, mtu: u32) {
        if self.tcp_flags & SYN != 0 && self.fragment == Fragment::Whole {
            self.lower_mss(skb, mtu);
        }
    }

    #[inline(never)]
    fn lower_mss(&self, skb: Skb, mtu: u32) {
        let tcp = size_of::<TcpHeader>() as u32;
        let most = mtu.saturating_sub(size_of::<A::Header>() as u32 + tcp).min(u16::MAX.into());
        let mut search = Search { skb, at: self.transport + tcp, end: self.payload, found: 0 };
        skb::repeat(MOST_OPTIONS, &mut search, next_option);
        let (at, new) = (search.found, (most as u16).to_be());
        if at != 0
            && let Some(old) = skb.load::<u16>(at)
            && u32::from(u16::from_be(old)) > most
            && skb.store(at, &new, 0).is_ok()
        {
            // At an odd offset the value straddles two 16-bit words, so it enters the sum
            // byte-swapped.
            let is_odd = (at - self.transport) % 2 == 1;
            let (old, new) = if is_odd { (old.swap_bytes(), new.swap_bytes()) } else { (old, new) };
            self.adjust(skb, Sum::ZERO.and_change(old, new), false).ok();
        }
    }
}

extern "C" fn next_option(_round: u64, search: &mut Search) -> Repeat {
    if search.at + 4 > search.end {
        return Repeat::Stop;
    }
    match search.skb.load::<u16>(search.at).map(u16::to_ne_bytes) {
        Some([NO_OPERATION, _]) => search.at += 1,
        Some([SEGMENT_SIZE, 4]) => {
            search.found = search.at + 2;
            return Repeat::Stop;
        }
        None | Some([END, _] | [_, 0 | 1]) => return Repeat::Stop,
        Some([_, length]) => search.at += u32::from(length),
    }
    Repeat::Again
}
