//! The maps. A pinned map's name is its file's name, and ends in the version of its layout.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf};
use wgnode_abi::flow::{Approval, Flow, Owner, Tuple};
use wgnode_abi::policy::PolicyKey;
use wgnode_abi::{Counter, Peer, Uplink, V4, V6, maps as size};

/// For whom the rest of a fragmented reply is.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Fragments<A> {
    pub address: A,
    /// In seconds.
    pub until: u32,
}

/// The maps that each family has of its own.
pub trait Tables: Sized + 'static {
    fn peers() -> &'static HashMap<Self, Peer<Self>>;
    fn uplinks() -> &'static HashMap<u32, Uplink<Self>>;
    /// Never an LRU map, which would evict live flows, or one half of a flow and its port.
    fn flows() -> &'static HashMap<Tuple<Self>, Flow<Self>>;
    fn ports() -> &'static HashMap<Tuple<Self>, Owner<Self>>;
    fn approvals() -> &'static HashMap<Tuple<Self>, Approval>;
    fn nominations() -> &'static RingBuf;
    /// Under the reply's tuple, with the fragment id in place of the ports.
    fn fragments() -> &'static LruHashMap<Tuple<Self>, Fragments<Self>>;
    /// Where a new flow is put together, as it does not fit on the stack.
    fn draft() -> &'static PerCpuArray<Flow<Self>>;
}

macro_rules! tables {
    ($family:ty { $($method:ident = $name:literal: $map:ty = $value:expr;)* }) => {
        impl Tables for $family {$(
            #[inline(always)]
            fn $method() -> &'static $map {
                #[unsafe(link_section = "maps")]
                #[unsafe(export_name = $name)]
                static MAP: $map = $value;
                &MAP
            }
        )*}
    };
    ($a:ty, [$peers:literal, $uplinks:literal, $flows:literal, $ports:literal, $approvals:literal,
             $nominations:literal, $fragments:literal, $draft:literal], $flags:expr) => {
        tables!($a {
            peers = $peers: HashMap<$a, Peer<$a>> = HashMap::pinned(size::PEERS, BPF_F_NO_PREALLOC);
            uplinks = $uplinks: HashMap<u32, Uplink<$a>> =
                HashMap::pinned(size::UPLINKS, BPF_F_NO_PREALLOC);
            flows = $flows: HashMap<Tuple<$a>, Flow<$a>> = HashMap::pinned(size::FLOWS, $flags);
            ports = $ports: HashMap<Tuple<$a>, Owner<$a>> = HashMap::pinned(size::FLOWS, $flags);
            approvals = $approvals: HashMap<Tuple<$a>, Approval> =
                HashMap::pinned(size::APPROVALS, BPF_F_NO_PREALLOC);
            nominations = $nominations: RingBuf = RingBuf::with_byte_size(1 << 20, 0);
            fragments = $fragments: LruHashMap<Tuple<$a>, Fragments<$a>> = LruHashMap::pinned(4096, 0);
            draft = $draft: PerCpuArray<Flow<$a>> = PerCpuArray::with_max_entries(1, 0);
        });
    };
}

tables!(
    V4,
    [
        "peers4_1",
        "uplinks4_1",
        "flows4_1",
        "ports4_1",
        "approvals4_1",
        "nominations4",
        "fragments4_1",
        "draft4"
    ],
    0
);
// Most gateways carry no IPv6, so its flows take memory only as they come.
tables!(
    V6,
    [
        "peers6_1",
        "uplinks6_1",
        "flows6_1",
        "ports6_1",
        "approvals6_1",
        "nominations6",
        "fragments6_1",
        "draft6"
    ],
    BPF_F_NO_PREALLOC
);

#[map(name = "policy_1")]
pub static POLICY: LpmTrie<PolicyKey, u64> = LpmTrie::pinned(size::POLICY, BPF_F_NO_PREALLOC);

/// By peer id: the time up to which its allowance of ICMP rejections is spent.
#[map(name = "rejections")]
pub static REJECTIONS: LruHashMap<u64, u64> = LruHashMap::with_max_entries(4096, 0);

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
