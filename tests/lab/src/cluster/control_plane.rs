//! etcd and the API server, running natively in a namespace of their own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::addresses::{API_ADDRESS, API_PORT, LAN_PREFIX, POD_RANGE, SERVICE_RANGE, lan_address};
use super::credentials;
use crate::netns::{self, Netns};
use crate::process::{self, Daemon};
use crate::tools::{self, HELM, KUBERNETES};
use crate::vm::{Kernel, Machine, Vm};
use crate::{paths, wait};

/// The bridge in the control plane's namespace that forms the LAN.
const BRIDGE: &str = "lan";
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// An API server with RBAC and service account tokens, and no controllers: nothing collects garbage,
/// runs pods or makes a namespace's default service account.
#[derive(Debug)]
pub struct ControlPlane {
    api_server: Mutex<Option<Daemon>>,
    /// The other components, in the order in which to stop them.
    daemons: Vec<Daemon>,
    etcd: Mutex<Option<Daemon>>,
    netns: Netns,
    kubectl: PathBuf,
    kubeconfig: PathBuf,
    folder: TempDir,
}

impl ControlPlane {
    /// Starts etcd and the API server, and waits until they are ready.
    pub fn start() -> Result<Self> {
        tools::ensure(tools::CONTROL_PLANE)?;
        let netns = Netns::new("control-plane")?;
        // Without a fixed MAC address a bridge takes that of a port, and would change it as hosts
        // attach.
        netns.run(&format!("ip link add {BRIDGE} address 02:00:00:00:00:01 up type bridge"))?;
        netns.add_address(BRIDGE, &format!("{API_ADDRESS}/{LAN_PREFIX}"))?;

        let folder = tempfile::Builder::new().prefix("wgnode-cluster-").tempdir()?;
        let token = credentials::generate(folder.path())?;
        let kubeconfig = credentials::kubeconfig(folder.path(), "admin", "default", &token)?;
        write_audit_policy(folder.path())?;
        let kubectl = KUBERNETES.program("kubectl")?;
        let plane = Self {
            api_server: Mutex::default(),
            etcd: Mutex::default(),
            daemons: Vec::new(),
            netns,
            kubectl,
            kubeconfig,
            folder,
        };

        plane.start_etcd()?;
        plane.start_api_server()?;
        Ok(plane)
    }

    /// The network namespace in which the API server listens, on all addresses.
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

