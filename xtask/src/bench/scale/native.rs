//! wgnode's two roles on this machine's own kernel, where absolute times mean something.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use aya::maps::MapData;
use tempfile::TempDir;
use wgnode_lab::cluster::ControlPlane;
use wgnode_lab::cluster::objects::INSTALL;
use wgnode_lab::netns::Netns;
use wgnode_lab::process::Daemon;
use wgnode_lab::{paths, process};

/// The command that runs the controller, with the rights that the chart gives it.
pub fn controller(plane: &ControlPlane) -> Result<Command> {
    let mut command = plane.wgnode("controller")?;
    command.env("KUBECONFIG", plane.kubeconfig_for(INSTALL, "wgnode-controller")?);
    Ok(command)
}

/// A gateway node in a namespace on the control plane's LAN.
pub struct Node {
    name: String,
    host: Netns,
    folder: TempDir,
    kubeconfig: PathBuf,
}

impl Node {
    pub fn register(plane: &ControlPlane, last_octet: u8) -> Result<Self> {
        let name = format!("native-{last_octet}");
        let (host, folder) = (plane.attach_host(&name, last_octet)?, tempfile::tempdir()?);
        plane.register(&name, last_octet, true)?;
        Ok(Self { name, host, folder, kubeconfig: plane.kubeconfig_for(INSTALL, "wgnode-agent")? })
    }

    pub fn start_agent(&self) -> Result<Daemon> {
        Daemon::spawn("agent", self.wgnode(&["agent", "--node-name", &self.name])?)
    }

    pub fn pinned_map(&self, name: &str) -> Result<MapData> {
        Ok(MapData::from_pin(self.folder.path().join("bpf/maps").join(name))?)
    }

    /// Ends the agent, and removes what it has left on the node and in the cluster.
    pub fn remove(self, plane: &ControlPlane, agent: Daemon) -> Result<()> {
        agent.kill()?;
        process::run(&mut self.wgnode(&["down"])?)?;
        let lease = format!("gateway-{}", self.name);
        plane.kubectl(&["delete", "-n", INSTALL, "lease", &lease]).map(drop)
    }

    fn wgnode(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = self.host.command(paths::wgnode()?);
        command.env_clear().env("KUBECONFIG", &self.kubeconfig).current_dir(&self.folder);
        command.args(["--state-dir=state", "--bpf-dir=bpf"]).args(arguments);
        Ok(command)
    }
}
