//! Finds and assigns the cells of the offload table.

use wgnode_abi::SECOND;
use wgnode_abi::flow::Tuple;
use wgnode_abi::offload::{
    CELLS_IN_PAGE, CELLS_IN_SET, CROWDED_SAMPLE, Control, Event, Offload, age, event, state, ticks,
};

use crate::maps::entry;
use crate::packet::Family;
use crate::skb;

/// A flow that is not yet approved gives up its cell to another after this long without a packet.
const COUNTING_IDLE: u32 = ticks(5 * SECOND);

#[inline(always)]
pub fn cell<A: Family>(index: u32) -> Option<&'static mut Offload<A>> {
    let found = A::offloads().get_value_ptr_mut(index / CELLS_IN_PAGE, &(index % CELLS_IN_PAGE));
    entry(found.map(<*mut A::Cell>::cast))
}

/// The cell that has `key` and its index, in the set that starts at `set`.
#[inline(always)]
pub fn find<A: Family>(set: u32, key: &Tuple<A>) -> Option<(u32, &'static mut Offload<A>)> {
    let page = A::offloads().get(set / CELLS_IN_PAGE)?;
    (0..CELLS_IN_SET).map(|place| set + place).find_map(|index| {
        let cell =
            entry(page.get_ptr_mut(index % CELLS_IN_PAGE).map(<*mut A::Cell>::cast::<Offload<A>>))?;
        is_key_of(cell, key).then_some((index, cell))
    })
}

#[inline(always)]
pub fn is_key_of<A: Family>(cell: &Offload<A>, key: &Tuple<A>) -> bool {
    // SAFETY: a reference is valid. The reads are volatile, or the compiler would keep a copy of each
    // word of an IPv6 key on the stack.
    let is_same = |(own, word): (&u32, &u32)| *own == unsafe { core::ptr::read_volatile(word) };
    let has = |own: &A, address: &A| match A::VERSION {
        4 => own.same(address),
        _ => own.words().iter().zip(address.words()).all(is_same),
    };
    cell.key.ports() == key.ports()
        && cell.key.protocol == key.protocol
        && has(&cell.key.source, &key.source)
        && has(&cell.key.destination, &key.destination)
}

/// The index of a cell that `key` may take: the one that has been idle for longest, if that is free
/// or worth nothing. Otherwise a few packets take it all the same, which favours busy flows.
#[inline(always)]
pub fn find_room<A: Family>(control: &Control, set: u32, key: &Tuple<A>, now: u64) -> Option<u32> {
    let (mut idlest, mut longest) = (set, 0);
    for index in (0..CELLS_IN_SET).map(|place| set + place) {
        let Some(cell) = cell::<A>(index) else { break };
        let idle = age(cell.used_at, now);
        if cell.state == state::FREE
            || cell.has_lapsed(control, now)
            || cell.state == state::COUNTING && idle > COUNTING_IDLE
        {
            return Some(index);
        }
        if idle > longest {
            (idlest, longest) = (index, idle);
        }
    }
    (skb::random().is_multiple_of(CROWDED_SAMPLE) && tell_agent(event::CROWDED, key, 0, 0))
        .then_some(idlest)
}

#[inline(always)]
pub fn free<A>(cell: &mut Offload<A>) {
    (cell.state, cell.key.protocol) = (state::FREE, 0);
}

/// Returns false if the ring is full, as it is while no agent runs.
#[inline(always)]
pub fn tell_agent<A: Family>(kind: u32, flow: &Tuple<A>, cell: u32, seal: u32) -> bool {
    // The event is built in the ring, since the stack has no room for it.
    let Some(mut reserved) = A::events().reserve::<Event<A>>(0) else { return false };
    reserved.write(Event { kind, cell, seal, flow: *flow });
    reserved.submit(0);
    true
}
