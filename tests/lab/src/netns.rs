//! Network namespaces that stand for hosts, and the veth pairs between them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::{panic, thread};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};

use crate::paths::{self, THREAD_NETNS};
use crate::process;

/// A network namespace with no name. A descriptor keeps it alive, so the kernel removes it, and
/// every link in it, when the last clone and the last process inside are gone.
///
/// Only the network is separate: `/sys/class/net` still shows the machine's own links.
#[derive(Clone, Debug)]
pub struct Netns {
    label: String,
    handle: Arc<File>,
}

impl Netns {
    /// Makes a namespace that holds only a working loopback. `label` names it in errors.
    pub fn new(label: &str) -> Result<Self> {
        let handle = on_new_thread(|| -> Result<File> {
            unshare(CloneFlags::CLONE_NEWNET)?;
            Ok(File::open(THREAD_NETNS)?)
        })
        .with_context(|| format!("cannot make the network namespace {label} (that needs root)"))?;
        let netns = Self { label: label.to_owned(), handle: Arc::new(handle) };
        netns.run("ip link set lo up")?;
        // A new namespace copies these from the machine, whose settings a test must not depend on.
        for key in ["ip_forward", "conf.all.rp_filter", "conf.default.rp_filter"] {
            netns.sysctl(&format!("net.ipv4.{key}"), "0")?;
        }
        Ok(netns)
    }

    /// The name given to [`Netns::new`].
    pub fn label(&self) -> &str {
        &self.label
    }

    /// A path for `ip link set X netns PATH` or `nsenter --net=PATH`, valid while `self` lives.
    pub fn path(&self) -> PathBuf {
        paths::of_open(&self.handle)
    }

    /// A command that runs inside the namespace.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let handle = Arc::clone(&self.handle);
        let mut command = Command::new(program);
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || Ok(setns(&*handle, CloneFlags::CLONE_NEWNET)?)) };
        command
    }

    /// Runs a command line, split at whitespace with no quoting, and returns its standard output.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut words = line.split_whitespace();
        let program = words.next().context("the command line is empty")?;
        process::run(self.command(program).args(words))
            .with_context(|| format!("in {}", self.label))
    }

    /// Runs `work` on a thread inside the namespace. A socket that it opens stays there, whichever
    /// thread uses it later.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_new_thread(|| {
            setns(&*self.handle, CloneFlags::CLONE_NEWNET)?;
            work()
        })
        .with_context(|| format!("in {}", self.label))
    }

    /// Sets a `net.*` sysctl. Where a link's name holds a dot, separate the parts with slashes.
    pub fn sysctl(&self, key: &str, value: &str) -> Result<()> {
        let path = if key.contains('/') { key.to_owned() } else { key.replace('.', "/") };
        // Only `net.*` sysctls are per namespace. Any other would change the whole machine.
        let path = path.strip_prefix("net/").with_context(|| format!("{key} is not under net"))?;
        self.enter(|| {
            fs::write(format!("/proc/sys/net/{path}"), value)
                .with_context(|| format!("cannot set {key} to {value}"))
        })
    }

    /// Gives a link an address with its prefix length, usable at once.
    pub fn add_address(&self, link: &str, address: &str) -> Result<()> {
        let flags = if address.contains(':') { "nodad" } else { "" };
        self.run(&format!("ip address add {address} dev {link} {flags}")).map(drop)
    }
}

/// One end of a veth pair: the host, the link's name, and its address with prefix length (or `""`).
pub type End<'a> = (&'a Netns, &'a str, &'a str);

/// Joins two namespaces with a veth pair, and brings both ends up.
pub fn link(a: End, b: End) -> Result<()> {
    let far = b.0.path();
    a.0.run(&format!("ip link add {} type veth peer name {} netns {}", a.1, b.1, far.display()))?;
    for (netns, name, address) in [a, b] {
        if !address.is_empty() {
            netns.add_address(name, address)?;
        }
        netns.run(&format!("ip link set {name} up"))?;
    }
    Ok(())
}

/// A namespace belongs to a thread, so changing it on a new one leaves the caller's alone.
fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|p| panic::resume_unwind(p))
}
