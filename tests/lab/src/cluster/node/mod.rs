//! The emulated machine that runs containerd, the kubelet and kube-proxy.

mod config;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::addresses::{API_ADDRESS, LAN_PREFIX, NODE_ADDRESS, NODE_NAME, POD_RANGE};
use super::control_plane::ControlPlane;
use crate::image;
use crate::tools::{CNI_PLUGINS, CONTAINERD, KUBERNETES};
use crate::vm::{Vm, quote};

/// For the node's Go programs. The guest's processors share one host thread, so Go's spinning
/// threads and parallel garbage collection only take time from real work.
const GO_SETTINGS: &str = "export GOMAXPROCS=1 GOGC=400";
const START_TIMEOUT: Duration = Duration::from_secs(300);
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub(super) struct Node {
    vm: Vm,
}

impl Node {
    /// Boots the node and starts its components. It registers some seconds later.
    pub fn start(plane: &ControlPlane, images: &[&Path]) -> Result<Self> {
        // The folder is filled before the boot, because the guest may not see later changes to the
        // host's files.
        let folder = plane.folder().join("node");
        prepare(&folder, plane, images)?;

        // Traffic from pods to the API server is not masqueraded, so the replies need this route.
        plane.netns().run(&format!("ip route add {POD_RANGE} via {NODE_ADDRESS}"))?;
        let node = Self { vm: plane.attach_guest()? };

        let folder = String::from_utf8(quote(&folder))?;
        let start = format!(
            "cd {folder} && sh start.sh {NODE_NAME} {NODE_ADDRESS} {LAN_PREFIX} {API_ADDRESS}"
        );
        let started = node.vm.run(&format!("{GO_SETTINGS}; {start}"), START_TIMEOUT);
        started.with_context(|| node.logs().unwrap_or_default())?;
        Ok(node)
    }

    pub fn run(&self, script: &str) -> Result<String> {
        self.vm.run(&format!("{GO_SETTINGS}; PATH=/run/node/bin:$PATH; {script}"), SCRIPT_TIMEOUT)
    }

    /// Fails if the guest or one of its components has died.
    pub fn ensure_running(&self) -> Result<()> {
        let exits = self.run("cat /run/node/exits")?;
        ensure!(exits.is_empty(), "on the node, {}", exits.trim());
        Ok(())
    }

    /// The end of each component's log and each container's.
    pub fn logs(&self) -> Result<String> {
        // The kubelet complains every few seconds that it has no disk to measure.
        self.run(
            "find /var/log -name '*.log' -type f | sort | while read -r log; do
                echo \"==> $log\"
                grep -av 'cannot find filesystem info' \"$log\" | tail -n 30 | cut -c -400
            done",
        )
    }
}

/// Fills the folder that `start.sh` works from.
fn prepare(folder: &Path, plane: &ControlPlane, images: &[&Path]) -> Result<()> {
    for subfolder in ["bin", "images", "net.d"] {
        fs::create_dir_all(folder.join(subfolder))?;
    }
    fs::write(folder.join("start.sh"), include_str!("start.sh"))?;
    for (name, content) in config::files() {
        fs::write(folder.join(name), content)?;
    }
    symlink(plane.kubeconfig(), folder.join("kubeconfig"))?;
    symlink(CNI_PLUGINS.folder()?.join("lib/cni"), folder.join("cni"))?;
    for (tool, programs) in [
        (&CONTAINERD, &["containerd", "containerd-shim-runc-v2", "ctr", "runc"][..]),
        (&KUBERNETES, &["kubelet", "kube-proxy"]),
    ] {
        for program in programs {
            symlink(tool.program(program)?, folder.join("bin").join(program))?;
        }
    }

    image::pause(&folder.join("images/pause.tar"))?;
    image::busybox(&folder.join("images/busybox.tar"))?;
    for (index, archive) in images.iter().enumerate() {
        fs::copy(archive, folder.join(format!("images/{index}.tar")))
            .with_context(|| format!("cannot read the image archive {}", archive.display()))?;
    }
    Ok(())
}
