//! An emulated machine that runs the host's programs on another kernel.
//!
//! The guest sees the host's files as they were when it first read them, and its writes stay in its
//! own memory. It needs root, but no KVM.

mod channel;
mod initramfs;
mod kernel;
mod machine;
mod qemu;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, anyhow, ensure};

use crate::netns::Netns;
use crate::process::{Daemon, tail};
use crate::{paths, root, tools, wait};
use channel::Channel;
pub use channel::Sink;
pub use kernel::Kernel;
pub use machine::Machine;
use qemu::Tuning;

/// Timeouts in the guest are this many times longer than on the host.
const SLOWDOWN: u32 = 5;
/// How much of the console an error shows: enough to include the first line of a kernel oops.
const CONSOLE_LINES: usize = 150;
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);

impl Machine<'_> {
    /// Starts the guest and waits until it can run scripts.
    pub fn boot(&self) -> Result<Vm> {
        self.boot_with(Tuning::Speed)
    }

    /// Like [`Self::boot`], but with every processor feature that QEMU has and with address
    /// randomisation. That is slower, and closer to a real server.
    pub fn boot_for_benchmark(&self) -> Result<Vm> {
        self.boot_with(Tuning::Realism)
    }

    fn boot_with(&self, tuning: Tuning) -> Result<Vm> {
        ensure!(root::is_root(), "sharing the host's files with a guest needs root");
        tools::ensure(self.kernel.tools())?;
        let kernel = self.kernel.files()?;
        let initramfs = initramfs::build(&kernel).context("cannot build the initramfs")?;

        // The sockets' folder is removed as soon as all are connected, so a killed run leaves none.
        let sockets = tempfile::tempdir()?;
        let file_server = Daemon::spawn("virtiofsd", qemu::file_server(sockets.path())?)?;
        file_server.wait_for("Waiting for vhost-user socket connection", BOOT_TIMEOUT)?;
        let [stdout, stderr] =
            qemu::PORT_SOCKETS.map(|n| UnixListener::bind(sockets.path().join(n)));
        let (stdout, stderr) = (stdout?, stderr?);

        let command =
            qemu::emulator(self, tuning, &kernel, &paths::of_open(&initramfs), sockets.path())?;
        let netns =
            self.tap.map_or_else(|| Netns::new("emulator"), |(netns, _)| Ok(netns.clone()))?;
        let emulator = netns.enter(|| Daemon::spawn("guest console", command))?;
        let accept = |listener: UnixListener| {
            listener.set_nonblocking(true)?;
            emulator.wait_until("its connection", BOOT_TIMEOUT, || Ok(Some(listener.accept()?.0)))
        };
        let (stdout, stderr) = (accept(stdout)?, accept(stderr)?);
        drop(sockets);

        let channel = Channel::open(stdout, stderr, BOOT_TIMEOUT)
            .map_err(|error| anyhow!("{error:#} while booting\n{}", emulator.report()))?;
        Ok(Vm { channel: Mutex::new(channel), emulator, _file_server: file_server })
    }
}

/// A running guest. It ends when dropped.
#[derive(Debug)]
pub struct Vm {
    channel: Mutex<Channel>,
    emulator: Daemon,
    _file_server: Daemon,
}

impl Vm {
    /// Runs a shell script as root, and returns its exit status. One script runs at a time.
    pub fn script(&self, script: &[u8], out: Sink, err: Sink, limit: Duration) -> Result<u8> {
        let mut channel = self.channel.lock().unwrap_or_else(PoisonError::into_inner);
        let status = channel.run(script, out, err, limit);
        status.map_err(|error| anyhow!("{error:#}\n{}", self.console_tail()))
    }

    /// Runs a shell script that must succeed, and returns its standard output.
    pub fn run(&self, script: &str, limit: Duration) -> Result<String> {
        let (mut out, mut err) = (Vec::new(), Vec::new());
        let status = self.script(script.as_bytes(), &mut out, &mut err, limit);
        let (out, err) = (String::from_utf8_lossy(&out), String::from_utf8_lossy(&err));
        let status = status.with_context(|| format!("`{script}` in the guest: {err}{out}"))?;
        ensure!(status == 0, "`{script}` failed in the guest (exit status: {status}): {err}{out}");
        Ok(out.into_owned())
    }

    /// Runs a command with this process's folder, lab variables and output streams, and returns its
    /// exit status.
    pub fn run_visibly(&self, command: &[OsString], limit: Duration) -> Result<u8> {
        let mut words = root::lab_variables()?;
        words.push(format!("{}={SLOWDOWN}", wait::SLOWDOWN).into());
        words.push("HOME=/root".into());
        let mut script = [b"cd ", &*quote(env::current_dir()?), b" || exit\nexport"].concat();
        script.extend(words.iter().flat_map(|word| [vec![b' '], quote(word)].concat()));
        script.extend(b"\nexec");
        script.extend(command.iter().flat_map(|word| [vec![b' '], quote(word)].concat()));
        self.script(&script, &mut io::stdout(), &mut io::stderr(), limit)
    }

    /// All that the guest's kernel has printed.
    pub fn console(&self) -> String {
        self.emulator.output()
    }

    fn console_tail(&self) -> String {
        format!("--- guest console ---\n{}", tail(&self.console(), CONSOLE_LINES))
    }
}

/// Quotes a word so that the shell reads it back byte for byte.
pub(crate) fn quote(word: impl AsRef<OsStr>) -> Vec<u8> {
    let parts: Vec<_> = word.as_ref().as_bytes().split(|&byte| byte == b'\'').collect();
    [b"'", &*parts.join(&br"'\''"[..]), b"'"].concat()
}
