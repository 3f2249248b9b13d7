//! Changes to people's devices, as `wgnode peer` and the portal make them.

mod applied;
mod blocks;
mod editor;
pub mod marks;

pub use self::applied::{until_applied, until_configured};
pub use self::blocks::{Person, is_blocked};
pub use self::editor::{Edit, Editor};
