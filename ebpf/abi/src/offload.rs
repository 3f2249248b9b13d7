//! The offload table. An offload caches what the kernel's routing and netfilter did with one
//! direction of a flow, so that its next packets can take the direct path.
//!
//! The table is a set-associative cache in arrays, since the kernel inlines an array's lookup and not a
//! hash map's. The agent adds pages as it fills. Losing a cell costs a flow only speed.

use crate::address::Address;
use crate::flow::Tuple;
use crate::time::SECOND;

pub const CELLS_IN_SET: u32 = 4;
pub const CELLS_IN_PAGE: u32 = 8192;
pub const MOST_PAGES: u32 = 256;
/// `BPF_F_MMAPABLE`, which aligns the cells to cache lines.
pub const PAGE_FLAGS: u32 = 1 << 10;

/// An offload that has carried this many packets and is [`RECHECK_AFTER`] old ends, so that its
/// next packet shows any change which the agent cannot see.
pub const RECHECK_PACKETS: u16 = 16;
pub const RECHECK_AFTER: u32 = ticks(SECOND);

/// A time in the table's unit of about a millisecond. It wraps after 52 days.
#[inline(always)]
pub const fn ticks(nanoseconds: u64) -> u32 {
    (nanoseconds >> 20) as u32
}

/// The ticks since `then`. The margin is for a time from another CPU, whose clock may be ahead.
#[inline(always)]
pub fn age(then: u32, now: u64) -> u32 {
    ticks(now).wrapping_add(32).wrapping_sub(then)
}

/// What the agent tells the programs about the offloads of one address family.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Control {
    /// No packet goes direct after this time, which the agent advances while it watches the node.
    pub watched_until: u64,
    /// A secret, so that no peer can choose flows that crowd out another's.
    pub seed: u32,
    /// A new value ends every offload.
    pub generation: u32,
    /// The longest time that an offload lasts, in ticks.
    pub lifetime: u32,
    /// The number of cells less one.
    pub last_cell: u32,
}

impl Control {
    /// The index of the first cell of the set in which a key with this [`Tuple::digest`] lies.
    #[inline(always)]
    pub fn set_of(&self, digest: u64) -> u32 {
        (digest >> 32) as u32 & self.last_cell & !(CELLS_IN_SET - 1)
    }
}

#[inline(always)]
fn mix(digest: u64, words: &[u32]) -> u64 {
    words.iter().fold(digest, |digest, word| {
        (digest ^ u64::from(*word)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    })
}

impl<A: Address> Tuple<A> {
    /// The tuple with a device's index in the spare bits of `protocol`. Two networks can share a pool,
    /// and so a tuple.
    #[inline(always)]
    pub fn in_tunnel(&self, device: u32) -> Self {
        Self { protocol: self.protocol | device << 8, ..*self }
    }

    /// The device that [`Self::in_tunnel`] has added, or 0.
    #[inline(always)]
    pub fn device(&self) -> u32 {
        self.protocol >> 8
    }

    #[inline(always)]
    pub fn without_device(&self) -> Self {
        Self { protocol: self.protocol & 0xff, ..*self }
    }

    /// Whether the addresses and ports are equal.
    #[inline(always)]
    pub fn has_ends_of(&self, other: &Self) -> bool {
        self.ports() == other.ports()
            && self.source.same(&other.source)
            && self.destination.same(&other.destination)
    }

    #[inline(always)]
    pub fn digest(&self, seed: u64) -> u64 {
        let addresses = mix(mix(seed, self.source.words()), self.destination.words());
        mix(addresses, &[self.ports(), self.protocol])
    }
}

/// The values of [`Offload::state`].
pub mod state {
    pub const FREE: u8 = 0;
    /// The flow's packets are being counted, until it is worth asking the agent about it.
    pub const COUNTING: u8 = 1;
    /// The flow may bypass conntrack. Its next packet on the kernel's path activates the offload.
    pub const APPROVED: u8 = 2;
}

/// The values of [`Route::exit`].
pub mod exit {
    /// To an uplink without a link header.
    pub const IP: u8 = 0;
    /// To an uplink with one. `link` has the destination and source MACs.
    pub const ETHERNET: u8 = 1;
    /// From an uplink to a peer. `link[0]` is that uplink.
    pub const PEER: u8 = 2;
    /// From a peer to another. `link[0]` is the other's slot.
    pub const OTHER_PEER: u8 = 3;
}

/// What the direct path does with a packet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Route<A> {
    /// The tuple that packets are rewritten to, with the output device.
    pub leaves_as: Tuple<A>,
    pub link: [u32; 3],
    /// The slot of the peer whose limit applies, and whose config hash is part of the seal.
    pub slot: u16,
    /// The size of the packet that activated the offload. The route is known to carry no larger one.
    pub longest: u16,
}

impl<A: Address> Route<A> {
    /// A checksum of the route and of all that it depends on: the key's digest, the generation, and
    /// the peers' config hashes. CPUs write a cell without a lock, so a reader may see a mix of two
    /// routes. That fails this check, in whatever order the processor makes the writes visible.
    #[inline(always)]
    pub fn seal(&self, exit: u8, digest: u64, generation: u32, config: u64) -> u32 {
        let sizes = u32::from(self.slot) << 16 | u32::from(self.longest);
        let digest = mix(self.leaves_as.digest(digest ^ config), &self.link);
        (mix(digest, &[sizes, generation << 2 | u32::from(exit)]) >> 32) as u32
    }
}

