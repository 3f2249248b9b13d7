//! A packet's addresses, and those of the tunnel around it. IPv4 is mapped into IPv6.

use aya_ebpf::bindings::bpf_hdr_start_off::BPF_HDR_START_NET;
use aya_ebpf::bindings::{__sk_buff, BPF_F_TUNINFO_IPV6};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::TcContext;
use wgnode_abi::{Address, V4, V6};

const IPV4: u32 = 0x0800u16.to_be() as u32;
const IPV6: u32 = 0x86ddu16.to_be() as u32;
/// Where the source address is in each header. The destination follows it.
const IPV4_SOURCE: u32 = 12;
const IPV6_SOURCE: u32 = 8;
/// "wgn" in ASCII.
const VNI: u32 = 0x77_676e;
const HOP_LIMIT: u8 = 64;

/// `struct bpf_tunnel_key` of linux/bpf.h, up to the local address.
#[repr(C)]
#[derive(Default)]
struct TunnelKey {
    id: u32,
    /// An IPv4 address is in the first word, in host order.
    remote: V6,
    service: u8,
    hop_limit: u8,
    flags: u16,
    label: u32,
}

const KEY_BYTES: u32 = size_of::<TunnelKey>() as u32;

#[derive(Clone, Copy)]
pub struct Packet(*mut __sk_buff);

impl Packet {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(context.skb.skb)
    }

    /// The source and the destination.
    #[inline(always)]
    pub fn addresses(self) -> Option<[V6; 2]> {
        // SAFETY: the context is valid while the program runs.
        match unsafe { (&raw const (*self.0).protocol).read_volatile() } {
            IPV4 => self.load::<V4>(IPV4_SOURCE).map(|[from, to]| [from.widened(), to.widened()]),
            // A mapped address in an IPv6 header would pass for the IPv4 one.
            IPV6 => self.load(IPV6_SOURCE).filter(|[from, to]| !is_ipv4(from) && !is_ipv4(to)),
            _ => None,
        }
    }

    #[inline(always)]
    fn load<A: Address>(self, offset: u32) -> Option<[A; 2]> {
        let mut both = [A::default(); 2];
        let (to, size) = ((&raw mut both).cast(), size_of_val(&both) as u32);
        // SAFETY: the helper checks the packet's bounds, and any bytes are an address.
        let result = unsafe {
            helpers::bpf_skb_load_bytes_relative(self.0.cast(), offset, to, size, BPF_HDR_START_NET)
        };
        (result == 0).then_some(both)
    }

    #[inline(always)]
    pub fn arrived_on(self) -> u32 {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*self.0).ingress_ifindex).read_volatile() }
    }

    /// The source of the tunnel's own header.
    #[inline(always)]
    pub fn sending_node(self) -> Option<V6> {
        let mut key = TunnelKey::default();
        // SAFETY: the helper writes at most that many bytes, and fails for the other family.
        let mut read = |flags: u32| unsafe {
            helpers::bpf_skb_get_tunnel_key(self.0, (&raw mut key).cast(), KEY_BYTES, flags.into())
        } == 0;
        if read(0) {
            return Some(V4([key.remote.0[0].to_be()]).widened());
        }
        read(BPF_F_TUNINFO_IPV6).then_some(key.remote).filter(|node| !is_ipv4(node))
    }

    #[inline(always)]
    pub fn send_to(self, node: &V6) -> Option<()> {
        let (remote, flags) = match is_ipv4(node) {
            true => (V6([u32::from_be(node.0[3]), 0, 0, 0]), 0),
            false => (*node, BPF_F_TUNINFO_IPV6),
        };
        let mut key = TunnelKey { id: VNI, remote, hop_limit: HOP_LIMIT, ..TunnelKey::default() };
        // SAFETY: the helper reads that many bytes.
        let result = unsafe {
            helpers::bpf_skb_set_tunnel_key(self.0, (&raw mut key).cast(), KEY_BYTES, flags.into())
        };
        (result == 0).then_some(())
    }

    #[inline(always)]
    pub fn redirect(self, device: u32) {
        // SAFETY: the helper takes no pointer.
        unsafe { helpers::bpf_redirect(device, 0) };
    }
}

#[inline(always)]
fn is_ipv4(address: &V6) -> bool {
    address.0[0] | address.0[1] == 0 && address.0[2] == 0xffffu32.to_be()
}
