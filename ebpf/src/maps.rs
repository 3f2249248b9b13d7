//! The maps. A pinned map's name is its file's name, and ends in the version of its layout. The
//! others are caches, which each load of the programs starts afresh.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf};
use wgnode_abi::flow::{Flow, Owner, Tuple};
use wgnode_abi::lease::{Approval, Lease};
use wgnode_abi::peer::{Meter, PeerLimits, RangeKey};
use wgnode_abi::policy::PolicyKey;
use wgnode_abi::{Alias, Counter, DropKey, Drops, PeerEntry, Uplink, V4, V6, maps as size};

use crate::direct::{ACTIVITY_CELLS, Activity};
use crate::policy::{REMEMBERED, Remembered};

/// The address that the rest of a fragmented packet gets.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Fragments<A> {
    pub address: A,
    /// In seconds.
    pub until: u32,
}

/// The maps that each family has of its own.
pub trait Tables: Sized + 'static {
    fn peers() -> &'static HashMap<Self, PeerEntry<Self>>;
    fn sites() -> &'static LpmTrie<Self, PeerEntry<Self>>;
    fn ranges() -> &'static LpmTrie<RangeKey<Self>, u32>;
    fn aliases() -> &'static HashMap<u32, Alias<Self>>;
    fn uplinks() -> &'static HashMap<u32, Uplink<Self>>;
    /// Never an LRU map, which would evict live flows, or one half of a flow and its port.
    fn flows() -> &'static HashMap<Tuple<Self>, Flow<Self>>;
    fn ports() -> &'static HashMap<Tuple<Self>, Owner<Self>>;
    fn leases() -> &'static HashMap<Tuple<Self>, Lease<Self>>;
    fn approvals() -> &'static HashMap<Tuple<Self>, Approval<Self>>;
    fn verdicts() -> &'static PerCpuArray<Remembered<Self>>;
    fn nominations() -> &'static RingBuf;
    /// Under the packet's tuple, with the fragment id in place of the ports.
    fn fragments() -> &'static LruHashMap<Tuple<Self>, Fragments<Self>>;
    /// Where a new flow is put together, as it does not fit on the stack.
    fn draft() -> &'static PerCpuArray<Flow<Self>>;
}

macro_rules! table {
    ($method:ident, $name:expr, $map:ty, $value:expr) => {
        #[inline(always)]
        fn $method() -> &'static $map {
            #[unsafe(link_section = "maps")]
            #[unsafe(export_name = $name)]
            static MAP: $map = $value;
            &MAP
        }
    };
}

const ON_DEMAND: u32 = BPF_F_NO_PREALLOC;

#[rustfmt::skip]
macro_rules! tables {
    ($a:ty, $v:literal, $flow_flags:expr) => {
        impl Tables for $a {
            table!(peers, concat!("peers", $v, "_1"), HashMap<$a, PeerEntry<$a>>,
                HashMap::pinned(size::PEERS, ON_DEMAND));
            table!(sites, concat!("sites", $v, "_1"), LpmTrie<$a, PeerEntry<$a>>,
                LpmTrie::pinned(size::SITES, ON_DEMAND));
            table!(aliases, concat!("aliases", $v, "_1"), HashMap<u32, Alias<$a>>,
                HashMap::pinned(size::UPLINKS, ON_DEMAND));
            table!(uplinks, concat!("uplinks", $v, "_1"), HashMap<u32, Uplink<$a>>,
                HashMap::pinned(size::UPLINKS, ON_DEMAND));
            table!(flows, concat!("flows", $v, "_1"), HashMap<Tuple<$a>, Flow<$a>>,
                HashMap::pinned(size::FLOWS, $flow_flags));
            table!(ports, concat!("ports", $v, "_1"), HashMap<Tuple<$a>, Owner<$a>>,
                HashMap::pinned(size::FLOWS, $flow_flags));
            table!(ranges, concat!("ranges", $v, "_1"), LpmTrie<RangeKey<$a>, u32>,
                LpmTrie::pinned(size::RANGES, ON_DEMAND));
            table!(leases, concat!("leases", $v), HashMap<Tuple<$a>, Lease<$a>>,
                HashMap::with_max_entries(size::LEASES, ON_DEMAND));
            table!(approvals, concat!("approvals", $v), HashMap<Tuple<$a>, Approval<$a>>,
                HashMap::with_max_entries(size::LEASES, ON_DEMAND));
            table!(verdicts, concat!("verdicts", $v), PerCpuArray<Remembered<$a>>,
                PerCpuArray::with_max_entries(REMEMBERED, 0));
            table!(nominations, concat!("nominations", $v), RingBuf,
                RingBuf::with_byte_size(1 << 20, 0));
            table!(fragments, concat!("fragments", $v, "_1"), LruHashMap<Tuple<$a>, Fragments<$a>>,
                LruHashMap::pinned(4096, 0));
            table!(draft, concat!("draft", $v), PerCpuArray<Flow<$a>>,
                PerCpuArray::with_max_entries(1, 0));
        }
    };
}

tables!(V4, "4", 0);
// Most gateways carry no IPv6, so its flows take memory only as they come.
tables!(V6, "6", ON_DEMAND);

#[map(name = "policy_1")]
pub static POLICY: LpmTrie<PolicyKey, u64> = LpmTrie::pinned(size::POLICY, ON_DEMAND);

/// The devices of all networks.
#[map(name = "tunnels_1")]
pub static TUNNELS: HashMap<u32, u32> = HashMap::pinned(size::UPLINKS, ON_DEMAND);

#[map(name = "terms_1")]
pub static TERMS: Array<PeerLimits> = Array::pinned(size::PEERS, 0);

#[map(name = "meters_1")]
pub static METERS: Array<Meter> = Array::pinned(size::PEERS, 0);

/// By slot: how many of the flows that its meter counts have ended.
#[map(name = "ended_1")]
pub static ENDED: Array<u64> = Array::pinned(size::PEERS, 0);

#[map(name = "drops_1")]
pub static DROPS: HashMap<DropKey, Drops> = HashMap::pinned(size::DROPS, ON_DEMAND);

#[map(name = "activity")]
pub static ACTIVITY: Array<Activity> = Array::with_max_entries(ACTIVITY_CELLS, 0);

#[map(name = "counters_1")]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::pinned(Counter::SLOTS, 0);

#[inline(always)]
pub fn count(counter: Counter) {
    if let Some(count) = entry(COUNTERS.get_ptr_mut(counter as u32)) {
        *count = count.wrapping_add(1);
    }
}

/// The result of a lookup, as a reference.
#[inline(always)]
pub fn entry<T>(found: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the kernel keeps a map value's memory while the program runs. Another CPU may write
    // it meanwhile; all values are plain integers, and each use bears a stale one.
    found.map(|value| unsafe { &mut *value })
}

/// Adds to a value that other CPUs add to as well.
#[inline(always)]
pub fn add(value: &mut u64, amount: u64) {
    use core::intrinsics::{AtomicOrdering, atomic_xadd};
    // SAFETY: a reference is valid and aligned. The target has no `AtomicU64::fetch_add`.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(value, amount) };
}

/// Spreads `words` over the upper bits of the result.
#[inline(always)]
pub fn hash(seed: u32, words: &[u32]) -> u32 {
    words.iter().fold(seed, |hash, word| (hash.rotate_left(16) ^ word).wrapping_mul(0x9e37_79b1))
}
