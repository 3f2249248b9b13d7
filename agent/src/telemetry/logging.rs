//! Logs go to standard error, since standard output carries a command's result. The last lines are
//! also kept in memory for `wgnode bundle`.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};

use parking_lot::Mutex;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

/// Dependencies are silenced, since they log failures that wgnode handles and reports itself.
const DEFAULT_FILTER: &str = "error,wgnode=info,gotatun=off,netlink_proto=off,kube_client=off";
const LINES_KEPT: usize = 1000;

static RECENT: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn init_logging(format: LogFormat) {
    let filter =
        EnvFilter::try_from_env("WGNODE_LOG").unwrap_or_else(|_| EnvFilter::new(DEFAULT_FILTER));
    let shown = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let shown = match format {
        LogFormat::Text => shown.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => shown.json().flatten_event(true).boxed(),
    };
    // The kept lines ignore WGNODE_LOG. At debug level a dependency may log a request that holds a key,
    // and that must not get into a bundle.
    let kept = fmt::layer().with_writer(|| Recent).with_ansi(false).with_target(false);
    let kept = kept.with_filter(EnvFilter::new("wgnode=info"));
    tracing_subscriber::registry().with(kept).with(shown.with_filter(filter)).init();
}

/// wgnode's own last log lines, for `wgnode bundle`.
pub fn recent_log() -> String {
    RECENT.lock().iter().map(String::as_str).collect()
}

/// Appends to [`RECENT`]. The formatter writes each event with one call.
struct Recent;

impl Write for Recent {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut lines = RECENT.lock();
        if lines.len() == LINES_KEPT {
            lines.pop_front();
        }
        lines.push_back(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
