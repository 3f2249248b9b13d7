//! A background process whose output is kept.

use std::fs::{File, OpenOptions};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::message::{describe, tail};
use super::parent_death::spawn;
use crate::{paths, wait};

const TAIL_LINES: usize = 60;
const EXIT_TIMEOUT: Duration = Duration::from_secs(20);

/// A background process. It is killed when dropped, and when this process dies.
#[derive(Debug)]
pub struct Daemon {
    name: String,
    command_line: String,
    child: Mutex<Child>,
    /// Standard output and standard error. Unlike a pipe, an unlinked file never blocks the writer,
    /// and it leaves nothing on disk.
    log: File,
}

impl Daemon {
    /// Starts `command`; `name` stands for it in messages.
    pub fn spawn(name: &str, mut command: Command) -> Result<Self> {
        let log = tempfile::tempfile()?;
        // The log is reopened, because a duplicated descriptor would share its offset with readers.
        let writer = OpenOptions::new().append(true).open(paths::of_open(&log))?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let command_line = describe(&command);
        Ok(Self { name: name.to_owned(), command_line, child: Mutex::new(spawn(command)?), log })
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child().id()
    }

    /// Everything that the process has written so far, to either stream.
    pub fn output(&self) -> String {
        match std::fs::read(paths::of_open(&self.log)) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) => format!("(cannot read the output: {error})"),
        }
    }

    /// Waits until the output holds `text`. Fails at once if the process exits without it.
    pub fn wait_for(&self, text: &str, timeout: Duration) -> Result<()> {
        self.wait_until(&format!("{text:?}"), timeout, || {
            Ok(self.output().contains(text).then_some(()))
        })
    }

    /// [`wait::until`] for a condition that depends on this process: fails at once if it exits.
    pub fn wait_until<T>(
        &self,
        what: &str,
        timeout: Duration,
        probe: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let alive = || self.child().try_wait()?.map_or(Ok(()), |end| bail!("it exited ({end})"));
        wait::while_alive(what, timeout, alive, probe)
            .map_err(|error| anyhow!("{error:#}\n{}", self.report()))
    }

    /// Fails, with the end of the output, if the process has exited.
    pub fn ensure_running(&self) -> Result<()> {
        let exit = self.child().try_wait()?;
        exit.map_or(Ok(()), |status| bail!("{} exited ({status})\n{}", self.name, self.report()))
    }

    /// Waits for the process to end by itself.
    pub fn wait(&self, timeout: Duration) -> Result<ExitStatus> {
        self.wait_until("its exit", timeout, || Ok(self.child().try_wait()?))
    }

    /// Sends SIGKILL and waits for the process to end.
    pub fn kill(&self) -> Result<()> {
        let mut child = self.child();
        child
            .kill()
            .and_then(|()| child.wait())
            .with_context(|| format!("killing {}", self.name))?;
        Ok(())
    }

    /// Sends SIGTERM and returns how the process ended.
    pub fn terminate(&self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM)?;
        self.wait(EXIT_TIMEOUT)
    }

    /// Sends a signal, unless the process has ended: its id may have been reused by then.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let mut child = self.child();
        if child.try_wait()?.is_none() {
            kill(Pid::from_raw(child.id().try_into()?), signal)?;
        }
        Ok(())
    }

    fn child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The name, the command line and the end of the output, for a failure's message.
    pub fn report(&self) -> String {
        let output = tail(&self.output(), TAIL_LINES);
        format!("--- {} (`{}`) ---\n{output}", self.name, self.command_line)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.kill();
        if std::thread::panicking() {
            eprintln!("{}", self.report());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    fn shell(script: &str) -> Daemon {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Daemon::spawn("shell", command).unwrap()
    }

    #[test]
    fn an_early_exit_fails_the_wait_with_the_output() {
        let error = shell("echo $((6*7)) >&2; exit 3").wait_for("ready", TIMEOUT).unwrap_err();
        let error = error.to_string();
        assert!(error.contains("exit status: 3") && error.ends_with("42"), "{error}");
    }

    #[test]
    fn a_daemon_outlives_the_thread_that_started_it() {
        use std::os::unix::process::ExitStatusExt;

        let daemon = std::thread::spawn(|| shell("echo ready; exec sleep 60")).join().unwrap();
        daemon.wait_for("ready", TIMEOUT).unwrap();
        assert_eq!(daemon.terminate().unwrap().signal(), Some(Signal::SIGTERM as i32));
    }
}
