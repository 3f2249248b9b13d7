//! The maps, and the value types that only the programs use. A pinned map's name is its file name,
//! and ends in the version of its layout. The other maps are caches, which start empty each time
//! the programs are loaded.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::{self, ArrayOfMaps};
use aya_ebpf::macros::{btf_map, map};
use aya_ebpf::maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf};
use wgnode_abi::failover::{Endpoint, Recipient, SentHandshake, Settings, WAKE_ENTRIES};
use wgnode_abi::flow::{Flow, Owner, Tuple};
use wgnode_abi::flow_log::{LogKey, LoggedFlow};
use wgnode_abi::hosts::{HostEntry, HostKey};
use wgnode_abi::offload::{CELLS_IN_PAGE, Control, MOST_PAGES, Offload, PAGE_FLAGS, Route};
use wgnode_abi::peer::{Meter, OtherPrefixes, PeerLimits, RangeKey};
use wgnode_abi::policy::PolicyKey;
use wgnode_abi::{
    Alias, Counter, DropKey, Drops, NodeSettings, PeerEntry, SourceKey, Uplink, V4, V6,
    maps as size,
};

pub const VERDICT_CACHE_BITS: u32 = 10;

/// A cell is declared as an array of words. Linux 6.1 takes a page without BTF, as the agent makes them,
/// only for a map of maps whose pages hold no struct.
pub type OffloadPages<Cell> = ArrayOfMaps<
    btf_maps::Array<Cell, { CELLS_IN_PAGE as usize }, { PAGE_FLAGS as usize }>,
    { MOST_PAGES as usize },
>;

/// What an ingress hook knows about the last packet that it passed to the kernel on this CPU.
#[repr(C)]
pub struct Arrival<A> {
    /// The address of the packet's buffer, or 0 once an egress hook has taken this record.
    pub buffer: u64,
    /// When `peer` was looked up, or 0 if it was not.
    pub looked_up_at: u64,
    pub peer: PeerEntry<A>,
    /// The address that `peer` was found under.
    pub address: A,
    /// The key of the packet's offload.
    pub key: Tuple<A>,
    pub length: u32,
    pub device: u32,
    /// The generation of offloads before the packet crossed netfilter.
    pub generation: u32,
    /// For a reply, the peer's port that the masquerade was undone to.
    pub port: u16,
    pub is_offloadable: bool,
}

/// An offload that is being made. It does not fit on the stack.
#[repr(C)]
pub struct Draft<A> {
    /// The key of the flow's direction from the peer.
    pub flow: Tuple<A>,
    pub route: Route<A>,
}

/// The coarse clock, as it was read during a timer tick.
#[repr(C)]
pub struct Clock {
    pub tick: u64,
    pub now: u64,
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
    /// The words of an [`Offload`].
    type Cell;

    fn peers() -> &'static HashMap<Self, PeerEntry<Self>>;
    fn sites() -> &'static LpmTrie<Self, PeerEntry<Self>>;
    fn ranges() -> &'static LpmTrie<RangeKey<Self>, u32>;
    fn aliases() -> &'static HashMap<u32, Alias<Self>>;
    fn uplinks() -> &'static HashMap<u32, Uplink<Self>>;
    fn sources() -> &'static LpmTrie<SourceKey<Self>, Self>;
    /// Not an LRU map: that would evict live flows, or a flow without its port.
    fn flows() -> &'static HashMap<Tuple<Self>, Flow<Self>>;
    fn ports() -> &'static HashMap<Tuple<Self>, Owner<Self>>;
    fn others() -> &'static Array<OtherPrefixes>;
    fn offloads() -> &'static OffloadPages<Self::Cell>;
    fn control() -> &'static Array<Control>;
    fn arrival() -> &'static PerCpuArray<Arrival<Self>>;
    fn draft() -> &'static PerCpuArray<Draft<Self>>;
    fn verdicts() -> &'static PerCpuArray<CachedVerdict<Self>>;
    fn events() -> &'static RingBuf;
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
    ($a:ty, $v:literal, $offloads:ident) => {
        // A map of maps is defined by its BTF, in which it must have the name of its symbol.
        #[btf_map]
        static $offloads: OffloadPages<<$a as Tables>::Cell> = OffloadPages::new();

        impl Tables for $a {
            type Cell = [u64; size_of::<Offload<$a>>() / 8];

            #[inline(always)]
            fn offloads() -> &'static OffloadPages<Self::Cell> { &$offloads }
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
                HashMap::pinned(size::FLOWS, ON_DEMAND));
            table!(ports, concat!("ports", $v, "_1"), HashMap<Tuple<$a>, Owner<$a>>,
                HashMap::pinned(size::FLOWS, ON_DEMAND));
            table!(ranges, concat!("ranges", $v, "_1"), LpmTrie<RangeKey<$a>, u32>,
                LpmTrie::pinned(size::RANGES, ON_DEMAND));
            table!(others, concat!("others", $v), Array<OtherPrefixes>,
                Array::with_max_entries(1, 0));
            table!(control, concat!("control", $v), Array<Control>,
                Array::with_max_entries(1, 0));
            table!(arrival, concat!("arrival", $v), PerCpuArray<Arrival<$a>>,
                PerCpuArray::with_max_entries(1, 0));
            table!(draft, concat!("draft", $v), PerCpuArray<Draft<$a>>,
                PerCpuArray::with_max_entries(1, 0));
            table!(verdicts, concat!("verdicts", $v), PerCpuArray<CachedVerdict<$a>>,
                PerCpuArray::with_max_entries(1 << VERDICT_CACHE_BITS, 0));
            table!(events, concat!("events", $v), RingBuf,
                RingBuf::with_byte_size(1 << 18, 0));
            table!(fragments, concat!("fragments", $v, "_1"), LruHashMap<Tuple<$a>, FragmentAddress<$a>>,
                LruHashMap::pinned(4096, 0));
            table!(scratch, concat!("scratch", $v), PerCpuArray<Flow<$a>>,
                PerCpuArray::with_max_entries(1, 0));
        }
    };
}

