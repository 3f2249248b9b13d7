//! `cargo xtask build-ebpf`: the committed eBPF objects, built the same on every machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use wgnode_lab::tools::{self, BPF_LINKER, LLVM_OBJCOPY, RUST_VERSION};
use wgnode_lab::{paths, process};

use crate::cargo;

/// Each Cargo target, and the file that it is committed as.
const OBJECTS: [(&str, &str); 2] =
    [("wgnode-ebpf", "ebpf/wgnode.bpf.o"), ("wgnode-transit", "ebpf/transit.bpf.o")];
const PACKAGE: &str = "--locked --package wgnode-ebpf --features bpf --target bpfel-unknown-none";

#[derive(clap::Args)]
pub struct Args {
    /// Write nothing, and fail if a committed object is stale
    #[arg(long)]
    check: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if args.check {
        return check();
    }
    for (name, object) in compile()? {
        // Writing equal bytes would still make Cargo rebuild the agent, which embeds them.
        if !is_committed(name, &object) {
            let path = paths::workspace().join(name);
            fs::write(&path, &object)
                .with_context(|| format!("cannot write {}", path.display()))?;
            eprintln!("==> Wrote {name} ({} bytes)", object.len());
        }
    }
    Ok(())
}

/// Fails unless the committed objects are what the source compiles to.
pub fn check() -> Result<()> {
    compile()?.iter().try_for_each(|(name, object)| {
        ensure!(
            is_committed(name, object),
            "{name} does not match the source: run `cargo xtask build-ebpf` and commit the result"
        );
        Ok(())
    })
}

fn is_committed(name: &str, object: &[u8]) -> bool {
    let is_same = fs::read(paths::workspace().join(name)).is_ok_and(|found| found == object);
    if is_same {
        eprintln!("==> {name} is up to date");
    }
    is_same
}

/// Runs clippy on the programs, which builds of the workspace leave out.
pub fn clippy() -> Result<()> {
    process::run_visibly(for_bpf("clippy")?.args(["--", "-D", "warnings"]))
}

fn compile() -> Result<Vec<(&'static str, Vec<u8>)>> {
    let built = cargo::build(&mut for_bpf("build")?)?;
    let strip = |(target, name)| {
        let linked = cargo::binary(&built, target)?;
        // The linker needed DWARF only to derive the BTF, which stripping keeps.
        let stripped = linked.with_extension("stripped");
        process::run(Command::new(LLVM_OBJCOPY).arg("--strip-debug").arg(linked).arg(&stripped))?;
        Ok((name, fs::read(stripped)?))
    };
    OBJECTS.into_iter().map(strip).collect()
}

/// A Cargo command for the BPF target.
fn for_bpf(subcommand: &str) -> Result<Command> {
    let version = process::run(Command::new("rustc").arg("--version"))?;
    ensure!(
        version.split_whitespace().nth(1) == Some(RUST_VERSION),
        "the eBPF object is built with Rust {RUST_VERSION}, and this is {}: run \
         `rustup toolchain install {RUST_VERSION}` and use `cargo +{RUST_VERSION} xtask`",
        version.trim()
    );
    tools::ensure(tools::EBPF)?;
    let library = tools::rust_library()?;
    let mut flags = vec![
        format!("-Clinker={}", BPF_LINKER.program("bpf-linker")?.display()),
        "-Clink-arg=--btf".to_owned(),
        // Without this flag, the linker turns the zeroing of a structure into a call to a loop over
        // its bytes.
        "-Clink-arg=--disable-expand-memcpy-in-order".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
    ];
    for (folder, name) in neutral_names(&library)? {
        flags.push(format!("--remap-path-prefix={}={name}", folder.display()));
    }

    let mut command =
        cargo::with_library(&format!("{subcommand} {PACKAGE} --profile ebpf"), "core")?;
    command.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")).env("CARGO_INCREMENTAL", "0");
    command.env("RUSTC_WRAPPER", paths::workspace().join("xtask/src/ebpf/stable-rustc"));
    Ok(command)
}

/// The name that the object records for each source folder, in place of its path on this machine.
/// Where two prefixes match, rustc uses the later one.
fn neutral_names(library: &Path) -> Result<Vec<(PathBuf, &'static str)>> {
    let mut names = vec![(paths::workspace().to_owned(), "."), (library.to_owned(), "/rust")];
    // The registry's folder is named after its address, and exists only once a crate is fetched.
    process::run(&mut cargo::command(&format!("tree {PACKAGE}")))?;
    for registry in fs::read_dir(cargo::home()?.join("registry/src"))? {
        names.push((registry?.path(), "/crates"));
    }
    names.sort();
    Ok(names)
}
