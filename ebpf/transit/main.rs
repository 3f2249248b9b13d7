//! The tc programs for cluster routes. They are an object of their own, since nodes that are no
//! gateways load them too. docs/datapath.md follows a packet through them.

#![no_std]
#![no_main]

mod packet;

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::lpm_trie::Key;
use aya_ebpf::maps::{Array, HashMap, LpmTrie, LruHashMap};
use aya_ebpf::programs::TcContext;
use wgnode_abi::transit::{self, Destination, kind};
use wgnode_abi::{Address, V6};

use crate::packet::Packet;

#[map(name = "prefixes")]
static PREFIXES: LpmTrie<V6, Destination> =
    LpmTrie::with_max_entries(transit::PREFIXES, BPF_F_NO_PREALLOC);

/// The node from which each address last sent. Many CNIs do not say which node has which pods.
#[map(name = "learned")]
static LEARNED: LruHashMap<V6, V6> = LruHashMap::with_max_entries(transit::LEARNED, 0);

/// The indexes of this node's WireGuard devices.
#[map(name = "tunnels")]
static TUNNELS: HashMap<u32, u32> = HashMap::with_max_entries(transit::TUNNELS, BPF_F_NO_PREALLOC);

/// The index of the transit device.
#[map(name = "device")]
static DEVICE: Array<u32> = Array::with_max_entries(1, 0);

/// The transit device's ingress: takes only nodes' packets, and only to or from a routed prefix.
#[classifier]
fn wgt_receive(context: TcContext) -> i32 {
    receive(Packet::new(&context)).map_or(TC_ACT_SHOT, |()| TC_ACT_UNSPEC)
}

/// The transit device's egress: names the node that gets the packet.
#[classifier]
fn wgt_send(context: TcContext) -> i32 {
    send(Packet::new(&context)).map_or(TC_ACT_SHOT, |()| TC_ACT_UNSPEC)
}

/// A gateway's uplinks, after the NAT: diverts a packet for another node that still has a peer's
/// source, since the network between the nodes may drop it.
#[classifier]
fn wgt_divert(context: TcContext) -> i32 {
    divert(Packet::new(&context)).map_or(TC_ACT_UNSPEC, |()| TC_ACT_REDIRECT)
}

#[inline(always)]
fn receive(packet: Packet) -> Option<()> {
    let (sender, [source, destination]) = (packet.sending_node()?, packet.addresses()?);
    let (from, to) = (kind_of(&source), kind_of(&destination));
    if kind_of(&sender) != kind::NODE {
        return None;
    }
    if to != kind::SERVED {
        return (from == kind::REMOTE && !is_a_peers(to)).then_some(());
    }
    if is_a_peers(from) {
        return None;
    }
    if from != kind::NODE && learned(&source).is_none_or(|known| !known.same(&sender)) {
        LEARNED.insert(source, sender, 0).ok();
    }
    Some(())
}

#[inline(always)]
fn send(packet: Packet) -> Option<()> {
    let [source, destination] = packet.addresses()?;
    let node = match (kind_of(&source), find(&destination)) {
        // No peer reaches another network. Its device shows it also after kube-proxy's masquerade.
        (from, Some(to)) if to.kind == kind::REMOTE => {
            let is_from_a_peer = is_a_peers(from) || TUNNELS.get_ptr(packet.arrived_on()).is_some();
            (!is_from_a_peer).then_some(&to.node)
        }
        (kind::SERVED, _) => node_of(&destination),
        _ => None,
    };
    packet.send_to(node.filter(|node| !node.same(&V6::default()))?)
}

#[inline(always)]
fn divert(packet: Packet) -> Option<()> {
    let [source, destination] = packet.addresses()?;
    (kind_of(&source) == kind::SERVED).then_some(())?;
    node_of(&destination)?;
    packet.redirect(*DEVICE.get(0)?);
    Some(())
}

/// The other node that has the address, or has a pod with it.
#[inline(always)]
fn node_of(address: &V6) -> Option<&'static V6> {
    let listed = find(address).filter(|found| matches!(found.kind, kind::NODE | kind::PODS));
    let learned = learned(address).filter(|node| kind_of(node) == kind::NODE);
    learned.or(listed.map(|found| &found.node))
}

#[inline(always)]
fn learned(address: &V6) -> Option<&'static V6> {
    // SAFETY: the kernel keeps a map value's memory while the program runs.
    unsafe { LEARNED.get(address) }
}

#[inline(always)]
fn find(address: &V6) -> Option<&'static Destination> {
    PREFIXES.get(Key::new(128, *address))
}

#[inline(always)]
fn kind_of(address: &V6) -> u32 {
    find(address).map_or(kind::UNKNOWN, |found| found.kind)
}

#[inline(always)]
fn is_a_peers(found: u32) -> bool {
    matches!(found, kind::SERVED | kind::REMOTE | kind::TUNNEL)
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses this loop, so a program that can panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
