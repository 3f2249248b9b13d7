//! Logs go to standard error. Standard output is for a command's result.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

/// Other crates' warnings are about things that wgnode handles and reports itself.
const DEFAULT_FILTER: &str = "error,wgnode=info,gotatun=off,netlink_proto=off,kube_client=off";

pub fn init_logging() {
    let filter =
        EnvFilter::try_from_env("WGNODE_LOG").unwrap_or_else(|_| EnvFilter::new(DEFAULT_FILTER));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
}
