//! The kernels that a guest can boot.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};

use crate::tools::{self, Tool};

/// A Debian kernel with WireGuard and BTF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Has no tcx, so programs attach through clsact.
    V6_1,
    /// Has tcx.
    V6_12,
    /// Linux 6.12 on an arm64 processor, with Debian's arm64 programs in place of the host's.
    Arm64,
}

/// Where an unpacked kernel's parts are.
pub(super) struct Files {
    pub root: PathBuf,
    pub release: String,
    /// Whether `root` also holds the guest's programs.
    pub has_programs: bool,
}

impl Kernel {
    /// Every x86-64 kernel, oldest first.
    pub const ALL: [Self; 2] = [Self::V6_1, Self::V6_12];

    /// The tools that are needed to boot this kernel.
    pub fn tools(self) -> impl Iterator<Item = &'static Tool> {
        let emulator = (self == Self::Arm64).then_some(&tools::QEMU_ARM64);
        tools::VM.iter().chain(emulator).chain([self.package()])
    }

    pub(super) fn files(self) -> Result<Files> {
        let root = self.package().folder()?;
        let release = root.join("lib/modules").read_dir().ok().and_then(|mut all| all.next()?.ok());
        let release = release.with_context(|| format!("{} holds no kernel", root.display()))?;
        let release = release.file_name().to_string_lossy().into_owned();
        Ok(Files { release, root, has_programs: self == Self::Arm64 })
    }

    fn package(self) -> &'static Tool {
        match self {
            Self::V6_1 => &tools::KERNEL_6_1,
            Self::V6_12 => &tools::KERNEL_6_12,
            Self::Arm64 => &tools::ARM64_ROOT,
        }
    }
}

impl Files {
    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub fn modules(&self) -> PathBuf {
        self.root.join("lib/modules").join(&self.release)
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
            Self::Arm64 => "arm64",
        })
    }
}

impl FromStr for Kernel {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let kernel =
            Self::ALL.into_iter().chain([Self::Arm64]).find(|kernel| kernel.to_string() == text);
        kernel.context("the kernels are 6.1, 6.12 and arm64")
    }
}
