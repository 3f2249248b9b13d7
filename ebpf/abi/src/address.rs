use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// An IP address in network order, held as 32-bit words so that the programs compare and checksum
/// it quickly.
pub trait Address:
    Copy + Default + Eq + Ord + core::hash::Hash + core::fmt::Debug + 'static
{
    /// 4 or 6. It is part of the name of each map of this family.
    const VERSION: u8;

    fn words(&self) -> &[u32];
    /// Applies `operation` to each pair of corresponding words.
    fn combine(self, other: Self, operation: impl Fn(u32, u32) -> u32) -> Self;
    fn from_ip(address: IpAddr) -> Option<Self>;
    fn ip(self) -> IpAddr;
    /// The address as IPv6. An IPv4 address becomes an IPv4-mapped one.
    fn widened(self) -> V6;

    /// Link-local addresses and the clouds' metadata services, which hold the node's credentials.
    fn is_link_local_or_metadata(self) -> bool;
    /// Loopback (which kube-proxy's `route_localnet` makes reachable), unspecified, multicast and
    /// broadcast addresses.
    fn is_unroutable(self) -> bool;

    /// Equality for the programs: `==` on arrays compiles to a call to `bcmp`, which BPF lacks.
    #[inline(always)]
    fn same(&self, other: &Self) -> bool {
        self.words().iter().zip(other.words()).fold(0, |difference, (a, b)| difference | a ^ b) == 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct V4(pub [u32; 1]);

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct V6(pub [u32; 4]);

impl V4 {
    pub const fn new(address: Ipv4Addr) -> Self {
        Self([address.to_bits().to_be()])
    }
}

impl V6 {
    pub const fn new(address: Ipv6Addr) -> Self {
        let bits = address.to_bits();
        let (a, b, c, d) =
            ((bits >> 96) as u32, (bits >> 64) as u32, (bits >> 32) as u32, bits as u32);
        Self([a.to_be(), b.to_be(), c.to_be(), d.to_be()])
    }
}

impl Address for V4 {
    const VERSION: u8 = 4;

    #[inline(always)]
    fn words(&self) -> &[u32] {
        &self.0
    }

    #[inline(always)]
    fn combine(self, other: Self, operation: impl Fn(u32, u32) -> u32) -> Self {
        Self(core::array::from_fn(|word| operation(self.0[word], other.0[word])))
    }

    fn from_ip(address: IpAddr) -> Option<Self> {
        if let IpAddr::V4(address) = address { Some(Self::new(address)) } else { None }
    }

    fn ip(self) -> IpAddr {
        Ipv4Addr::from_bits(u32::from_be(self.0[0])).into()
    }

    #[inline(always)]
    fn widened(self) -> V6 {
        V6([0, 0, 0xffffu32.to_be(), self.0[0]])
    }

    #[inline(always)]
    fn is_link_local_or_metadata(self) -> bool {
        const ALIBABA: V4 = V4::new(Ipv4Addr::new(100, 100, 100, 200));
        const AZURE: V4 = V4::new(Ipv4Addr::new(168, 63, 129, 16));
        matches!(self.0[0].to_ne_bytes(), [169, 254, _, _])
            || self.same(&ALIBABA)
            || self.same(&AZURE)
    }

    #[inline(always)]
    fn is_unroutable(self) -> bool {
        matches!(self.0[0].to_ne_bytes(), [0 | 127 | 224..=239, ..] | [255, 255, 255, 255])
    }
}

impl Address for V6 {
    const VERSION: u8 = 6;

    #[inline(always)]
    fn words(&self) -> &[u32] {
        &self.0
    }

    #[inline(always)]
    fn combine(self, other: Self, operation: impl Fn(u32, u32) -> u32) -> Self {
        Self(core::array::from_fn(|word| operation(self.0[word], other.0[word])))
    }

    fn from_ip(address: IpAddr) -> Option<Self> {
        if let IpAddr::V6(address) = address { Some(Self::new(address)) } else { None }
    }

    fn ip(self) -> IpAddr {
        let bits = self.0.iter().fold(0, |bits, word| bits << 32 | u128::from(u32::from_be(*word)));
        Ipv6Addr::from_bits(bits).into()
    }

    #[inline(always)]
    fn widened(self) -> V6 {
        self
    }

    #[inline(always)]
    fn is_link_local_or_metadata(self) -> bool {
        const AMAZON: V6 = V6::new(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0));
        const GOOGLE: V6 = V6::new(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254));
        u32::from_be(self.0[0]) >> 22 == 0xfe80 >> 6
            || self.0[0] == AMAZON.0[0]
            || self.same(&GOOGLE)
    }

    #[inline(always)]
    fn is_unroutable(self) -> bool {
        // ::/32 holds loopback and the IPv4-mapped addresses.
        self.0[0] == 0 || self.0[0].to_ne_bytes()[0] == 0xff
    }
}
