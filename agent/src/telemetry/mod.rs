//! Logging, the metrics that every role has, and the HTTP server for metrics and probes.

mod http;
mod logging;
mod process;
mod watchdog;

pub use self::http::{Listen, Metrics, serve};
pub use self::logging::{LogFormat, init_logging, recent_log};
pub use self::process::{Pass, note_networks, note_pass, set_ready};
pub use self::watchdog::{Watchdog, note_answer, stale_watch, stall};
