use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// An address as it lies in a packet. Words, so that the programs compare and sum them quickly.
pub trait Address:
    Copy + Default + Eq + Ord + core::hash::Hash + core::fmt::Debug + 'static
{
    /// Ends the names of this family's maps.
    const VERSION: u8;

    fn words(&self) -> &[u32];
    /// Word by word.
    fn combine(self, other: Self, operation: impl Fn(u32, u32) -> u32) -> Self;
    fn from_ip(address: IpAddr) -> Option<Self>;
    fn ip(self) -> IpAddr;

    /// Equality without the call to `bcmp` that comparing arrays becomes, which BPF lacks.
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
}
