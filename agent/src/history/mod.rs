//! The history: who had access, who was connected, and with `flowLog` their flows.
//!
//! The gateway tells [`History`] what it serves after each pass. `tracker` finds what has changed, and
//! a thread of its own writes that to `files` and to standard output, so nothing waits for either.

mod files;
mod flow_peers;
mod handle;
mod query;
mod record;
mod tracker;
mod writer;

pub use self::flow_peers::FlowPeers;
pub use self::handle::History;
pub use self::query::{Query, Selection, merge};
pub use self::record::{Event, Record, in_milliseconds};
pub use self::tracker::Seen;
