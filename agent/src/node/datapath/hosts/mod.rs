//! The addresses that rules by host name have opened. `book` decides, and `shared` lets the DNS server,
//! the passes and the replication use it.

mod book;
mod shared;
#[cfg(test)]
mod tests;

pub use self::book::Holder;
pub use self::shared::{OpenedAddresses, Opening};
