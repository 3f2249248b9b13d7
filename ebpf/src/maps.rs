//! The maps, and the value types that only the programs use. A pinned map's name is its file name,
//! and ends in the version of its layout. The other maps are caches, which start empty each time
//! the programs are loaded.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf};
use wgnode_abi::flow::{Flow, Owner, Tuple};
use wgnode_abi::offload::{Approval, Offload};
use wgnode_abi::peer::{Meter, PeerLimits, RangeKey};
use wgnode_abi::policy::PolicyKey;
use wgnode_abi::{
    Alias, Counter, DropKey, Drops, PeerEntry, SourceKey, Uplink, V4, V6, maps as size,
};

pub const ACTIVITY_BITS: u32 = 14;
pub const VERDICT_CACHE_BITS: u32 = 10;

/// Counts the packets on the kernel's path of all flows that hash to one cell. Approval is requested
/// for the flow whose packet reaches the threshold, which is most likely the busiest of them.
#[repr(C)]
pub struct Activity {
    pub since: u64,
    /// No request is made before this time.
    pub quiet_until: u64,
    pub packets: u32,
    padding: u32,
}

/// A destination and port that a policy has accepted. A policy table's id is a hash of its content,
/// so an entry never becomes stale.
#[repr(C)]
pub struct CachedVerdict<A> {
    pub table: u64,
    pub protocol_and_port: u32,
    pub destination: A,
}

/// The translated address for the later fragments of a packet. It is unspecified while some of them
/// are held, and the first has yet to come.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FragmentAddress<A> {
    pub address: A,
    /// When the entry expires, in seconds.
    pub until: u32,
}

pub const HELD_FRAGMENTS: u32 = 256;
pub const LONGEST_HELD: usize = 2048;

/// A copy of a fragment that arrived before the first of its packet.
#[repr(C)]
pub struct HeldFragment {
    /// A hash of what the packet's fragments share, or 0 in a free cell.
    pub packet: u32,
    pub length: u32,
    /// In seconds of the coarse clock. After that, the server may use the fragment id again.
    pub until: u32,
    pub bytes: [u8; LONGEST_HELD],
}

/// The maps that exist once for each address family.
pub trait Tables: Sized + 'static {
    fn peers() -> &'static HashMap<Self, PeerEntry<Self>>;
    fn sites() -> &'static LpmTrie<Self, PeerEntry<Self>>;
    fn ranges() -> &'static LpmTrie<RangeKey<Self>, u32>;
    fn aliases() -> &'static HashMap<u32, Alias<Self>>;
    fn uplinks() -> &'static HashMap<u32, Uplink<Self>>;
    fn sources() -> &'static LpmTrie<SourceKey<Self>, Self>;
    /// Not an LRU map: that would evict live flows, or a flow without its port.
    fn flows() -> &'static HashMap<Tuple<Self>, Flow<Self>>;
    fn ports() -> &'static HashMap<Tuple<Self>, Owner<Self>>;
    fn offloads() -> &'static HashMap<Tuple<Self>, Offload<Self>>;
    fn approvals() -> &'static HashMap<Tuple<Self>, Approval<Self>>;
    fn verdicts() -> &'static PerCpuArray<CachedVerdict<Self>>;
    fn requests() -> &'static RingBuf;
    /// Keyed by the packet's tuple, with the fragment id in place of the ports.
    fn fragments() -> &'static LruHashMap<Tuple<Self>, FragmentAddress<Self>>;
    /// Scratch space in which a new flow is built, since it does not fit on the stack.
    fn scratch() -> &'static PerCpuArray<Flow<Self>>;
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
            table!(sources, concat!("sources", $v, "_1"), LpmTrie<SourceKey<$a>, $a>,
                LpmTrie::pinned(size::SOURCES, ON_DEMAND));
            table!(flows, concat!("flows", $v, "_1"), HashMap<Tuple<$a>, Flow<$a>>,
                HashMap::pinned(size::FLOWS, $flow_flags));
            table!(ports, concat!("ports", $v, "_1"), HashMap<Tuple<$a>, Owner<$a>>,
                HashMap::pinned(size::FLOWS, $flow_flags));
            table!(ranges, concat!("ranges", $v, "_1"), LpmTrie<RangeKey<$a>, u32>,
                LpmTrie::pinned(size::RANGES, ON_DEMAND));
            table!(offloads, concat!("offloads", $v), HashMap<Tuple<$a>, Offload<$a>>,
                HashMap::with_max_entries(size::OFFLOADS, ON_DEMAND));
            table!(approvals, concat!("approvals", $v), HashMap<Tuple<$a>, Approval<$a>>,
                HashMap::with_max_entries(size::OFFLOADS, ON_DEMAND));
            table!(verdicts, concat!("verdicts", $v), PerCpuArray<CachedVerdict<$a>>,
                PerCpuArray::with_max_entries(1 << VERDICT_CACHE_BITS, 0));
            table!(requests, concat!("requests", $v), RingBuf,
                RingBuf::with_byte_size(1 << 20, 0));
            table!(fragments, concat!("fragments", $v, "_1"), LruHashMap<Tuple<$a>, FragmentAddress<$a>>,
                LruHashMap::pinned(4096, 0));
            table!(scratch, concat!("scratch", $v), PerCpuArray<Flow<$a>>,
                PerCpuArray::with_max_entries(1, 0));
        }
    };
}

