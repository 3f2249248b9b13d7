//! The command lines of the emulator and of the file server behind it.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::kernel::{Files, Kernel};
use super::machine::Machine;
use crate::tools::{QEMU, QEMU_ARM64};

/// The sockets that connect QEMU to virtiofsd and to this process, all in one folder.
pub(super) const FILES_SOCKET: &str = "files";
pub(super) const PORT_SOCKETS: [&str; 2] = ["stdout", "stderr"];

/// A kernel oops ends the guest, so that it fails the test instead of hiding in a log. The kernel's
/// boot-time timer check is off because it fails on a busy host. AppArmor is off because it would
/// depend on the host's profiles.
const KERNEL_ARGUMENTS: &str = "loglevel=5 oops=panic panic=-1 no_timer_check \
    tsc=reliable mitigations=off apparmor=0 audit=0 cryptomgr.notests init_on_alloc=0";

/// What the emulated processor and the guest's kernel are set up for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tuning {
    /// For tests, which take about a third less CPU time this way.
    Speed,
    /// For the benchmark: the guest runs the code paths that a current server would.
    Realism,
}

impl Tuning {
    fn cpu_model(self) -> &'static str {
        match self {
            // No AVX and no ERMS. Linux and glibc prefer both for copying memory and for ciphers,
            // but QEMU emulates them far more slowly than plain instructions.
            Self::Speed => "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand",
            Self::Realism => "max,la57=off",
        }
    }

    fn kernel_arguments(self) -> &'static str {
        match self {
            // With address randomisation, QEMU translates libc anew for every process that starts.
            // And without high-resolution timers, short sleeps share one timer interrupt.
            Self::Speed => "norandmaps highres=off",
            Self::Realism => "",
        }
    }
}

/// Serves the host's root to one guest.
pub(super) fn file_server(sockets: &Path) -> Result<Command> {
    let mut command = QEMU.command("virtiofsd")?;
    command.arg(format!("--socket-path={}", sockets.join(FILES_SOCKET).display()));
    command.args(["-o", "source=/", "-o", "sandbox=chroot", "-o", "cache=always"]);
    Ok(command)
}

/// Runs the guest, with its console on standard output.
pub(super) fn emulator(
    machine: &Machine,
    tuning: Tuning,
    kernel: &Files,
    initramfs: &Path,
    sockets: &Path,
) -> Result<Command> {
    let (mut command, board, cpu_model, console) = match machine.kernel {
        // A model without pointer authentication, which is slow to emulate.
        Kernel::Arm64 => {
            (QEMU_ARM64.command("qemu-system-aarch64")?, "virt", "cortex-a72", "ttyAMA0")
        }
        _ => (QEMU.command("qemu-system-x86_64")?, "q35", tuning.cpu_model(), "ttyS0"),
    };
    command.current_dir(sockets);
    command.arg("-kernel").arg(kernel.image()).arg("-initrd").arg(initramfs);
    let arguments = format!("console={console} {KERNEL_ARGUMENTS} {}", tuning.kernel_arguments());
    command.args(["-append", &arguments, "-cpu", cpu_model]);

    let Machine { cpus, memory_mib, .. } = machine;
    let threads = if machine.parallel { "multi" } else { "single" };
    let mut options = format!(
        "-nodefaults -no-user-config -no-reboot -display none -serial stdio
         -accel tcg,thread={threads} -smp {cpus} -m {memory_mib} -machine {board},memory-backend=ram
         -object memory-backend-memfd,id=ram,size={memory_mib}M,share=on
         -chardev socket,id=files,path={FILES_SOCKET} -device vhost-user-fs-pci,chardev=files,tag=host
         -device virtio-serial-pci"
    );
    for (port, name) in (1..).zip(PORT_SOCKETS) {
        options += &format!(" -chardev socket,id={name},path={name}");
        options += &format!(" -device virtserialport,chardev={name},nr={port}");
    }
    if machine.counts_instructions {
        options += " -icount shift=0,sleep=on";
    }
    if let Some((_, tap)) = machine.tap {
        options += &format!(" -netdev tap,id=lan,ifname={tap},script=no,downscript=no");
        options += " -device virtio-net-pci,netdev=lan,romfile=";
    }
    command.args(options.split_whitespace());
    Ok(command)
}
