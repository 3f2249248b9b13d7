//! `cargo xtask manifest`: the one-file manifest, rendered from the chart.

use std::fs;

use anyhow::{Result, ensure};
use wgnode_lab::tools::{self, HELM};
use wgnode_lab::{paths, process};

const FILE: &str = "deploy/wgnode.yaml";
const HEADER: &str = "\
# Made from deploy/chart by `cargo xtask manifest`.
#
# To uninstall, keep the definitions, or every peer and its key go with them:
#   kubectl delete -f wgnode.yaml -l app.kubernetes.io/name=wgnode
";

pub fn run() -> Result<()> {
    fs::write(paths::workspace().join(FILE), render()?)?;
    eprintln!("==> Wrote {FILE}");
    Ok(())
}

pub fn check() -> Result<()> {
    helm("lint --strict --quiet deploy/chart")?;
    ensure!(
        fs::read_to_string(paths::workspace().join(FILE))? == render()?,
        "{FILE} does not match the chart: run `cargo xtask manifest` and commit the result"
    );
    Ok(())
}

fn render() -> Result<String> {
    let text =
        helm("template wgnode deploy/chart --namespace wgnode-system --set createNamespace=true")?;
    // Blank lines and source comments are dropped, because they differ between releases of Helm.
    let lines =
        text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("# Source:"));
    Ok(lines.fold(HEADER.to_owned(), |text, line| text + line + "\n"))
}

fn helm(arguments: &str) -> Result<String> {
    tools::ensure([&HELM])?;
    let arguments = arguments.split(' ').chain(["--kube-version", "1.34.0"]);
    process::run(HELM.command("helm")?.args(arguments).current_dir(paths::workspace()))
}
