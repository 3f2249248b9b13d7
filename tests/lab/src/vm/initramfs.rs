//! The guest's first file system: busybox, two scripts, and the modules that reach the host's files.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

use super::kernel::Files;
use crate::paths;
use crate::process::{run, run_with_input};
use crate::tools::{BUSYBOX, KMOD};

const BOOT_MODULES: [&str; 4] = ["virtio_pci", "virtio_console", "virtiofs", "overlay"];

/// Builds the archive, in a file with no name.
pub(super) fn build(kernel: &Files) -> Result<File> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    if kernel.has_programs {
        let programs = kernel.root.join("usr").canonicalize()?;
        fs::copy(programs.join("bin/busybox"), root.join("busybox"))?;
        fs::write(root.join("programs-path"), programs.as_os_str().as_bytes())?;
    } else {
        fs::copy(BUSYBOX.program("busybox")?, root.join("busybox"))?;
    }
    for (name, script) in [("init", include_str!("init.sh")), ("serve", include_str!("serve.sh"))] {
        fs::write(root.join(name), script)?;
        fs::set_permissions(root.join(name), PermissionsExt::from_mode(0o755))?;
    }
    fs::write(root.join("modules-path"), kernel.modules().canonicalize()?.as_os_str().as_bytes())?;
    copy_boot_modules(kernel, root)?;

    let mut names = String::new();
    for entry in fs::read_dir(root)? {
        names += &format!("{}\n", entry?.file_name().display());
    }
    let archive = tempfile::tempfile()?;
    let mut cpio = BUSYBOX.command("busybox")?;
    cpio.args(["cpio", "-o", "-H", "newc", "-F"]).arg(paths::of_open(&archive)).current_dir(root);
    run_with_input(&mut cpio, &names)?;
    Ok(archive)
}

/// Copies the modules and their dependencies, and lists them in the order to load them.
fn copy_boot_modules(kernel: &Files, root: &Path) -> Result<()> {
    let plan = run(KMOD
        .command("modprobe")?
        .args(["--config", "/dev/null", "--show-depends", "--set-version", &kernel.release])
        .arg("--dirname")
        .arg(&kernel.root)
        .arg("--all")
        .args(BOOT_MODULES))?;
    let mut order = File::create(root.join("modules-order"))?;
    for module in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
        let module = Path::new(module.trim());
        let name = module.file_name().context("modprobe named a module with no file")?;
        if !root.join(name).exists() {
            fs::copy(module, root.join(name))?;
            writeln!(order, "{}", name.display())?;
        }
    }
    Ok(())
}
