//! The specs of `Wireguard` and `WireguardPeer`, validated.

mod network;
mod peer;

pub use self::network::*;
pub use self::peer::*;
pub use crate::fields::List;