/// The `config` of [`Route::seal`] for a flow between two peers.
#[inline(always)]
pub fn config_of_both(sender: u64, receiver: u64) -> u64 {
    sender ^ receiver.rotate_left(21)
}

/// One direction of a flow. The direction from the peer also holds the state of the whole flow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Offload<A> {
    /// The tuple with which packets arrive: from a peer with its device, and otherwise with none.
    pub key: Tuple<A>,
    pub route: Route<A>,
    /// [`Route::seal`] while the offload is active. Before that, a random number by which the agent
    /// tells this connection from a later one with the same tuple.
    pub seal: u32,
    /// In ticks, as is `used_at`.
    pub activated_at: u32,
    pub used_at: u32,
    /// The packets since the cell was taken, or since the offload was last activated.
    pub packets: u16,
    pub state: u8,
    pub exit: u8,
}

impl<A> Offload<A> {
    /// Whether the offload is young enough to carry a packet. Its seal must be checked too.
    #[inline(always)]
    pub fn is_current(&self, control: &Control, now: u64) -> bool {
        let age = age(self.activated_at, now);
        self.state == state::APPROVED
            && now < control.watched_until
            && age < control.lifetime
            && (self.packets < RECHECK_PACKETS || age < RECHECK_AFTER)
    }

    /// Whether the flow has been idle for so long that conntrack may have a new entry for it.
    #[inline(always)]
    pub fn has_lapsed(&self, control: &Control, now: u64) -> bool {
        age(self.used_at, now) > 2 * control.lifetime
    }
}

/// What the programs tell the agent.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event<A> {
    pub kind: u32,
    /// The index and the `seal` of the flow's cell, for [`event::REQUEST`].
    pub cell: u32,
    pub seal: u32,
    /// The key of the flow's direction from the peer.
    pub flow: Tuple<A>,
}

/// The values of [`Event::kind`].
pub mod event {
    /// The flow has had enough packets to be worth an approval.
    pub const REQUEST: u32 = 0;
    /// Conntrack has just seen a packet of the flow, and will miss the next ones.
    pub const ACTIVATED: u32 = 1;
    /// The flow found no cell. Only one such packet in [`super::CROWDED_SAMPLE`] is reported.
    pub const CROWDED: u32 = 2;
}

pub const CROWDED_SAMPLE: u32 = 16;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::V4;

    const NOW: u64 = 1000 * SECOND;
    const CONTROL: Control = Control {
        watched_until: NOW + 1,
        seed: 7,
        generation: 1,
        lifetime: ticks(30 * SECOND),
        last_cell: 8191,
    };

    fn tuple(host: u32, port: u16) -> Tuple<V4> {
        let (source, destination) = (V4([(0x0a08_0000 + host).to_be()]), V4([0x0202_00c0]));
        Tuple { source, destination, source_port: port.to_be(), destination_port: 443, protocol: 6 }
    }

    #[test]
    fn a_busy_flow_is_rechecked_each_second_and_a_slow_one_after_its_lifetime() {
        let is_current = |seconds: u64, packets, control| {
            let activated_at = ticks(NOW - seconds * SECOND);
            Offload::<V4> { activated_at, packets, state: state::APPROVED, ..Offload::default() }
                .is_current(&control, NOW)
        };
        assert!(is_current(0, 60_000, CONTROL) && !is_current(1, 16, CONTROL));
        assert!(is_current(29, 15, CONTROL) && !is_current(30, 0, CONTROL));
        assert!(!is_current(0, 0, Control { watched_until: NOW, ..CONTROL }), "no agent watches");
    }

    #[test]
    fn a_seal_depends_on_every_field_of_the_route_and_on_all_that_it_was_made_under() {
        let route = Route { leaves_as: tuple(2, 4000), link: [1, 2, 3], slot: 4, longest: 552 };
        let mut seals = [
            route.seal(1, 1, 1, 1),
            route.seal(2, 1, 1, 1),
            route.seal(1, 2, 1, 1),
            route.seal(1, 1, 2, 1),
            route.seal(1, 1, 1, 1 | 1 << 63),
            Route { leaves_as: tuple(3, 4000), ..route }.seal(1, 1, 1, 1),
            Route { leaves_as: tuple(2, 4001), ..route }.seal(1, 1, 1, 1),
            Route { leaves_as: tuple(2, 4000).in_tunnel(1), ..route }.seal(1, 1, 1, 1),
            Route { link: [1, 2, 4], ..route }.seal(1, 1, 1, 1),
            Route { slot: 5, ..route }.seal(1, 1, 1, 1),
            Route { longest: 553, ..route }.seal(1, 1, 1, 1),
        ];
        seals.sort_unstable();
        assert!(seals.windows(2).all(|pair| pair[0] != pair[1]));
    }

    #[test]
    fn flows_of_neighbouring_peers_and_ports_spread_over_the_sets() {
        let mut in_set = [0u32; CELLS_IN_PAGE as usize];
        for flow in 0..3000 {
            let digest =
                tuple(flow % 100, 40_000 + (flow / 100) as u16).digest(CONTROL.seed.into());
            in_set[CONTROL.set_of(digest) as usize] += 1;
        }
        let left_out: u32 = in_set.iter().map(|flows| flows.saturating_sub(CELLS_IN_SET)).sum();
        assert!(left_out < 90, "{left_out} of 3,000 flows find their set full");
    }
}
