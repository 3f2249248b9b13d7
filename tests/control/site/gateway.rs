//! A node that runs the agent, with a server behind it.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;
use wgnode_lab::cluster::objects::PATIENCE;
use wgnode_lab::netns::{self, Netns};
use wgnode_lab::paths;
use wgnode_lab::process::{self, Daemon};

/// The server, which knows no route to any pool: only NAT gets an answer from it.
pub const SERVER: &str = "192.0.2.2";
pub const SERVER_V6: &str = "2001:db8:1::2";

/// The program on a host, with no environment but its kubeconfig.
pub fn wgnode(host: &Netns, kubeconfig: &Path) -> Result<Command> {
    let mut command = host.command(paths::wgnode()?);
    command.env_clear().env("KUBECONFIG", kubeconfig);
    Ok(command)
}

pub struct Gateway {
    name: String,
    pub address: Ipv4Addr,
    pub agent: Daemon,
    node: Node,
}

struct Node {
    host: Netns,
    kubeconfig: PathBuf,
    folder: TempDir,
    _server: Netns,
}

impl Gateway {
    pub fn start(name: &str, host: Netns, address: Ipv4Addr, kubeconfig: PathBuf) -> Result<Self> {
        let server = Netns::new("server")?;
        netns::link((&host, "eth1", "192.0.2.1/24"), (&server, "eth0", "192.0.2.2/24"))?;
        host.add_address("eth1", "2001:db8:1::1/64")?;
        server.add_address("eth0", "2001:db8:1::2/64")?;
        let node = Node { host, kubeconfig, folder: tempfile::tempdir()?, _server: server };
        Ok(Self { name: name.to_owned(), address, agent: node.agent(name, &[])?, node })
    }

    pub fn host(&self) -> &Netns {
        &self.node.host
    }

    /// wgnode on the node, where it asks the agent itself.
    pub fn json(&self, arguments: &str) -> Result<serde_json::Value> {
        process::json(self.node.wgnode()?.args(arguments.split(' ')).args(["-o", "json"]))
    }

    pub fn restart(&mut self) -> Result<()> {
        self.restart_with(&[])
    }

    pub fn restart_with(&mut self, flags: &[&str]) -> Result<()> {
        self.agent.terminate()?;
        self.agent = self.node.agent(&self.name, flags)?;
        Ok(())
    }
}

impl Node {
    fn wgnode(&self) -> Result<Command> {
        let mut command = wgnode(&self.host, &self.kubeconfig)?;
        command.arg("--bpf-dir").arg(self.folder.path().join("bpf"));
        command.arg("--state-dir").arg(self.folder.path().join("state"));
        Ok(command)
    }

    fn agent(&self, name: &str, flags: &[&str]) -> Result<Daemon> {
        let mut command = self.wgnode()?;
        command.args(["agent", "--node-name", name]).args(flags);
        let agent = Daemon::spawn(name, command)?;
        agent.wait_for("ready", PATIENCE)?;
        Ok(agent)
    }
}

impl Drop for Node {
    /// Unmounts the BPF file system. The agent has been dropped by now.
    fn drop(&mut self) {
        if let Err(error) = self.wgnode().and_then(|mut command| process::run(command.arg("down")))
        {
            eprintln!("{error:#}");
        }
    }
}