tables!(V4, "4", OFFLOADS4);
tables!(V6, "6", OFFLOADS6);

#[map(name = "policy_1")]
pub static POLICY: LpmTrie<PolicyKey, u64> = LpmTrie::pinned(size::POLICY, ON_DEMAND);

#[map(name = "hosts_1")]
pub static HOSTS: LpmTrie<HostKey, HostEntry> = LpmTrie::pinned(size::HOSTS, ON_DEMAND);

#[map(name = "settings")]
pub static SETTINGS: Array<NodeSettings> = Array::with_max_entries(1, 0);

/// Slots are given out lowest first, so two peers share a meter only on a node with more than this.
pub const DNS_METER_COUNT: u32 = 16_384;

/// By slot, the time up to which a peer has used its allowance of DNS queries.
#[map(name = "dns_meters")]
pub static DNS_METERS: Array<u64> = Array::with_max_entries(DNS_METER_COUNT, 0);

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

/// How often a new flow has found half of its quota used. It prompts the agent to sweep.
#[map(name = "quota_pressure")]
pub static QUOTA_PRESSURE: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[map(name = "logged_flows_1")]
pub static LOGGED_FLOWS: HashMap<LogKey, LoggedFlow> = HashMap::pinned(size::FLOWS, ON_DEMAND);

/// Scratch space in which a new entry of that map is built.
#[map(name = "logged_flow")]
pub static LOGGED_FLOW: PerCpuArray<LoggedFlow> = PerCpuArray::with_max_entries(1, 0);

/// How many packets of logged peers have found no entry there, and could not make one.
#[map(name = "unlogged")]
pub static UNLOGGED: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[map(name = "clock")]
pub static CLOCK: PerCpuArray<Clock> = PerCpuArray::with_max_entries(1, 0);

/// A ring, in which a new fragment replaces the oldest.
#[map(name = "held")]
pub static HELD: Array<HeldFragment> = Array::with_max_entries(HELD_FRAGMENTS, 0);

/// How many fragments have been held.
#[map(name = "held_count")]
pub static HELD_COUNT: Array<u32> = Array::with_max_entries(1, 0);

#[map(name = "failover")]
pub static FAILOVER: Array<Settings> = Array::with_max_entries(1, 0);

/// Holds [`SentHandshake`]s.
#[map(name = "handshakes")]
pub static HANDSHAKES: RingBuf = RingBuf::with_byte_size(1 << 16, 0);

/// Holds a tuple, of either family and direction, for each flow that has opened or ended.
#[map(name = "changed_flows")]
pub static CHANGED_FLOWS: RingBuf = RingBuf::with_byte_size(1 << 16, 0);

/// How many changes have found that ring full.
#[map(name = "lost_changes")]
pub static LOST_CHANGES: Array<u64> = Array::with_max_entries(1, 0);

/// Scratch space in which the record of a handshake is built.
#[map(name = "handshake")]
pub static HANDSHAKE: PerCpuArray<SentHandshake> = PerCpuArray::with_max_entries(1, 0);

#[map(name = "wake_sources")]
pub static WAKE_SOURCES: HashMap<Recipient, Endpoint> =
    HashMap::with_max_entries(WAKE_ENTRIES, ON_DEMAND);

/// The indices of the sessions that peers had with the last gateway.
#[map(name = "dead_sessions")]
pub static DEAD_SESSIONS: HashMap<u32, u8> = HashMap::with_max_entries(WAKE_ENTRIES, ON_DEMAND);

/// The listen ports, in network order, from which nothing may leave.
#[map(name = "muted_ports")]
pub static MUTED_PORTS: HashMap<u16, u8> = HashMap::with_max_entries(size::UPLINKS, ON_DEMAND);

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
