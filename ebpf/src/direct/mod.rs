//! The direct path: rewrites the packets of an offloaded flow and redirects them past routing and
//! netfilter.
//!
//! One direction of a flow is offloaded when one of its packets takes the kernel's path, from our
//! ingress hook to our egress hook, after the agent has approved the flow. That packet proves that
//! policy and the firewall accept the flow, and supplies the translation, the output device, the MACs
//! and a size that the route carries.

mod activate;
mod forward;
mod table;

pub use self::activate::{end_flow, end_reply, note_reply, note_request};
pub use self::forward::try_forward;
