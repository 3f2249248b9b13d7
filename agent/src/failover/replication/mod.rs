//! Copies a network's sessions, NAT mappings and opened addresses from its holder to its standbys.
//!
//! A standby connects to the holder, which `serve`s it a snapshot and then every change, as `feed` and
//! `track` find them. The standby `follow`s: it writes mappings straight into its own maps, and keeps
//! the sessions for `wake`. A standby that falls behind is cut off, and starts again.

mod feed;
mod follow;
mod replica;
mod serve;
mod sessions;
mod track;

pub use self::feed::feed;
pub use self::follow::follow;
pub use self::replica::{Directory, Progress, Replica};
pub use self::serve::serve;
pub use self::track::track;