    /// Applies `deploy/` as its kustomization says.
    pub fn install(&self) -> Result<()> {
        self.kubectl(&["apply", "-k", &paths::workspace().join("deploy").to_string_lossy()])?;
        self.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]).map(drop)
    }

    /// Runs helm as the administrator, in the checkout, with arguments split at whitespace.
    pub fn helm(&self, arguments: &str) -> Result<String> {
        let mut command = self.netns.command(HELM.program("helm")?);
        command.env("KUBECONFIG", &self.kubeconfig).env("HOME", self.folder()).env("NO_PROXY", "*");
        process::run(command.args(arguments.split_whitespace()).current_dir(paths::workspace()))
    }

    /// Runs wgnode as the administrator, with arguments split at whitespace.
    pub fn wgnode(&self, arguments: &str) -> Result<Command> {
        let mut command = self.netns.command(paths::wgnode()?);
        command.env_clear().env("KUBECONFIG", &self.kubeconfig).args(arguments.split_whitespace());
        Ok(command)
    }

    /// Kills the API server. etcd keeps its data.
    pub fn stop_api_server(&self) -> Result<()> {
        lock(&self.api_server).take().map_or(Ok(()), |server| server.kill())
    }

    /// Starts the API server, and waits until it is ready.
    pub fn start_api_server(&self) -> Result<()> {
        let flags = format!(
            "--etcd-servers http://127.0.0.1:2379
             --advertise-address {API_ADDRESS} --secure-port {API_PORT}
             --tls-cert-file server.crt --tls-private-key-file server.key
             --authorization-mode RBAC --token-auth-file tokens.csv
             --service-account-issuer https://kubernetes.default.svc
             --service-account-key-file accounts.key
             --service-account-signing-key-file accounts.key
             --service-cluster-ip-range {SERVICE_RANGE}
             --allow-privileged --kubelet-preferred-address-types InternalIP
             --audit-policy-file audit.json --audit-log-path audit.log --audit-log-maxsize 4096"
        );
        *lock(&self.api_server) = Some(self.component("kube-apiserver", &flags)?);
        wait::while_alive(
            "the API server",
            START_TIMEOUT,
            || self.ensure_running(),
            || {
                self.kubectl(&["get", "--raw", "/readyz"])?;
                self.kubectl(&["get", "service", "kubernetes"]).map(|_| Some(()))
            },
        )
    }

    /// Copies etcd's files, for [`Self::restore_etcd`].
    pub fn back_up_etcd(&self) -> Result<()> {
        let etcd = lock(&self.etcd);
        let signal = |signal| etcd.iter().try_for_each(|etcd| etcd.signal(signal));
        signal(Signal::SIGSTOP)?;
        let copied = process::run(
            Command::new("cp").args(["-a", "etcd", "backup"]).current_dir(self.folder()),
        );
        signal(Signal::SIGCONT).and(copied.map(drop))
    }

    /// Restarts etcd from the backup, so that resource versions go backwards.
    pub fn restore_etcd(&self) -> Result<()> {
        self.stop_api_server()?;
        lock(&self.etcd).take().map_or(Ok(()), |etcd| etcd.kill())?;
        std::fs::remove_dir_all(self.folder().join("etcd"))?;
        std::fs::rename(self.folder().join("backup"), self.folder().join("etcd"))?;
        self.start_etcd()?;
        self.start_api_server()
    }

    fn start_etcd(&self) -> Result<()> {
        let flags = "--data-dir etcd --unsafe-no-fsync --logger zap --log-level warn";
        *lock(&self.etcd) = Some(self.component("etcd", flags)?);
        Ok(())
    }

    /// Compacts etcd's history, so that no watch can resume from an earlier resource version.
    pub fn compact(&self) -> Result<()> {
        let etcdctl = |arguments: &[&str]| {
            process::run(
                self.netns
                    .command(KUBERNETES.program("etcdctl")?)
                    .env("NO_PROXY", "*")
                    .args(arguments),
            )
        };
        let written: Value = serde_json::from_str(&etcdctl(&[
            "put",
            "/lab/compaction",
            "now",
            "--write-out=json",
        ])?)?;
        etcdctl(&["compact", &written["header"]["revision"].to_string()]).map(drop)
    }

    /// Runs kube-proxy natively on `host`, for the Node `name`. It applies each change at once.
    pub fn proxy_on(&self, host: &Netns, name: &str) -> Result<Daemon> {
        self.proxy_with(host, name, &["--iptables-min-sync-period=0", "--cluster-cidr", POD_RANGE])
    }

    /// Like [`Self::proxy_on`], with kube-proxy's defaults but for `own_flags`.
    pub fn proxy_with(&self, host: &Netns, name: &str, own_flags: &[&str]) -> Result<Daemon> {
        host.sysctl("net.ipv4.ip_forward", "1")?;
        // The host forwards packets out of the link that they came from. An ICMP redirect would
        // make their senders bypass it.
        ["all", "eth0"].iter().try_for_each(|link| {
            host.sysctl(&format!("net.ipv4.conf.{link}.send_redirects"), "0")
        })?;
        let mut command = host.command(KUBERNETES.program("kube-proxy")?);
        // With these flags at 0, kube-proxy leaves the machine-wide sysctls alone.
        let flags = "--conntrack-max-per-core 0 --conntrack-min 0 --oom-score-adj 0";
        command.args(flags.split(' ')).args(own_flags).args(["--hostname-override", name]);
        command.arg("--kubeconfig").arg(&self.kubeconfig).env("NO_PROXY", "*");
        Daemon::spawn("kube-proxy", command)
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

    /// Boots a guest with the kernel's WireGuard, whose `eth0` is a port of the LAN and is down.
    pub fn attach_guest(&self) -> Result<Vm> {
        self.guest_machine()?.boot()
    }

    /// Adds a tap device to the LAN, and returns the machine that [`Self::attach_guest`] boots.
    pub fn guest_machine(&self) -> Result<Machine<'_>> {
        const TAP: &str = "guest";
        self.netns.run(&format!("ip tuntap add {TAP} mode tap"))?;
        self.netns.run(&format!("ip link set {TAP} master {BRIDGE} up"))?;
        Ok(Machine { tap: Some((&self.netns, TAP)), ..Machine::new(Kernel::V6_12) })
    }

    /// Creates the Node object of a host on the LAN, as a kubelet would, with the label `name`.
    pub fn register(&self, name: &str, last_octet: u8, is_gateway: bool) -> Result<()> {
        let labels =
            json!({"vpn.wireguard-operator.io/gateway": is_gateway.to_string(), "name": name});
        let status =
            json!({"addresses": [{"type": "InternalIP", "address": lan_address(last_octet)}]});
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status});
        process::run_with_input(
            self.kubectl_command().args(["create", "-f", "-"]),
            &node.to_string(),
        )
        .map(drop)
    }

    /// Takes a host's link off the LAN or puts it back. The host keeps its carrier, and notices nothing.
    pub fn plug(&self, last_octet: u8, is_plugged: bool) -> Result<()> {
        let master = if is_plugged { format!("master {BRIDGE}") } else { "nomaster".to_owned() };
        self.netns.run(&format!("ip link set host{last_octet} {master}")).map(drop)
    }

    /// Removes a host's link to the LAN at once, so that another host can use its `last_octet`.
    pub fn detach_host(&self, last_octet: u8) -> Result<()> {
        self.netns.run(&format!("ip link del host{last_octet}")).map(drop)
    }

    /// The folder that holds the credentials, and in which the components run.
    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Starts a component, with flags split at whitespace.
    pub(super) fn spawn(&mut self, program: &str, flags: &str) -> Result<()> {
        self.daemons.insert(0, self.component(program, flags)?);
        Ok(())
    }

    fn component(&self, program: &str, flags: &str) -> Result<Daemon> {
        let mut command = self.netns.command(KUBERNETES.program(program)?);
        command.args(flags.split_whitespace()).current_dir(self.folder()).env("NO_PROXY", "*");
        Daemon::spawn(program, command)
    }

    /// Fails if a component has exited.
    pub(super) fn ensure_running(&self) -> Result<()> {
        let (etcd, api_server) = (lock(&self.etcd), lock(&self.api_server));
        self.daemons.iter().chain(&*etcd).chain(&*api_server).try_for_each(Daemon::ensure_running)
    }
}

fn lock(daemon: &Mutex<Option<Daemon>>) -> MutexGuard<'_, Option<Daemon>> {
    daemon.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes the API server log the requests of service accounts, for `Audit` to read.
fn write_audit_policy(folder: &Path) -> Result<()> {
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived", "ResponseStarted"],
        "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
    });
    Ok(std::fs::write(folder.join("audit.json"), policy.to_string())?)
}
