//! etcd and the API server, running natively in a namespace of their own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::{API_ADDRESS, API_PORT, LAN_PREFIX, SERVICE_RANGE, audit, credentials, lan_address};
use crate::netns::{self, Netns};
use crate::process::{self, Daemon};
use crate::tools::{self, KUBERNETES};
use crate::wait;

/// The bridge in the control plane's namespace that forms the LAN.
pub(super) const BRIDGE: &str = "lan";
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// An API server with RBAC and service account tokens, and no controllers: nothing collects garbage,
/// runs pods or makes a namespace's default service account.
#[derive(Debug)]
pub struct ControlPlane {
    /// In the order to stop them.
    daemons: Vec<Daemon>,
    netns: Netns,
    kubectl: PathBuf,
    kubeconfig: PathBuf,
    folder: TempDir,
}

impl ControlPlane {
    /// Starts it and waits until it serves.
    pub fn start() -> Result<Self> {
        tools::ensure(tools::CONTROL_PLANE)?;
        let netns = Netns::new("control-plane")?;
        // A bridge with no address of its own takes a port's, and would change it as hosts attach.
        netns.run(&format!("ip link add {BRIDGE} address 02:00:00:00:00:01 up type bridge"))?;
        netns.add_address(BRIDGE, &format!("{API_ADDRESS}/{LAN_PREFIX}"))?;

        let folder = tempfile::Builder::new().prefix("wgnode-cluster-").tempdir()?;
        let token = credentials::generate(folder.path())?;
        let kubeconfig = credentials::kubeconfig(folder.path(), "admin", "default", &token)?;
        audit::write_policy(folder.path())?;
        let kubectl = KUBERNETES.program("kubectl")?;
        let mut plane = Self { daemons: Vec::new(), netns, kubectl, kubeconfig, folder };

        plane.spawn("etcd", "--data-dir etcd --unsafe-no-fsync --logger zap --log-level warn")?;
        plane.spawn(
            "kube-apiserver",
            &format!(
                "--etcd-servers http://127.0.0.1:2379
                 --advertise-address {API_ADDRESS} --secure-port {API_PORT}
                 --tls-cert-file server.crt --tls-private-key-file server.key
                 --authorization-mode RBAC --token-auth-file tokens.csv
                 --service-account-issuer https://kubernetes.default.svc
                 --service-account-key-file accounts.key
                 --service-account-signing-key-file accounts.key
                 --service-cluster-ip-range {SERVICE_RANGE}
                 --allow-privileged --kubelet-preferred-address-types InternalIP {}",
                audit::FLAGS
            ),
        )?;
        let alive = || plane.ensure_running();
        wait::while_alive("the API server", START_TIMEOUT, alive, || {
            plane.kubectl(&["get", "--raw", "/readyz"])?;
            plane.kubectl(&["get", "service", "kubernetes"]).map(Some)
        })?;
        Ok(plane)
    }

    /// The namespace in which it listens, on all addresses.
    pub fn netns(&self) -> &Netns {
        &self.netns
    }

    /// The administrator's kubeconfig. It works wherever [`API_ADDRESS`] can be reached.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// A kubeconfig with the rights of an existing service account, and its namespace as default.
    pub fn kubeconfig_for(&self, namespace: &str, service_account: &str) -> Result<PathBuf> {
        let token =
            self.kubectl(&["create", "token", service_account, "-n", namespace, "--duration=24h"])?;
        credentials::kubeconfig(self.folder(), service_account, namespace, token.trim())
    }

    /// Runs kubectl as the administrator and returns its standard output.
    pub fn kubectl(&self, args: &[&str]) -> Result<String> {
        process::run(self.kubectl_command().args(args))
    }

    /// kubectl as the administrator, for calls that need their own input or run in the background.
    pub fn kubectl_command(&self) -> Command {
        let mut command = self.netns.command(&self.kubectl);
        command.env("KUBECONFIG", &self.kubeconfig);
        command.env("KUBECACHEDIR", self.folder().join("kubectl-cache"));
        command.env("NO_PROXY", "*");
        command
    }

    /// `kubectl apply` of YAML documents.
    pub fn apply(&self, yaml: &str) -> Result<String> {
        process::run_with_input(self.kubectl_command().args(["apply", "-f", "-"]), yaml)
    }

    /// `kubectl get ARGS -o json`.
    pub fn get_json(&self, args: &[&str]) -> Result<Value> {
        let json = self.kubectl(&[&["get", "-o", "json"], args].concat())?;
        serde_json::from_str(&json).with_context(|| format!("`kubectl get` printed {json:?}"))
    }

    /// Makes a host on the LAN, with [`lan_address`] on its `eth0` and no other route.
    pub fn attach_host(&self, label: &str, last_octet: u8) -> Result<Netns> {
        ensure!((3..255).contains(&last_octet), "hosts on the LAN are numbered from 3 to 254");
        let host = Netns::new(label)?;
        let port = format!("host{last_octet}");
        let address = format!("{}/{LAN_PREFIX}", lan_address(last_octet));
        netns::link((&self.netns, &port, ""), (&host, "eth0", &address))?;
        self.netns.run(&format!("ip link set {port} master {BRIDGE}"))?;
        Ok(host)
    }

    /// Unplugs a host at once, so that its number is free for another.
    pub fn detach_host(&self, last_octet: u8) -> Result<()> {
        self.netns.run(&format!("ip link del host{last_octet}")).map(drop)
    }

    /// Holds the credentials, and is the working folder of the components.
    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Starts a component, with flags split at whitespace.
    pub(super) fn spawn(&mut self, program: &str, flags: &str) -> Result<()> {
        let mut command = self.netns.command(KUBERNETES.program(program)?);
        command.args(flags.split_whitespace()).current_dir(self.folder()).env("NO_PROXY", "*");
        self.daemons.insert(0, Daemon::spawn(program, command)?);
        Ok(())
    }

    /// Fails if a component has exited.
    pub(super) fn ensure_running(&self) -> Result<()> {
        self.daemons.iter().try_for_each(Daemon::ensure_running)
    }
}