tables!(V4, "4", 0);
// Most gateways carry no IPv6, so its flow tables are not preallocated.
tables!(V6, "6", ON_DEMAND);

#[map(name = "policy_1")]
pub static POLICY: LpmTrie<PolicyKey, u64> = LpmTrie::pinned(size::POLICY, ON_DEMAND);

/// The indexes of the WireGuard devices of all networks.
#[map(name = "tunnels_1")]
pub static TUNNELS: HashMap<u32, u32> = HashMap::pinned(size::UPLINKS, ON_DEMAND);

/// By slot. The pinned name is part of the stored format, and so differs from the type's.
#[map(name = "terms_1")]
pub static LIMITS: Array<PeerLimits> = Array::pinned(size::PEERS, 0);

#[map(name = "meters_1")]
pub static METERS: Array<Meter> = Array::pinned(size::PEERS, 0);

/// By slot, how many of the flows in `Meter::opened` have ended. The agent's sweep writes it.
#[map(name = "ended_1")]
pub static ENDED: Array<u64> = Array::pinned(size::PEERS, 0);

#[map(name = "drops_1")]
pub static DROPS: HashMap<DropKey, Drops> = HashMap::pinned(size::DROPS, ON_DEMAND);

#[map(name = "activity")]
pub static ACTIVITY: Array<Activity> = Array::with_max_entries(1 << ACTIVITY_BITS, 0);

/// A ring, in which a new fragment replaces the oldest.
#[map(name = "held")]
pub static HELD: Array<HeldFragment> = Array::with_max_entries(HELD_FRAGMENTS, 0);

/// How many fragments have been held.
#[map(name = "held_count")]
pub static HELD_COUNT: Array<u32> = Array::with_max_entries(1, 0);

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
    // it meanwhile, but all values are plain integers and every use tolerates a stale one.
    found.map(|value| unsafe { &mut *value })
}

/// Adds atomically, for a value that other CPUs add to as well.
#[inline(always)]
pub fn add(value: &mut u64, amount: u64) {
    use core::intrinsics::{AtomicOrdering, atomic_xadd};
    // SAFETY: a reference is valid and aligned. The target has no `AtomicU64::fetch_add`.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(value, amount) };
}

/// A multiplicative hash. Use its upper bits: the lower ones are poorly mixed.
#[inline(always)]
pub fn hash(seed: u32, words: &[u32]) -> u32 {
    words.iter().fold(seed, |hash, word| (hash.rotate_left(16) ^ word).wrapping_mul(0x9e37_79b1))
}
