//! What travels between gateways, and how it is protected.
//!
//! Each agent makes an X25519 key when it starts, and publishes the public half in its Lease. Two
//! gateways derive all keys between them from those. A network's server key would not do, since its
//! tenant knows it.

mod cipher;
mod drops;
mod heartbeat;
mod notice;
mod stream;
#[cfg(test)]
mod tests;
mod update;

pub use self::cipher::Pairing;
pub use self::drops::{Drops, Refusal};
pub use self::heartbeat::{Heartbeat, HeartbeatChannel, network_number};
pub use self::notice::Notice;
pub use self::stream::{PATIENCE, Stream};
pub use self::update::{ENTRIES_AT_ONCE, NAMES_AT_ONCE, PeerSession, Update};
