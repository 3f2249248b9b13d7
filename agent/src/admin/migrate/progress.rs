//! Prints a migration's progress, and waits for its steps to take effect.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// `println!` panics when the reader has closed the pipe, which would end a migration halfway.
pub fn print_line(line: impl std::fmt::Display) {
    writeln!(std::io::stdout(), "{line}").ok();
}

/// Polls `pending` until it returns `None`. After `timeout`, its last answer becomes the error.
pub async fn wait(
    timeout: Duration,
    pending: impl AsyncFn() -> Result<Option<String>>,
) -> Result<()> {
    let deadline = Instant::now() + timeout;
    while let Some(reason) = pending().await? {
        if Instant::now() >= deadline {
            bail!("after {} s, {reason}", timeout.as_secs());
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
