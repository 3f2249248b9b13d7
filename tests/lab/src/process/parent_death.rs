//! Children that die with this process, even when it is killed and no destructor runs.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{LazyLock, mpsc};
use std::thread;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{getpid, getppid};

use super::message::describe;
use crate::paths::THREAD_NETNS;

type Job = Box<dyn FnOnce() + Send>;

/// The kernel sends the parent-death signal when the spawning *thread* ends. Test threads come and
/// go, so long-lived children are spawned by one that lasts as long as the process.
static SPAWNER: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::channel::<Job>();
    thread::spawn(move || jobs.into_iter().for_each(|job| job()));
    sender
});

/// Starts a child that the kernel kills when this process ends.
pub fn spawn(mut command: Command) -> Result<Child> {
    let line = describe(&command);
    let (sender, child) = mpsc::channel();
    let caller = File::open(THREAD_NETNS)?;
    let job = move || {
        let child = join_netns(&caller).and_then(|()| kill_with_this_thread(&mut command).spawn());
        let _ = sender.send(child);
    };
    SPAWNER.send(Box::new(job)).ok().context("the spawning thread has ended")?;
    child.recv()?.with_context(|| format!("cannot start `{line}`"))
}

/// A child starts in the network namespace of the thread that spawns it, which must be the caller's.
fn join_netns(wanted: &File) -> io::Result<()> {
    if fs::metadata(THREAD_NETNS)?.ino() != wanted.metadata()?.ino() {
        setns(wanted, CloneFlags::CLONE_NEWNET)?;
    }
    Ok(())
}

/// Makes the command's child die with the thread that spawns it.
pub(super) fn kill_with_this_thread(command: &mut Command) -> &mut Command {
    let parent = getpid();
    let arm_signal = move || -> io::Result<()> {
        set_pdeathsig(Signal::SIGKILL)?;
        // The parent may have died before the signal was armed.
        if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(arm_signal) }
}
