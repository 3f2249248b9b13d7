//! Real sockets on lab hosts: servers, and clients that check what comes back.

mod connections;
mod flows;
mod servers;
mod sockets;

pub use self::connections::Connections;
pub use self::flows::{GapProbe, Probe, Tally, Transfer};
pub use self::servers::Servers;
pub use self::sockets::*;
