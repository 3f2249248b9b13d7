//! The tables of compiled policy, which share one longest-prefix map.

/// In place of a peer's first table: no policy.
pub const UNRESTRICTED: u64 = 0;
/// Values in a table of ports. In a table of destinations, `REJECT` or the name of a table of ports.
pub const REJECT: u64 = 0;
pub const ACCEPT: u64 = 1;

/// Selectors in a table of destinations. In a table of ports the selector is the IP protocol.
pub const SELECT_V4: u8 = 4;
pub const SELECT_V6: u8 = 6;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyKey {
    pub table: [u8; 8],
    pub selector: u8,
    /// An address or a port, in network order.
    pub data: [u8; 19],
}

impl PolicyKey {
    pub const TABLE_BITS: u32 = 64;
    pub const BITS: u32 = Self::TABLE_BITS + 8 + 128;

    #[inline(always)]
    pub fn new<const N: usize>(table: u64, selector: u8, bytes: [u8; N]) -> Self {
        let mut data = [0; 19];
        data[..N].copy_from_slice(&bytes);
        Self { table: table.to_ne_bytes(), selector, data }
    }
}
