//! Floating addresses on this node: which link each belongs on, and holding it there.

mod announce;
mod held;
mod placement;

pub use self::announce::{announce, broadcast};
pub use self::held::{HeldAddresses, hold_only};
pub use self::placement::{Placed, place, place_all};
