//! Waiting for conditions, so that no test depends on how fast the machine is.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

/// The environment variable with the factor for all timeouts. The emulated machine sets it.
pub(crate) const SLOWDOWN: &str = "WGNODE_SLOWDOWN";

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Stretches a timeout that was chosen for native speed to suit where the test runs.
pub fn scaled(timeout: Duration) -> Duration {
    let factor = std::env::var(SLOWDOWN).ok().and_then(|factor| factor.parse().ok());
    timeout.saturating_mul(factor.unwrap_or(1).max(1))
}

/// Polls `probe` until it gives a value. An error counts as "not yet", and the last one is shown if
/// the time runs out.
pub fn until<T>(
    what: &str,
    timeout: Duration,
    mut probe: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let timeout = scaled(timeout);
    let start = Instant::now();
    let mut pause = FIRST_PAUSE;
    let mut last_error = String::new();
    loop {
        // The deadline is read before the probe, so that a stalled machine still gets one probe
        // after it.
        let expired = start.elapsed() >= timeout;
        match probe() {
            Ok(Some(value)) => return Ok(value),
            Ok(None) => {}
            Err(error) => last_error = format!("; last error: {error:#}"),
        }
        if expired {
            bail!("timed out after {timeout:?} waiting for {what}{last_error}");
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Like [`until`], but gives up at once when `alive` fails, since the wait is then hopeless.
pub fn while_alive<T>(
    what: &str,
    timeout: Duration,
    alive: impl Fn() -> Result<()>,
    mut probe: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    until(what, timeout, || {
        // `alive` is checked first, so that the probe sees everything that a process did before it
        // exited.
        let life = alive();
        match (probe(), life) {
            (Ok(Some(value)), _) => Ok(Some(Ok(value))),
            (_, Err(end)) => Ok(Some(Err(end.context(format!("gave up waiting for {what}"))))),
            (pending, Ok(())) => pending.map(|_| None),
        }
    })?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_retried() {
        let mut answers = [Err(anyhow::anyhow!("refused")), Ok(None), Ok(Some(7))].into_iter();
        let value = until("seven", Duration::from_secs(10), || answers.next().unwrap());
        assert_eq!(value.unwrap(), 7);
    }

    #[test]
    fn a_timeout_names_the_condition_and_the_last_error() {
        let error = until::<()>("the server", Duration::ZERO, || bail!("refused")).unwrap_err();
        assert!(error.to_string().ends_with("waiting for the server; last error: refused"));
    }
}
