//! A gateway node on the host's kernel: a network namespace, with the agent as a child process.

use anyhow::Result;
use tempfile::TempDir;
use wgnode_lab::cluster::ControlPlane;
use wgnode_lab::cluster::objects::{INSTALL, PATIENCE};
use wgnode_lab::cluster::pair::FLOATING_RANGES;
use wgnode_lab::disk::SmallDisk;
use wgnode_lab::netns::Netns;
use wgnode_lab::paths;
use wgnode_lab::process::{self, Daemon};

pub struct HostGateway {
    pub agent: Daemon,
    host: Netns,
    _disk: SmallDisk,
    folder: TempDir,
}

impl HostGateway {
    pub fn start(
        plane: &ControlPlane,
        (node, last_octet): (&str, u8),
        route: &str,
    ) -> Result<Self> {
        let (host, folder) = (plane.attach_host(node, last_octet)?, tempfile::tempdir()?);
        host.run(&format!("ip route add {route}"))?;
        plane.register(node, last_octet, true)?;
        let _disk = SmallDisk::mount(&folder.path().join("state"))?;
        let mut command = host.command(paths::wgnode()?);
        command.env_clear().env("KUBECONFIG", plane.kubeconfig_for(INSTALL, "wgnode-agent")?);
        command.args([
            "--state-dir=state",
            "--bpf-dir=bpf",
            "agent",
            "--node-name",
            node,
            FLOATING_RANGES,
        ]);
        command.current_dir(folder.path());
        let agent = Daemon::spawn(node, command)?;
        agent.wait_for("ready", PATIENCE)?;
        std::fs::write(folder.path().join("pid"), agent.pid().to_string())?;
        Ok(Self { agent, host, _disk, folder })
    }

    pub fn run(&self, script: &str) -> Result<String> {
        process::run(self.host.command("sh").args(["-ec", script]).current_dir(self.folder.path()))
    }
}

impl Drop for HostGateway {
    fn drop(&mut self) {
        self.agent.kill().and_then(|()| self.run("umount -l bpf")).ok();
    }
}
