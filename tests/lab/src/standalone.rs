//! `wgnode up` on a lab host, with folders of its own.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use crate::netns::Netns;
use crate::paths;
use crate::process::{self, Daemon};

const TIMEOUT: Duration = Duration::from_secs(60);

/// One `wgnode up` and its folders. Dropping it stops the process and runs `wgnode down`.
pub struct Standalone {
    host: Netns,
    binary: PathBuf,
    folder: TempDir,
    daemon: Option<Daemon>,
    /// Extra flags for `wgnode up`, used from its next start on.
    pub flags: String,
    /// Makes wgnode see an old kernel's version, so that it attaches with clsact on any kernel.
    pub lacks_tcx: bool,
    /// A file that `wgnode up` sees as /etc/hosts. Its pins then end with the process.
    pub hosts_file: Option<PathBuf>,
}

impl Standalone {
    /// Writes `manifest` to `vpn.yaml`, and starts nothing.
    pub fn new(host: &Netns, manifest: &str) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("wgnode-up-").tempdir()?;
        let this = Self {
            host: host.clone(),
            binary: paths::wgnode()?,
            folder,
            daemon: None,
            flags: String::new(),
            lacks_tcx: false,
            hosts_file: None,
        };
        std::fs::create_dir(this.manifests())?;
        this.write("vpn.yaml", manifest)?;
        Ok(this)
    }

    pub fn manifests(&self) -> PathBuf {
        self.folder.path().join("manifests")
    }

    pub fn state_dir(&self) -> PathBuf {
        self.folder.path().join("state")
    }

    pub fn bpf_dir(&self) -> PathBuf {
        self.folder.path().join("bpf")
    }

    /// `wgnode ARGUMENTS` on the host, with this instance's folders.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command =
            self.host.command(if self.lacks_tcx { "setarch".as_ref() } else { &*self.binary });
        if self.lacks_tcx {
            command.arg("--uname-2.6").arg(&self.binary);
        }
        command.args(arguments.split_whitespace()).current_dir(self.folder.path());
        command.env("WGNODE_STATE_DIR", self.state_dir()).env("WGNODE_BPF_DIR", self.bpf_dir());
        command
    }

    pub fn run(&self, arguments: &str) -> Result<String> {
        process::run(&mut self.command(arguments))
    }

    /// What a command prints with `-o json`, whatever its exit code.
    pub fn json(&self, arguments: &str) -> Result<Value> {
        process::json(&mut self.command(&format!("{arguments} -o json")))
    }

    /// Whether a peer's flow from this source port is offloaded to the direct path right now.
    pub fn goes_direct(&self, port: u16) -> Result<bool> {
        let is_from_port = |flow: &Value| {
            flow["source"].as_str().is_some_and(|source| source.ends_with(&format!(":{port}")))
        };
        Ok(self.json("flows")?["flows"]
            .as_array()
            .is_some_and(|all| all.iter().any(|flow| is_from_port(flow) && flow["direct"] == true)))
    }

    /// How many of the peer's packets were dropped for that reason.
    pub fn drops(&self, peer: &str, reason: &str) -> Result<u64> {
        let status = self.json(&format!("status {peer}"))?;
        Ok(status["gateways"][0]["networks"][0]["peers"][0]["drops"][reason].as_u64().unwrap_or(0))
    }

    /// Kills the process, and starts it again with `flags`.
    pub fn restart(&mut self, flags: &str) -> Result<()> {
        self.daemon()?.kill()?;
        flags.clone_into(&mut self.flags);
        self.start()
    }

    /// Runs `wgnode up` until it says that it is ready.
    pub fn start(&mut self) -> Result<()> {
        let mut command = self.command(&format!("up -f manifests {}", self.flags));
        if let Some(file) = &self.hosts_file {
            let (up, script) = (command, r#"mount --bind "$0" /etc/hosts && exec "$@""#);
            command = self.host.command("unshare");
            command
                .args(["--mount", "sh", "-c", script])
                .arg(file)
                .arg(up.get_program())
                .args(up.get_args());
            command.envs(up.get_envs().filter_map(|(name, value)| Some((name, value?))));
            command.current_dir(self.folder.path());
        }
        let daemon = Daemon::spawn("wgnode up", command)?;
        self.daemon.insert(daemon).wait_for("ready: ", TIMEOUT)
    }

    pub fn daemon(&self) -> Result<&Daemon> {
        self.daemon.as_ref().context("wgnode up is not running")
    }

    /// Replaces a manifest file atomically.
    pub fn write(&self, file: &str, text: &str) -> Result<()> {
        let draft = self.folder.path().join("draft");
        std::fs::write(&draft, text)?;
        Ok(std::fs::rename(draft, self.manifests().join(file))?)
    }

    /// Replaces a manifest file, and waits until that has been applied.
    pub fn reload(&self, file: &str, text: &str) -> Result<()> {
        let daemon = self.daemon()?;
        let reloads = || daemon.output().matches("reloaded: ").count();
        let before = reloads();
        self.write(file, text)?;
        daemon.wait_until("the reload", TIMEOUT, || Ok((reloads() > before).then_some(())))
    }

    pub fn config(&self, peer: &str) -> Result<String> {
        self.run(&format!("config {peer}"))
    }

    /// The name and the index of the first device that wgnode has made.
    pub fn device(&self) -> Result<(String, u64)> {
        let links: Vec<Value> = serde_json::from_str(&self.host.run("ip -json link")?)?;
        let named =
            |link: &Value| Some((link["ifname"].as_str()?.to_owned(), link["ifindex"].as_u64()?));
        links
            .iter()
            .filter_map(named)
            .find(|(name, _)| name.starts_with("wgn"))
            .context("there is no device")
    }
}

impl Drop for Standalone {
    fn drop(&mut self) {
        if let Some(daemon) = &self.daemon {
            daemon.terminate().ok();
        }
        self.run("down").ok();
    }
}
