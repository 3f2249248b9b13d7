//! Real sockets on lab hosts: servers, and clients that check what comes back.

mod flows;
mod servers;
mod sockets;

pub use self::flows::{Probe, Tally, Transfer};
pub use self::servers::Servers;
pub use self::sockets::*;
